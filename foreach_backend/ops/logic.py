"""Comparisons, selection, and operations on truth values and bits."""

from __future__ import annotations

import torch

from ..builder import Value
from .context import Arg, Context
from .table import Layout, Promotion, op


def _comparison(name: str, symbol: str, *aliases: str, complex: bool = False) -> None:
    @op(name, *aliases, complex=complex)
    def compare(c: Context, self: Arg, other: Arg) -> Value:
        c.result = torch.bool
        return c.expr(f"{{0}} {symbol} {{1}}", c(self), c(other), dtype=torch.bool)


def _logical_and_bitwise(name: str, symbol: str) -> None:
    template = f"{{0}} {symbol} {{1}}"

    @op(f"logical_{name}", fold=f"({{0}} != 0) {symbol} ({{1}} != 0)")
    def logical(c: Context, self: Arg, other: Arg) -> Value:
        c.result = torch.bool
        return c.expr(template, c(self).to(torch.bool), c(other).to(torch.bool))

    @op(f"bitwise_{name}", f"__{name}__", fold=template)
    def bitwise(c: Context, self: Arg, other: Arg) -> Value:
        c.layout_order = [1, 0] if self.type.is_number else None
        return c.expr(template, c(self), c(other))


def _predicate(name: str, template: str) -> None:
    @op(name)
    def test(c: Context, self: Arg) -> Value:
        c.result = torch.bool
        if c.integral and name in ("isfinite", "isinf"):
            c.layout = Layout.PRESERVE
        return c.expr(template, c(self), dtype=torch.bool)


_comparison("eq", "==", complex=True)
_comparison("ne", "!=", "not_equal", complex=True)
_comparison("lt", "<", "less")
_comparison("le", "<=", "less_equal")
_comparison("gt", ">", "greater")
_comparison("ge", ">=", "greater_equal")
_logical_and_bitwise("and", "&")
_logical_and_bitwise("or", "|")
_logical_and_bitwise("xor", "^")
_predicate("logical_not", "{0} == 0")
_predicate("isnan", "{0} != {0}")
_predicate("isinf", "fb::abs(double({0})) == infinity()")
_predicate("isfinite", "{0} - {0} == 0")


@op("bitwise_not")
def bitwise_not(c: Context, self: Arg) -> Value:
    return c.expr("!{0}" if c.dtype == torch.bool else "~{0}", c(self))


@op("bitwise_left_shift", "__lshift__")
def left_shift(c: Context, self: Arg, other: Arg) -> Value:
    return c.call("left_shift", c(self), c(other))


@op("bitwise_right_shift", "__rshift__")
def right_shift(c: Context, self: Arg, other: Arg) -> Value:
    return c.call("right_shift", c(self), c(other))


@op("maximum", fold="fb::maximum({0}, {1})")
def maximum(c: Context, self: Arg, other: Arg) -> Value:
    return clamp_min(c, self, other)


@op("minimum", fold="fb::minimum({0}, {1})")
def minimum(c: Context, self: Arg, other: Arg) -> Value:
    return clamp_max(c, self, other)


@op("clamp", "clip")
def clamp(c: Context, self: Arg, min: Arg | None = None, max: Arg | None = None) -> Value:
    c.layout_order = [arg.position for arg in (self, min, max) if arg and arg.type.is_tensor]
    x = c(self)
    x = c.call("maximum", x, c(min)) if min else x
    return c.call("minimum", x, c(max)) if max else x


@op("clamp_min")
def clamp_min(c: Context, self: Arg, min: Arg) -> Value:
    return clamp(c, self, min)


@op("clamp_max")
def clamp_max(c: Context, self: Arg, max: Arg) -> Value:
    return clamp(c, self, None, max)


@op("relu")
def relu(c: Context, self: Arg) -> Value:
    return c.call("maximum", c(self), 0)


@op("threshold_backward", unpromoted=("threshold",))
def threshold_backward(c: Context, grad_output: Arg, self: Arg, threshold: Arg) -> Value:
    c.layout_order = [1, 0]
    return c.where(c(self) <= (c(threshold) if c.cuda else c.wide(threshold)), 0, c(grad_output))


@op("where", unpromoted=("condition",), complex=True)
def where(c: Context, condition: Arg, self: Arg, other: Arg) -> Value:
    c.require(condition.type.dtype == torch.bool, "the condition is not bool")
    c.layout_order = [0, 1, 2]
    return c.where(c.read(condition, torch.bool), c(self), c(other))


@op("masked_fill", promotion=Promotion.SELF, layout=Layout.CONTIGUOUS, complex=True)
def masked_fill(c: Context, self: Arg, mask: Arg, value: Arg) -> Value:
    c.require(value.type.is_number or value.type.dtype == c.dtype, "PyTorch checks this fill value's range")
    return c.where(c.read(mask, torch.bool), c(value), c(self))
