"""Defines the numbers that differ among merged groups, such as their rates.

Each holds the real number of every group. Python's own operators run on those at once, so the results have Python's
bits, and an op gets the number of each row's group. A branch is taken only if all groups take it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import torch

from .symbols import ARITHMETIC, COMPARISONS, Symbol, binary_operator, need_value


class GroupNumber(Symbol):
    """`_leader` is the first of the groups. The runtime reads that and `_values`."""

    def __init__(self, values: Sequence[Any], leader: int) -> None:
        self._values = values
        self._leader = leader
        self._kind = type(values[0])
        # A step repeats its arithmetic for each representative, and an audit for each parameter.
        self._results: dict[tuple[object, ...], Any] = {}
        self._name = object()  # stands for it in the keys of those, since it cannot be hashed itself

    def bounds(self) -> tuple[float, float]:
        """For work beside a parameter's lazy number, whose result is always Python's own float."""
        is_usual = self._kind is float and all(map(math.isfinite, self._values))
        return (min(self._values), max(self._values)) if is_usual else need_value()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        result = apply(ufunc, *inputs) if method == "__call__" and not options else NotImplemented
        return need_value() if result is NotImplemented else result


class GroupFloat(GroupNumber, torch.SymFloat):  # type: ignore[misc]
    pass


class GroupInt(GroupNumber, torch.SymInt):  # type: ignore[misc]
    pass


TYPES = (GroupFloat, GroupInt)


def is_number(kind: type) -> bool:
    return kind in (float, int) or (kind.__name__ == "float64" and kind.__module__ == "numpy")


def merge(values: Sequence[Any], leader: int) -> Any:
    """Gives one object that stands for these, which are each of one group and all of one type."""
    first = values[0]
    if (kind := type(first)) is tuple:
        return tuple(merge(items, leader) for items in zip(*values))
    # 0.0 equals -0.0.
    if values.count(first) == len(values) and (not is_number(kind) or first or len(set(map(repr, values))) == 1):
        return first
    return (GroupInt if kind is int else GroupFloat)(values, leader) if is_number(kind) else need_value()


def value_for(merged: Any, place: int) -> Any:
    """Undoes `merge` for one of the groups."""
    if type(merged) is tuple:
        return tuple(value_for(item, place) for item in merged)
    return merged._values[place] if type(merged) in TYPES else merged


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Calls the function once for each group. It gives NotImplemented if an operand is no number of the host's."""
    own: Any = None
    key: list[object] = [function]
    columns: list[Iterable[Any]] = []
    for x in operands:
        if (kind := type(x)) in TYPES:
            own = x if own is None or own._leader == x._leader else need_value()
            key.append(x._name)
            columns.append(x._values)
        elif kind is float or kind is bool or is_number(kind):
            key.append((kind, x or repr(x)))
            columns.append(repeat(x))
        else:
            return NotImplemented
    if (result := own._results.get(name := tuple(key))) is None:
        try:
            values = list(map(function, *columns))
        except Exception:
            need_value()  # the step may catch the error, which need not be every group's
        result = own._results[name] = merge(values, own._leader) if len(set(map(type, values))) == 1 else need_value()
    return result


def _binary(function: Callable[[Any, Any], Any], own: GroupNumber, other: Any, is_reflected: bool) -> Any:
    result = apply(function, other, own) if is_reflected else apply(function, own, other)
    # A tensor and a row's lazy number take over by their reflected operators. Nothing else knows this class.
    is_handled = result is not NotImplemented or other is None or isinstance(other, (str, Symbol, torch.Tensor))
    return result if is_handled else need_value()


def _define(name: str) -> None:
    function = binary_operator(name)
    setattr(GroupNumber, f"__{name}__", lambda self, other: _binary(function, self, other, False))
    if name in ARITHMETIC:
        setattr(GroupNumber, f"__r{name}__", lambda self, other: _binary(function, self, other, True))


for _name in (*ARITHMETIC, *COMPARISONS):
    _define(_name)
for _name, _function in {"neg": operator.neg, "pos": operator.pos, "abs": abs, "bool": bool}.items():
    setattr(GroupNumber, f"__{_name}__", lambda self, function=_function: apply(function, self))
