"""Defines lazy numbers, which a row's `item()` gives in a speculation, where the row has no values yet.

A lazy number holds a 0-dim float64 or int64 tensor, so arithmetic on it is recorded like any op. A comparison gives a
real bool, which is a guess, and records a guard that checks the guess before the commit. Where Python might raise, as
for the root of a negative number, the record requires the operand to lie in a safe range, unless its bounds prove that.

Any other use needs the number's value. A total over all rows is uniform, so the runtime can work its value out. A
number of one row has no single value, so such a use of it fails the speculation.
"""

from __future__ import annotations

import builtins
import math
import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..jit import runtime
from . import group_numbers
from .group_numbers import GroupFloat
from .symbols import ARITHMETIC, COMPARISONS, Symbol, binary_operator, need_value

_MOST = sys.float_info.max
_TINY = sys.float_info.min  # `-_TINY` as a lower bound says that the number may be -inf; see `Lazy`
_EXACT = 2**53  # every int up to this size converts to a float exactly
_USUAL_COUNT = 2**36  # an int from a tensor is required to be no larger, so that a total of such ints stays exact
_LARGEST_EXPONENT = 709.0  # `math.exp` raises a little above this

Bounds = tuple[float, float]


class Lazy(Symbol):
    """A number with a lower and an upper bound, which save checks of its range.

    The bounds hold for finite values only, so the number may also be infinite or NaN. The exception is that a number
    whose lower bound is not negative is never -inf. All lazy numbers of a speculation hold the same `mark`, and the
    runtime counts the references to it, to learn whether any of them outlives the speculation.
    """

    _is_total = False
    _value: Any = None  # of a total, once it has been asked for

    def __init__(self, tensor: torch.Tensor, low: float, high: float, mark: object) -> None:
        self._tensor = tensor
        self._mark = mark
        self._low = low if -_MOST <= low <= high else -_MOST
        self._high = high if low <= high <= _MOST else _MOST

    def _real(self) -> Any:
        if self._value is None:
            self._value = self._tensor.item() if self._is_total else need_value()
        return self._value

    def _require(self, low: float = -_MOST, high: float = _MOST, infinite: bool = True, zero: bool = True) -> None:
        """Has the range checked before the commit. `infinite` and `zero` say whether those values are allowed."""
        is_proven = low <= self._low and self._high <= high and (zero or self._low > 0 or self._high < 0)
        if not is_proven or not (infinite or high == math.inf):
            runtime.load().require(self._tensor, low, high, infinite, zero)

    def _derive(self, tensor: torch.Tensor, *corners: float) -> Lazy:
        """Wraps the result of an op on this number. The result lies between the least and the greatest corner."""
        low, high = (math.nan, math.nan) if math.isnan(sum(corners)) else (min(corners), max(corners))
        if tensor.dtype is torch.float64:
            return LazyFloat(tensor, low, high, self._mark)
        return LazyInt(tensor, low, high, self._mark) if -_EXACT <= low and high <= _EXACT else need_value()

    def __bool__(self) -> bool:
        return bool(self._real() if self._is_total else self._tensor)

    def __neg__(self) -> Any:
        return -self._real() if self._is_total else self._derive(-self._tensor, -_TINY, *(-x for x in _bounds(self)))

    def __pos__(self) -> Lazy:
        return self

    def __abs__(self) -> Any:
        if self._is_total:
            return abs(self._real())
        return self._derive(self._tensor.abs(), 0, *map(abs, _bounds(self)))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_real, inputs), **options)


class LazyFloat(Lazy, torch.SymFloat):  # type: ignore[misc]
    _kind = float


class LazyInt(Lazy, torch.SymInt):  # type: ignore[misc]
    _kind = int


_LAZY = (LazyFloat, LazyInt)
_FLOATS = (float, LazyFloat, GroupFloat)
_NUMBERS = (float, int, bool, GroupFloat, *_LAZY)


def _real(x: Any) -> Any:
    return x._real() if isinstance(x, Symbol) else x


def real_if_total(x: Any) -> Any:
    return x._real() if type(x) in _LAZY and x._is_total else x


