"""Defines what all lazy numbers have in common. Each stands for a Python number that differs from row to row.

Their classes derive from torch's symbolic numbers, so that torch's argument parser passes them on to the recorder.
"""

from __future__ import annotations

import operator
from typing import Any

from .. import reasons
from ..jit import runtime


def need_value() -> Any:
    runtime.load().fail_speculation(reasons.NEEDS_REAL_NUMBER)
    raise RuntimeError("foreach_backend: a number of a dropped recording was used later")


class _Node:
    """The object that torch's C++ holds for a symbolic number. Torch may pass it on, and other uses need the value."""

    def __init__(self, number: Symbol) -> None:
        self.number = number

    def is_float(self) -> bool:
        return self.number._kind is not int

    def is_int(self) -> bool:
        return self.number._kind is int

    def maybe_as_int(self) -> None:
        """Torch asks each symbolic int that it wraps whether it is a constant. None means that it is not."""

    def guard_float(self, *where: object) -> Any:
        return self.number._real()

    guard_int = guard_float

    def __getattr__(self, name: str) -> Any:
        return need_value()


class Symbol:
    """Any use that a subclass does not take over asks `_real` for the number's value."""

    _kind: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance` takes this for a float or an int
        return self._kind

    @property
    def node(self) -> _Node:
        return _Node(self)

    def __getattr__(self, name: str) -> Any:
        # NumPy asks for `__array__` and its kin before it converts an object, and would make an array of objects.
        if not name.startswith("__array"):
            getattr(self._kind, name)  # a name that real numbers lack raises here, without asking for the value
        return getattr(self._real(), name)

    def _real(self) -> Any:
        return need_value()


for _name in "float int index round trunc floor ceil invert hash repr str format reduce_ex getnewargs".split():
    setattr(Symbol, f"__{_name}__", lambda self, *args, name=_name: getattr(self._real(), f"__{name}__")(*args))
for _name in ("is_integer", "as_integer_ratio", "conjugate", "hex", "bit_length"):  # torch's symbols define these too
    setattr(Symbol, _name, property(operator.methodcaller("__getattr__", _name)))

COMPARISONS = "lt le gt ge eq ne".split()
ARITHMETIC = "add sub mul truediv pow floordiv mod divmod and or xor lshift rshift".split()


def binary_operator(name: str) -> Any:
    return divmod if name == "divmod" else getattr(operator, f"__{name}__")
