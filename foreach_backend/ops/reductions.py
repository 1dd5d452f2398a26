"""Reductions over any dimensions. The planner decides which axes they remove."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..builder import Value
from ..dtypes import opmath
from ..ir import Reduction
from ..opcodes import Accumulator, Opcode
from .context import Arg, Context
from .table import ShapeRule, op

Dims = int | Sequence[int] | None


def _begin(c: Context, dtype: torch.dtype | None) -> None:
    c.dtype = c.result = dtype or c.dtype


def _reduce(c: Context, accumulator: Accumulator, value: Value) -> Value:
    return c.emit(Opcode.REDUCE, value.dtype, value, detail=Reduction(accumulator))


def _count(c: Context, like: Value) -> Value:
    return c.emit(Opcode.COUNT, torch.int64).to(like.dtype)


def _sum(c: Context, value: Value) -> Value:
    if value.dtype.is_complex:
        return c.complex(_sum(c, value.real), _sum(c, value.imag))
    return _reduce(c, Accumulator.SUM, value)


@op("sum", shape=ShapeRule.REDUCE, complex=True)
def total(c: Context, self: Arg, *, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    _begin(c, dtype or (torch.int64 if c.integral else None))
    return _sum(c, c(self).to(torch.int64) if c.integral else c(self))


@op("mean", shape=ShapeRule.REDUCE)
def mean(c: Context, self: Arg, *, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Value:
    _begin(c, dtype)
    x = c.wide(self)
    return _sum(c, x) / _count(c, x)


@op("dot", shape=ShapeRule.DOT)
def dot(c: Context, self: Arg, tensor: Arg) -> Value:
    product = c(self) * c(tensor)
    return _sum(c, product.to(torch.int64) if c.integral else product)


@op("linalg_vector_norm", "norm", shape=ShapeRule.REDUCE, complex=True)
def norm(
    c: Context,
    self: Arg,
    *,
    ord: float | str | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    _begin(c, dtype)
    c.result = c.dtype.to_real()
    x = c(self)
    if ord in (2, None, "fro"):
        # ATen gives a lone element's magnitude, whose square may overflow or vanish.
        lone = c.emit(Opcode.COUNT, torch.int64).equals(1)
        square = x.real * x.real + x.imag * x.imag if x.dtype.is_complex else x * x
        summed = _reduce(c, Accumulator.MAGNITUDES, c.where(lone, abs(x), square))
        return c.where(lone, summed, c.apply(Opcode.SQRT, summed))
    if ord == 1:
        return _reduce(c, Accumulator.MAGNITUDES, abs(x))
    c.require(isinstance(ord, (int, float)) and ord == ord, "this order of norm is not fused")
    assert isinstance(ord, (int, float))
    if ord == 0:
        return _sum(c, x.differs(0).to(opmath(c.result)))
    if math.isfinite(ord):
        c.min_numel = int(ord < 0)
        size, lone = abs(x), c.emit(Opcode.COUNT, torch.int64).equals(1)
        summed = _sum(c, c.where(lone, size, c.math("pow", size, c.constant(ord, size.dtype))))
        return c.where(lone, summed, c.math("pow", summed, c.constant(1 / ord, size.dtype)))
    c.min_numel = 1
    return _reduce(c, Accumulator.MAX if ord == math.inf else Accumulator.MIN, abs(x))


@op("powsum", shape=ShapeRule.REDUCE)
def powsum(c: Context, self: Arg, *, ord: float = 2, dtype: torch.dtype | None = None) -> Value:
    _begin(c, dtype)
    c.require(ord in (1, 2), "only sums of first and second powers are fused")
    return _sum(c, abs(c(self)) if ord == 1 else c(self) * c(self))


def _extreme(name: str, accumulator: Accumulator) -> None:
    def whole(c: Context, self: Arg) -> Value:
        c.min_numel = 1
        return _reduce(c, accumulator, c(self).to(torch.uint8) if c.dtype == torch.bool else c(self))

    def over_dims(c: Context, self: Arg, *, dim: Dims = None, keepdim: bool = False) -> Value:
        return whole(c, self)

    op(name, shape=ShapeRule.REDUCE)(whole)
    op(f"a{name}", shape=ShapeRule.REDUCE)(over_dims)


def _truth(name: str, deciding: bool) -> None:
    @op(name, shape=ShapeRule.REDUCE)
    def truth(c: Context, self: Arg, *, dim: Dims = None, keepdim: bool = False) -> Value:
        c.result = torch.uint8 if c.dtype == torch.uint8 else torch.bool
        found = _reduce(c, Accumulator.MAX, c.read(self, torch.bool).equals(int(deciding)).to(torch.uint8))
        return found.equals(int(deciding))


def _spread(name: str, root: bool) -> None:
    @op(name, shape=ShapeRule.REDUCE)
    def spread(
        c: Context,
        self: Arg,
        *,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        correction: float | None = None,
    ) -> Value:
        lost = float(unbiased if correction is None else correction)
        c.require(math.isfinite(lost), "the correction is not finite")
        c.min_numel = max(math.floor(lost), 0) + 1
        squares = _reduce(c, Accumulator.DEVIATION, c(self).to(torch.float64))
        variance = squares / (_count(c, squares) - lost)
        return (c.apply(Opcode.SQRT, variance) if root else variance).to(opmath(c.dtype))


_extreme("max", Accumulator.MAX)
_extreme("min", Accumulator.MIN)
_truth("any", deciding=True)
_truth("all", deciding=False)
_spread("var", root=False)
_spread("std", root=True)