def _bounds(x: Any) -> Bounds:
    """Also makes sure that an int is small enough for int64 and float64 to give Python's results."""
    if type(x) is LazyInt and not -_EXACT <= x._low <= x._high <= _EXACT:
        x._require(-_USUAL_COUNT, _USUAL_COUNT)
        x._low, x._high = -_USUAL_COUNT, _USUAL_COUNT
    if type(x) in _LAZY:
        return x._low, x._high
    if type(x) is GroupFloat:
        return x.bounds()
    if type(x) is float:
        return (x, x) if -_MOST <= x <= _MOST else (-_MOST, _MOST)
    return (x, x) if abs(x) <= _EXACT else need_value()


def _operand(x: Any, as_float: bool) -> Any:
    if type(x) not in _LAZY:
        return float(x) if as_float else int(x)
    return x._tensor.double() if as_float and type(x) is LazyInt else x._tensor


def _as_tensor(x: Any, like: Lazy) -> torch.Tensor:
    return _operand(x, True) if type(x) in _LAZY else torch.full_like(like._tensor, x, dtype=torch.float64)  # type: ignore[no-any-return]


def _arithmetic(function: Callable[[Any, Any], Any], own: Lazy, a: Any, b: Any) -> Any:
    left, right = _bounds(a), _bounds(b)
    corners = [*map(function, left, right), *map(function, left, right[::-1])]
    corners += [-_TINY] * (function is operator.sub or left[0] < 0 or right[0] < 0)
    as_float = type(a) in _FLOATS or type(b) in _FLOATS
    result = own._derive(function(_operand(a, as_float), _operand(b, as_float)), *corners)
    result._is_total = function is operator.add and runtime.load().is_uniform(result._tensor)
    return result


def _divide(function: object, own: Lazy, a: Any, b: Any) -> Any:
    """Makes both operands tensors, because a GPU divides by a number by multiplying with its rounded reciprocal."""
    numerators, (low, high) = _bounds(a), _bounds(b)
    if type(b) in _LAZY:
        b._require(zero=False)
    elif b == 0:
        return 1 / b  # which raises Python's own error
    corners = [x / y for x in numerators for y in (low, high)] if low > 0 or high < 0 else [-_MOST, _MOST]
    return own._derive(_as_tensor(a, own) / _as_tensor(b, own), -_TINY * (min(*numerators, low) < 0), *corners)


def _power(function: object, own: Lazy, a: Any, b: Any) -> Any:
    if type(b) in _LAZY or not math.isfinite(b):
        return need_value()
    if type(a) is LazyInt and type(b) is not float and b >= 0:
        return a * a if b == 2 else need_value()
    low, high = _bounds(a)
    is_whole = b == int(b)
    a._require(-math.inf if is_whole else 0, math.inf, infinite=False, zero=b >= 0)
    base = _operand(a, True)
    if b == 0.5:  # Python gives 0.0 for the root of -0.0
        return own._derive(base.sqrt() + 0.0, 0, math.sqrt(max(high, 0)))
    result = own._derive(base * base if b == 2 else base.pow(_as_tensor(b, own)), -_MOST * (b % 2 == 1), _MOST)
    if not (0 < b <= 1 or (0 < b <= 8 and max(-low, high) < 1e38 * 4)):  # Python raises on overflow
        result._require(infinite=False)
    return result


def _compare(function: Callable[[Any, Any], Any], own: Lazy, a: Any, b: Any) -> bool:
    as_float = type(a) in _FLOATS or type(b) in _FLOATS
    for x in (a, b):
        if as_float or type(x) not in _LAZY:
            _bounds(x)
    return bool(function(_operand(a, as_float), _operand(b, as_float)))


def _binary(function: Callable[[Any, Any], Any], lazily: Callable[..., Any] | None, a: Any, b: Any) -> Any:
    """Applies an operator. `lazily` records it if an operand belongs to a row; otherwise it runs on real values."""
    if lazily is None or type(a) not in _NUMBERS or type(b) not in _NUMBERS:
        other = b if type(a) in _LAZY else a
        is_foreign = other is None or isinstance(other, (str, torch.Tensor))
        return NotImplemented if is_foreign else function(_real(a), _real(b))
    if type(a) in _LAZY and not a._is_total:
        return lazily(function, a, a, _beside_a_row(b, function) if type(b) in _LAZY else b)
    if type(b) in _LAZY and not b._is_total:
        return lazily(function, b, _beside_a_row(a, function) if type(a) in _LAZY else a, b)
    return function(_real(a), _real(b))


