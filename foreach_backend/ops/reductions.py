"""Reductions over any dimensions. The planner decides which axes they remove."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..ir.body import Reduction
from ..ir.builder import Value
from ..ir.dtypes import opmath
from ..ir.opcodes import Accumulator, Opcode
from .context import Arg, Context, Kind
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


@op("count_nonzero", shape=ShapeRule.REDUCE, complex=True)
def count_nonzero(c: Context, self: Arg, *, dim: Dims = None) -> Value:
    c.result = torch.int64
    return _sum(c, c.read(self, torch.bool).to(torch.int64))


@op("dot", shape=ShapeRule.DOT, calls_blas=True)
def dot(c: Context, self: Arg, tensor: Arg) -> Value:
    product = c(self) * c(tensor)
    return _sum(c, product.to(torch.int64) if c.integral else product)


@op("linalg_vector_norm", "norm", shape=ShapeRule.REDUCE, complex=True, selects="ord", unpromoted=("ord",))
def norm(
    c: Context, self: Arg, ord: Any = 2, *, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Value:
    _begin(c, dtype)
    c.result = c.dtype.to_real()
    x, order = c(self), 2 if ord is None else c.setting(ord)
    if isinstance(order, Value):
        c.min_numel = 1
        size, lone = abs(x), c.emit(Opcode.COUNT, torch.int64).equals(1)
        summed = _sum(c, c.where(lone, size, c.math("pow", size, order.to(size.dtype))))
        return c.where(lone, summed, c.math("pow", summed, (c.constant(1, order.dtype) / order).to(size.dtype)))
    if order == 2:
        # ATen gives a lone element's magnitude, whose square may overflow or vanish.
        lone = c.emit(Opcode.COUNT, torch.int64).equals(1)
        square = x.real * x.real + x.imag * x.imag if x.dtype.is_complex else x * x
        summed = _reduce(c, Accumulator.MAGNITUDES, c.where(lone, abs(x), square))
        return c.where(lone, summed, c.apply(Opcode.SQRT, summed))
    if order == 1:
        return _reduce(c, Accumulator.MAGNITUDES, abs(x))
    if order == 0:
        return _sum(c, x.differs(0).to(opmath(c.result)))
    c.min_numel = 1
    return _reduce(c, Accumulator.MAX if order == math.inf else Accumulator.MIN, abs(x))


@op("powsum", shape=ShapeRule.REDUCE, selects="ord", unpromoted=("ord",))
def powsum(c: Context, self: Arg, ord: Any = 2, *, dtype: torch.dtype | None = None) -> Value:
    _begin(c, dtype)
    c.require(ord.type.kind in (Kind.ONE, Kind.TWO), "only sums of first and second powers are fused")
    return _sum(c, abs(c(self)) if ord.type.kind is Kind.ONE else c(self) * c(self))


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
    own = ("correction",)

    @op(name, shape=ShapeRule.REDUCE, selects="correction", unpromoted=own, by_keyword=own)
    def spread(
        c: Context, self: Arg, correction: Any = None, *, dim: Dims = None, unbiased: bool = True, keepdim: bool = False
    ) -> Value:
        lost = int(unbiased) if correction is None else c.setting(correction)
        c.require(isinstance(lost, Value) or math.isfinite(lost), "the correction is not finite")
        c.min_numel = 1 if isinstance(lost, Value) else int(lost) + 1
        squares = _reduce(
            c, Accumulator.DEVIATION, c(self).to(torch.float64) if c.rules.variance_is_in_double else c.wide(self)
        )
        freedom = _count(c, squares) - (lost.to(squares.dtype) if isinstance(lost, Value) else lost)
        variance = squares / (c.where(freedom < 0, freedom - freedom, freedom) if isinstance(lost, Value) else freedom)
        return (c.apply(Opcode.SQRT, variance) if root else variance).to(opmath(c.dtype))


def _softmax(name: str, logarithm: bool) -> None:
    @op(name, f"special_{name}", shape=ShapeRule.SLICEWISE)
    def softmax(c: Context, self: Arg, *, dim: int | None = None, dtype: torch.dtype | None = None) -> Value:
        c.require(self.type.kind is not Kind.SCALAR and isinstance(dim, int), "it has no dimension")
        _begin(c, dtype)
        c.min_numel = 1
        shifted = c(self) - _reduce(c, Accumulator.MAX, c(self))
        total = _reduce(c, Accumulator.MAGNITUDES, power := c.math("exp", shifted))
        return shifted - c.math("log", total) if logarithm else power * (1 / total)

    @op(f"_{name}", shape=ShapeRule.SLICEWISE)
    def inner(c: Context, self: Arg, *, dim: int | None = None, half_to_float: bool = False) -> Value:
        return softmax(c, self, dim=dim, dtype=torch.float32 if half_to_float else None)


_softmax("softmax", logarithm=False)
_softmax("log_softmax", logarithm=True)
_extreme("max", Accumulator.MAX)
_extreme("min", Accumulator.MIN)
_truth("any", deciding=True)
_truth("all", deciding=False)
_spread("var", root=False)
_spread("std", root=True)
