"""Roots, roundings, transcendental functions, and the derivatives that autograd writes for them."""

from __future__ import annotations

from typing import Any

import torch

from ..ir.builder import Value
from ..ir.dtypes import HALVES
from ..ir.opcodes import Opcode
from .context import Arg, Context
from .table import Promotion, op

BETA: Any = 1
THRESHOLD: Any = 20


def _transcendental(name: str, *aliases: str) -> None:
    op(name, *aliases, promotion=Promotion.FLOAT)(lambda c, self: c.math(name, c(self)))


def _rounding(name: str, opcode: Opcode, *aliases: str) -> None:
    op(name, *aliases)(lambda c, self: c(self) if c.integral else c.apply(opcode, c(self)))


for _name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "lgamma"):
    _transcendental(_name)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _transcendental(_name)
    _transcendental(f"a{_name}", f"arc{_name}")

_rounding("ceil", Opcode.CEIL)
_rounding("floor", Opcode.FLOOR)
_rounding("round", Opcode.RINT)
_rounding("trunc", Opcode.TRUNC, "fix")


@op("frac")
def frac(c: Context, self: Arg) -> Value:
    return c(self) - c.apply(Opcode.TRUNC, c(self))


@op("sqrt", promotion=Promotion.FLOAT)
def sqrt(c: Context, self: Arg) -> Value:
    return c.apply(Opcode.SQRT, c(self))


@op("rsqrt", promotion=Promotion.FLOAT)
def rsqrt(c: Context, self: Arg) -> Value:
    return c.apply(Opcode.RSQRT, c(self))


@op("sigmoid", promotion=Promotion.FLOAT)
def sigmoid(c: Context, self: Arg) -> Value:
    return 1 / (c.math("exp", -c(self)) + 1)


@op("softplus", unpromoted=("beta", "threshold"))
def softplus(c: Context, self: Arg, beta: Arg = BETA, threshold: Arg = THRESHOLD) -> Value:
    scaled = c(self) * c.wide(beta)
    return c.where(c.wide(threshold) < scaled, c(self), c.math("log1p", c.math("exp", scaled)) / c.wide(beta))


@op("atan2", "arctan2", promotion=Promotion.FLOAT)
def atan2(c: Context, self: Arg, other: Arg) -> Value:
    return c.math("atan2", c(self), c(other))


@op("hypot")
def hypot(c: Context, self: Arg, other: Arg) -> Value:
    return c.math("hypot", c(self), c(other))


@op("nan_to_num", promotion=Promotion.SELF)
def nan_to_num(
    c: Context, self: Arg, nan: Arg | None = None, posinf: Arg | None = None, neginf: Arg | None = None
) -> Value:
    c.stride_order = [0]
    x = c(self)
    if c.integral:
        return x
    most = torch.finfo(c.dtype).max
    x = c.where(x.differs(x), c(nan) if nan else 0, x)
    finite_above = c.where(x.equals(torch.inf), c(posinf) if posinf else most, x)
    return c.where(x.equals(-torch.inf), c(neginf) if neginf else -most, finite_above)


@op("tanh_backward")
def tanh_backward(c: Context, grad_output: Arg, output: Arg) -> Value:
    if c.rules.rounds_backward_steps and c.dtype in HALVES:
        return c(grad_output) * c.round(1 - c.round(c(output) * c(output)))
    return c(grad_output) * c.apply(Opcode.FMA, -c(output), c(output), 1)


@op("sigmoid_backward")
def sigmoid_backward(c: Context, grad_output: Arg, output: Arg) -> Value:
    step = c.round if c.rules.rounds_backward_steps else lambda value: value
    return step(c(grad_output) * step(1 - c(output))) * c(output)