def _beside_a_row(x: Lazy, function: object) -> Any:
    """Gives the operand to use beside a row's number. A total stays lazy only while such numbers are added to it."""
    return x._real() if x._is_total and (function is not operator.add or x._value is not None) else x


def _define(name: str) -> None:
    function = binary_operator(name)
    lazily = _compare if name in COMPARISONS else _LAZY_FORMS.get(name)
    setattr(Lazy, f"__{name}__", lambda self, other: _binary(function, lazily, self, other))
    if name in ARITHMETIC:
        setattr(Lazy, f"__r{name}__", lambda self, other: _binary(function, lazily, other, self))


_LAZY_FORMS: dict[str, Callable[..., Any]] = {"truediv": _divide, "pow": _power}
_LAZY_FORMS |= dict.fromkeys(("add", "sub", "mul"), _arithmetic)
for _name in (*ARITHMETIC, *COMPARISONS):
    _define(_name)


def _read(x: Any) -> Any:
    return real_if_total(x.item() if isinstance(x, torch.Tensor) else x)


def _float(x: Any) -> Any:
    x = _read(x)
    if type(x) is LazyInt:
        return x._derive(x._tensor.double(), x._low, x._high)
    return x if type(x) is LazyFloat else float(x)


def _math(name: str, x: Any, *others: Any) -> Any:
    x = _float(x)
    if type(x) is not LazyFloat or others:
        return getattr(math, name)(_real(x), *map(_real, map(_read, others)))
    if name.startswith("is"):
        return bool(getattr(x._tensor, name)())
    if name == "fabs":
        return abs(x)
    if name == "exp":
        x._require(high=_LARGEST_EXPONENT)
        return x._derive(x._tensor.exp(), 0, _MOST)
    x._require(0, math.inf, infinite=False, zero=name == "sqrt")
    bounds = (0, math.sqrt(max(x._high, 0))) if name == "sqrt" else (-1100, 1100)
    return x._derive(getattr(x._tensor, name)(), *bounds)


def _math_pow(x: Any, y: Any) -> Any:
    x, y = _float(x), _float(y)
    return x**y if type(x) is LazyFloat else math.pow(x, _real(y))


def _extreme(is_max: bool, *items: Any) -> Any:
    """Records `max` or `min` of floats as a select. A guard would often guess wrong, since the winner may change."""
    items = tuple(map(real_if_total, items))
    if len(items) < 2 or not all(type(x) in _FLOATS for x in items):
        return NotImplemented
    best = items[0]
    for item in items[1:]:
        if LazyFloat not in (type(best), type(item)):
            best = max(best, item) if is_max else min(best, item)
            continue
        own = best if type(best) is LazyFloat else item
        a, b = _as_tensor(best, own), _as_tensor(item, own)
        low, high = min(_bounds(best)[0], _bounds(item)[0]), max(_bounds(best)[1], _bounds(item)[1])
        for constant in (x for x in (best, item) if type(x) is float and math.isfinite(x)):
            low, high = (constant, high) if is_max else (low, constant)
        best = own._derive(torch.where(b > a if is_max else b < a, b, a), low, high)
    return best


def replacements() -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Gives each built-in function that would ask a lazy number or a row's tensor for its value, with its lazy form.

    The runtime calls the lazy form in a speculation, and the built-in one if that gives NotImplemented.
    """
    forms: dict[Any, Callable[..., Any]] = {
        float: lambda *given: _float(*given) if len(given) == 1 else NotImplemented,
        builtins.max: partial(_extreme, True),
        builtins.min: partial(_extreme, False),
        math.pow: _math_pow,
        **{getattr(math, x): partial(_math, x) for x in "sqrt exp log log2 log10 fabs isnan isinf isfinite".split()},
    }
    return ((function, partial(_replace, function, form)) for function, form in forms.items())


def _replace(function: Callable[..., Any], lazy_form: Callable[..., Any], *given: Any) -> Any:
    result = group_numbers.apply(function, *given)
    return lazy_form(*given) if result is NotImplemented else result
