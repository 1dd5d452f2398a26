"""Comparisons, selection, and operations on truth values and bits."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

from ..ir.builder import Value
from ..ir.opcodes import Opcode
from .context import Arg, Context
from .table import Promotion, StrideRule, op


def _comparison(name: str, test: Callable[[Value, Value], Value], *aliases: str, complex: bool = False) -> None:
    @op(name, *aliases, complex=complex)
    def compare(c: Context, self: Arg, other: Arg) -> Value:
        c.result = torch.bool
        return test(c(self), c(other))


def _logical_and_bitwise(name: str, opcode: Opcode) -> None:
    @op(f"logical_{name}", accumulation=opcode)
    def logical(c: Context, self: Arg, other: Arg) -> Value:
        c.result = torch.bool
        return c.apply(opcode, c(self).to(torch.bool), c(other).to(torch.bool))

    @op(f"bitwise_{name}", f"__{name}__", accumulation=opcode)
    def bitwise(c: Context, self: Arg, other: Arg) -> Value:
        c.stride_order = [1, 0] if self.type.is_number else None
        return c.apply(opcode, c(self), c(other))


def _predicate(name: str, test: Callable[[Value], Value]) -> None:
    @op(name)
    def predicate(c: Context, self: Arg) -> Value:
        c.result = torch.bool
        if c.integral and name in ("isfinite", "isinf"):
            c.stride_rule = StrideRule.PRESERVE
        return test(c(self))


_comparison("eq", Value.equals, complex=True)
_comparison("ne", Value.differs, "not_equal", complex=True)
_comparison("lt", operator.lt, "less")
_comparison("le", operator.le, "less_equal")
_comparison("gt", operator.gt, "greater")
_comparison("ge", operator.ge, "greater_equal")
_logical_and_bitwise("and", Opcode.AND)
_logical_and_bitwise("or", Opcode.OR)
_logical_and_bitwise("xor", Opcode.XOR)
_predicate("logical_not", lambda x: x.equals(0))
_predicate("isnan", lambda x: x.differs(x))
_predicate("isinf", lambda x: abs(x if x.dtype.is_floating_point else x.to(torch.float64)).equals(torch.inf))
_predicate("isfinite", lambda x: (x - x).equals(0))


@op("bitwise_not")
def bitwise_not(c: Context, self: Arg) -> Value:
    return c(self).equals(0) if c.dtype == torch.bool else c.apply(Opcode.NOT, c(self))


@op("bitwise_left_shift", "__lshift__")
def left_shift(c: Context, self: Arg, other: Arg) -> Value:
    return c.apply(Opcode.LEFT_SHIFT, c(self), c(other))


@op("bitwise_right_shift", "__rshift__")
def right_shift(c: Context, self: Arg, other: Arg) -> Value:
    return c.apply(Opcode.RIGHT_SHIFT, c(self), c(other))


@op("maximum", accumulation=Opcode.MAXIMUM)
def maximum(c: Context, self: Arg, other: Arg) -> Value:
    return clamp_min(c, self, other)


@op("minimum", accumulation=Opcode.MINIMUM)
def minimum(c: Context, self: Arg, other: Arg) -> Value:
    return clamp_max(c, self, other)


@op("clamp", "clip")
def clamp(c: Context, self: Arg, min: Arg | None = None, max: Arg | None = None) -> Value:
    c.stride_order = [arg.position for arg in (self, min, max) if arg and arg.type.is_tensor]
    x = c(self)
    x = c.apply(Opcode.MAXIMUM, x, c(min)) if min else x
    return c.apply(Opcode.MINIMUM, x, c(max)) if max else x


@op("clamp_min")
def clamp_min(c: Context, self: Arg, min: Arg) -> Value:
    return clamp(c, self, min)


@op("clamp_max")
def clamp_max(c: Context, self: Arg, max: Arg) -> Value:
    return clamp(c, self, None, max)


@op("relu")
def relu(c: Context, self: Arg) -> Value:
    return c.apply(Opcode.MAXIMUM, c(self), 0)


@op("threshold_backward", unpromoted=("threshold",))
def threshold_backward(c: Context, grad_output: Arg, self: Arg, threshold: Arg) -> Value:
    c.stride_order = [1, 0]
    return c.where(c(self) <= (c(threshold) if c.rules.rounds_backward_steps else c.wide(threshold)), 0, c(grad_output))


@op("where", unpromoted=("condition",), complex=True)
def where(c: Context, condition: Arg, self: Arg, other: Arg) -> Value:
    c.require(condition.type.dtype == torch.bool, "the condition is not bool")
    c.stride_order = [0, 1, 2]
    return c.where(c.read(condition, torch.bool), c(self), c(other))


@op("masked_fill", promotion=Promotion.SELF, stride_rule=StrideRule.CONTIGUOUS, complex=True)
def masked_fill(c: Context, self: Arg, mask: Arg, value: Arg) -> Value:
    c.require(value.type.is_number or value.type.dtype == c.dtype, "PyTorch checks this fill value's range")
    return c.where(c.read(mask, torch.bool), c(value), c(self))
