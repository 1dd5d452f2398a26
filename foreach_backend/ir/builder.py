"""Writes instructions with Python operators, for the op table and the planner."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import reasons
from ..compat import aten
from ..errors import Unfusable
from .body import Instr
from .dtypes import FLOAT8S, HALVES, is_integral
from .opcodes import COMPARISONS, Opcode


def _operator(opcode: Opcode) -> Callable[[Value, Value | float], Value]:
    return lambda self, other: self.builder.apply(opcode, self, other)


def _reflected(opcode: Opcode) -> Callable[[Value, Value | float], Value]:
    return lambda self, other: self.builder.apply(opcode, other, self)


@dataclass(frozen=True, eq=False)
class Value:
    builder: Builder
    index: int
    dtype: torch.dtype

    __add__ = _operator(Opcode.ADD)
    __sub__ = _operator(Opcode.SUB)
    __mul__ = _operator(Opcode.MUL)
    __truediv__ = _operator(Opcode.DIV)
    __radd__ = _reflected(Opcode.ADD)
    __rmul__ = _reflected(Opcode.MUL)
    __rsub__ = _reflected(Opcode.SUB)
    __rtruediv__ = _reflected(Opcode.DIV)
    __and__ = _operator(Opcode.AND)
    __or__ = _operator(Opcode.OR)
    __lt__ = _operator(Opcode.LT)
    __le__ = _operator(Opcode.LE)
    equals = _operator(Opcode.EQ)
    differs = _operator(Opcode.NE)

    def __neg__(self) -> Value:
        return self.builder.apply(Opcode.NEG, self)

    def __abs__(self) -> Value:
        if self.dtype.is_complex:
            return self.builder.math("hypot", self.real, self.imag)
        return self.builder.apply(Opcode.ABS, self)

    @property
    def real(self) -> Value:
        return self.builder.emit(Opcode.REAL, self.dtype.to_real(), self)

    @property
    def imag(self) -> Value:
        return self.builder.emit(Opcode.IMAG, self.dtype.to_real(), self)

    def to(self, dtype: torch.dtype) -> Value:
        """Convert as ATen does, rounding included."""
        builder, value = self.builder, self
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.differs(0)
        if self.dtype.is_complex and not dtype.is_complex:
            raise Unfusable(reasons.unsupported("a cast from complex to real warns in PyTorch"))
        if dtype.is_complex:
            parts = (self.real, self.imag) if self.dtype.is_complex else (self, builder.constant(0, self.dtype))
            return builder.complex(*(part.to(dtype.to_real()) for part in parts))
        if dtype in (*HALVES, *FLOAT8S):
            value = self.to(torch.float32)
        if dtype in FLOAT8S and _saturates(dtype):
            most = torch.finfo(dtype).max
            value = builder.apply(Opcode.MINIMUM, builder.apply(Opcode.MAXIMUM, value, -most), most)
        if dtype == torch.uint8 and not is_integral(self.dtype):
            value = self.to(torch.int64)  # negative values wrap
        return builder.emit(Opcode.CAST, dtype, value)

    def view(self, dtype: torch.dtype) -> Value:
        """The same bits under another dtype."""
        return self if dtype == self.dtype else self.builder.emit(Opcode.BITCAST, dtype, self)


@functools.cache
def _saturates(dtype: torch.dtype) -> bool:
    """Releases of torch differ in what they make of a value that is too large."""
    with aten.plain_pytorch():
        return bool(torch.tensor(1e9, device="cpu").to(dtype).float().isfinite())


class Builder:
    def __init__(self) -> None:
        self.instrs: list[Instr] = []

    def emit(self, opcode: Opcode, dtype: torch.dtype, *args: Value, detail: Any = None) -> Value:
        self.instrs.append(Instr(opcode, dtype, tuple(arg.index for arg in args), detail))
        return Value(self, len(self.instrs) - 1, dtype)

    def constant(self, number: float, dtype: torch.dtype) -> Value:
        return self.emit(Opcode.CONSTANT, dtype, detail=number)

    def apply(self, opcode: Opcode, *args: Value | float) -> Value:
        """Constants, and the result unless it compares, take the dtype of the last value among `args`."""
        like = [arg for arg in args if isinstance(arg, Value)][-1].dtype
        values = [arg if isinstance(arg, Value) else self.constant(arg, like) for arg in args]
        return self.emit(opcode, torch.bool if opcode in COMPARISONS else like, *values)

    def math(self, function: str, *args: Value) -> Value:
        return self.emit(Opcode.MATH, args[0].dtype, *args, detail=function)

    def where(self, condition: Value, chosen: Value | float, other: Value | float) -> Value:
        return self.apply(Opcode.SELECT, condition, chosen, other)

    def complex(self, real: Value, imag: Value) -> Value:
        return self.emit(Opcode.COMPLEX, real.dtype.to_complex(), real, imag)
