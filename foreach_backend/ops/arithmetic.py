"""Arithmetic. Each definition follows ATen's kernel for the device, step for step, FMAs included."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..ir.builder import Value
from ..ir.dtypes import HALVES, opmath
from ..ir.opcodes import Opcode
from .context import Arg, Context, Kind
from .table import Promotion, StrideRule, op

ONE: Arg = 1  # type: ignore[assignment]  # a default reaches its definition as an Arg, like any number


def _is_wide_factor(c: Context, other: Arg) -> bool:
    return c.rules.keeps_lone_factor_wide and other.type.kind is not Kind.ARRAY


def _right_factor(c: Context, other: Arg) -> Value:
    return c.wide(other) if _is_wide_factor(c, other) else c.by_value(other)


def _add(c: Context, self: Arg, other: Arg, alpha: Arg, negate: bool) -> Value:
    scale = c(alpha) if c.rules.rounds_alpha else c.wide(alpha)
    return c.apply(Opcode.FMA, c.by_value(other), -scale if negate else scale, c.by_value(self))


@op("add", unpromoted=("alpha",), complex=True, accumulation=Opcode.ADD)
def add(c: Context, self: Arg, other: Arg, alpha: Arg = ONE) -> Value:
    return _add(c, self, other, alpha, negate=False)


@op("sub", "subtract", unpromoted=("alpha",), complex=True)
def sub(c: Context, self: Arg, other: Arg, alpha: Arg = ONE) -> Value:
    return _add(c, self, other, alpha, negate=True)


@op("rsub", unpromoted=("alpha",), complex=True)
def rsub(c: Context, self: Arg, other: Arg, alpha: Arg = ONE) -> Value:
    c.stride_order = [1, 0]
    return _add(c, other, self, alpha, negate=True)


@op("mul", "multiply", complex=True, accumulation=Opcode.MUL)
def mul(c: Context, self: Arg, other: Arg) -> Value:
    return c.by_value(self) * _right_factor(c, other)


@op("div", "divide", "true_divide", complex=True)
def div(c: Context, self: Arg, other: Arg, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        c.require(not c.dtype.is_complex, "complex numbers have no rounded division")
        return (floor_divide if rounding_mode == "floor" else _trunc_divide)(c, self, other)
    if c.integral:
        c.dtype = c.result = torch.get_default_dtype()
    if c.on_host(other):
        inverse = 1 / c.read(other, torch.promote_types(c.dtype, torch.float64))
        return c(self) * inverse.to(opmath(c.dtype))
    return c(self) / _right_factor(c, other)


def _trunc_divide(c: Context, self: Arg, other: Arg) -> Value:
    if c.integral:
        return c.apply(Opcode.TRUNC_DIVIDE, c(self), c.nonzero(other))
    if c.on_host(other):
        return c.apply(Opcode.TRUNC, c(self) * (1 / c.wide(other)))
    quotient = c(self) / _right_factor(c, other)
    lone = _is_wide_factor(c, other)
    c.require(c.dtype not in HALVES or not lone, "ATen rounds this half-precision division by position")
    return c.apply(Opcode.TRUNC, c.round(quotient))


@op("floor_divide")
def floor_divide(c: Context, self: Arg, other: Arg) -> Value:
    if c.integral:
        return c.apply(Opcode.FLOOR_DIVIDE, c(self), c.nonzero(other))
    a, b = c(self), _right_factor(c, other)
    rest = c.apply(Opcode.FMOD, a, b)
    divide: Callable[[Value], Value] = (lambda x: x * (1 / b)) if c.on_host(other) else (lambda x: x / b)
    return c.apply(Opcode.FLOOR_QUOTIENT, divide(a - rest), divide(a), rest, b)


@op("remainder")
def remainder(c: Context, self: Arg, other: Arg) -> Value:
    return c.apply(Opcode.REMAINDER, c(self), c.nonzero(other) if c.integral else c(other))


@op("fmod")
def fmod(c: Context, self: Arg, other: Arg) -> Value:
    return c.apply(Opcode.FMOD, c(self), c.nonzero(other) if c.integral else c(other))


@op("addcmul", unpromoted=("value",), complex=True)
def addcmul(c: Context, self: Arg, tensor1: Arg, tensor2: Arg, value: Arg = ONE) -> Value:
    base, a, b, scale = c(self), c(tensor1), c(tensor2), c.wide(value)
    if c.rules.scales_last:
        return c.where(scale.equals(1), c.apply(Opcode.FMA, a, b, base), c.apply(Opcode.FMA, scale, a * b, base))
    return c.apply(Opcode.FMA, scale * a, b, base)


@op("addcdiv", unpromoted=("value",), complex=True)
def addcdiv(c: Context, self: Arg, tensor1: Arg, tensor2: Arg, value: Arg = ONE) -> Value:
    base, a, b, scale = c(self), c(tensor1), c(tensor2), c.wide(value)
    return c.apply(Opcode.FMA, scale, a / b, base) if c.rules.scales_last else base + scale * a / b


@op("lerp", promotion=Promotion.SELF, complex=True)
def lerp(c: Context, self: Arg, end: Arg, weight: Arg) -> Value:
    c.stride_order = [0, 1] if weight.type.is_number else None
    start, stop = c(self), c(end)
    fraction = c.wide(weight) if weight.type.is_number else c(weight)
    near = abs(fraction) < 0.5
    return c.apply(Opcode.FMA, c.where(near, fraction, fraction - 1), stop - start, c.where(near, start, stop))


@op("pow")
def pow(c: Context, self: Arg, exponent: Arg) -> Value:
    c.require(c.dtype != torch.bool, "powers of bool have no kernel")
    if self.type.is_number:
        c.stride_rule = StrideRule.CONTIGUOUS
    if not (exponent.type.is_number or (c.on_host(exponent) and not c.integral)):
        return c.apply(Opcode.INT_POW, c(self), c(exponent)) if c.integral else c.math("pow", c(self), c(exponent))
    c.stride_order = [0] if exponent.type.is_number else None
    if c.integral:
        return c.apply(Opcode.INT_POW, c(self), c.read(exponent, torch.int64, low=0)).to(c.dtype)
    x, rounded = c(self), c(exponent)
    exact = c.read(exponent, torch.float64) if exponent.type.is_number else rounded.to(torch.float64)
    if c.rules.powers_are_products:
        return _power_by_products(c, x, rounded, exact)
    if c.dtype == torch.float16:  # here alone ATen takes no square root, which shows at -0 and -inf
        exact = c.where(abs(exact).equals(0.5), 0.25, exact)
    return c.math("pow_number", x, rounded, exact)


def _power_by_products(c: Context, x: Value, rounded: Value, exact: Value) -> Value:
    """ATen picks the products by the rounded exponent, and rounds after each of their steps."""
    by_product = abs(rounded).equals(2) | rounded.equals(3)
    power = c.math("pow_number", x, rounded, c.where(by_product, rounded.to(torch.float64), exact))
    if c.dtype not in HALVES:
        return power
    square = c.round(x * x)
    return c.where(rounded.equals(3), square * x, c.where(rounded.equals(-2), 1 / square, power))


@op("square", complex=True)
def square(c: Context, self: Arg) -> Value:
    if c.dtype == torch.bool:
        c.dtype = c.result = torch.int64
    return c(self) * c(self)


@op("neg", "negative", complex=True)
def neg(c: Context, self: Arg) -> Value:
    return -c(self)


@op("abs", "absolute", complex=True)
def absolute(c: Context, self: Arg) -> Value:
    if c.dtype.is_complex:
        c.result, c.stride_rule = c.dtype.to_real(), StrideRule.PRESERVE
    return abs(c(self))


@op("sign", "sgn", complex=True)
def sign(c: Context, self: Arg) -> Value:
    x = c(self)
    if not c.dtype.is_complex:
        return c.apply(Opcode.SIGN, x)
    length = abs(x)
    return c.where(length.equals(0), 0, c.complex(x.real / length, x.imag / length))


@op("reciprocal", promotion=Promotion.FLOAT, complex=True)
def reciprocal(c: Context, self: Arg) -> Value:
    return 1 / c(self)


@op("copysign", promotion=Promotion.FLOAT)
def copysign(c: Context, self: Arg, other: Arg) -> Value:
    return c.apply(Opcode.COPYSIGN, c(self), c(other))
