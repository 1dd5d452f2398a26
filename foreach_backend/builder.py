"""Writes instructions with Python operators, for the op table and the planner."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .dtypes import C_TYPES, HALVES, is_integral
from .errors import Unfusable
from .ir import Code, Instr


def _operator(template: str, dtype: torch.dtype | None = None) -> Callable[[Value, Value | float], Value]:
    return lambda self, other: self.builder.expr(template, self, other, dtype=dtype)


@dataclass(frozen=True, eq=False)
class Value:
    builder: Builder
    index: int
    dtype: torch.dtype

    __add__ = _operator("{0} + {1}")
    __sub__ = _operator("{0} - {1}")
    __mul__ = _operator("{0} * {1}")
    __truediv__ = _operator("{0} / {1}")
    __rsub__ = _operator("{1} - {0}")
    __rtruediv__ = _operator("{1} / {0}")
    __and__ = _operator("{0} & {1}")
    __or__ = _operator("{0} | {1}")
    __lt__ = _operator("{0} < {1}", torch.bool)
    __le__ = _operator("{0} <= {1}", torch.bool)
    equals = _operator("{0} == {1}", torch.bool)

    def __neg__(self) -> Value:
        return self.builder.expr("-{0}", self)

    def __abs__(self) -> Value:
        if self.dtype.is_complex:
            return self.builder.math("hypot", self.real, self.imag)
        return self.builder.call("abs", self)

    @property
    def real(self) -> Value:
        return self.builder.expr("{0}.re", self, dtype=self.dtype.to_real())

    @property
    def imag(self) -> Value:
        return self.builder.expr("{0}.im", self, dtype=self.dtype.to_real())

    def to(self, dtype: torch.dtype) -> Value:
        """Convert as ATen does, rounding included."""
        emit = self.builder.expr
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return emit("{0} != {1}", self, 0, dtype=dtype)
        if self.dtype.is_complex and not dtype.is_complex:
            raise Unfusable("a cast from complex to real warns in PyTorch")
        if dtype.is_complex:
            parts = (self.real, self.imag) if self.dtype.is_complex else (self, self.builder.constant(0, self.dtype))
            return self.builder.complex(*(part.to(dtype.to_real()) for part in parts))
        if dtype in HALVES:
            return emit(f"round_{C_TYPES[dtype].stored}({{0}})", self.to(torch.float32), dtype=dtype)
        if dtype == torch.uint8 and not is_integral(self.dtype):
            return self.to(torch.int64).to(dtype)  # negative values wrap
        return emit("{0}", self, dtype=dtype)

    def view(self, dtype: torch.dtype) -> Value:
        """The same bits under another dtype."""
        if dtype == self.dtype:
            return self
        old, new = C_TYPES[self.dtype].stored, C_TYPES[dtype].stored
        return self.builder.expr(f"decode(bit_cast<{new}>(encode<{old}>({{0}})))", self, dtype=dtype)


class Builder:
    def __init__(self) -> None:
        self.instrs: list[Instr] = []

    def emit(self, code: Code, dtype: torch.dtype, *args: Value, detail: str | int = "") -> Value:
        self.instrs.append(Instr(code, dtype, tuple(arg.index for arg in args), detail))
        return Value(self, len(self.instrs) - 1, dtype)

    def constant(self, number: float, dtype: torch.dtype) -> Value:
        text = repr(number).replace("inf", "infinity()")
        return self.emit(Code.EXPR, dtype, detail=text)

    def expr(self, template: str, *args: Value | float, dtype: torch.dtype | None = None) -> Value:
        """Constants, and by default the result, take the dtype of the last value among `args`."""
        like = [arg for arg in args if isinstance(arg, Value)][-1].dtype
        values = [arg if isinstance(arg, Value) else self.constant(arg, like) for arg in args]
        return self.emit(Code.EXPR, dtype or like, *values, detail=template)

    def call(self, function: str, *args: Value | float) -> Value:
        """A function of csrc/kernel/scalar.h."""
        holes = ", ".join(f"{{{index}}}" for index in range(len(args)))
        return self.expr(f"fb::{function}({holes})", *args)

    def math(self, function: str, *args: Value) -> Value:
        return self.emit(Code.MATH, args[0].dtype, *args, detail=function)

    def where(self, condition: Value, chosen: Value | float, other: Value | float) -> Value:
        return self.expr("{0} ? {1} : {2}", condition, chosen, other)

    def complex(self, real: Value, imag: Value) -> Value:
        dtype = real.dtype.to_complex()
        return self.expr(f"{C_TYPES[dtype].value}({{0}}, {{1}})", real, imag, dtype=dtype)
