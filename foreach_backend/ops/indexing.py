"""Reads and writes at positions that a tensor gives. The planner makes the first operand an indexed one."""

from __future__ import annotations

from typing import Any

import torch

from ..ir.builder import Value
from .context import Arg, Context, Kind
from .table import Promotion, ShapeRule, StrideRule, op

_TRAITS: dict[str, Any] = {"promotion": Promotion.SELF, "stride_rule": StrideRule.CONTIGUOUS, "complex": True}


def _locate(c: Context, self: Arg, dim: Arg, index: Arg) -> None:
    """The dimension becomes the op's first number."""
    c.require(min(self.type.kind, index.type.kind) > Kind.SCALAR, "its tensor or its index is 0-dim")
    c.require(dim.type.is_number and dim.type.dtype == torch.int64, "its dimension is not an integer")
    c.read(dim, torch.int64)


@op("gather", shape=ShapeRule.GATHER, ranks=(2, 0, 2), **_TRAITS)
def gather(c: Context, self: Arg, dim: Arg, index: Arg, *, sparse_grad: bool = False) -> Value:
    _locate(c, self, dim, index)
    return c.read(self, c.dtype)


@op("index_select", shape=ShapeRule.SELECT, ranks=(2,), **_TRAITS)
def index_select(c: Context, self: Arg, dim: Arg, index: Arg) -> Value:
    return gather(c, self, dim, index)


@op("scatter", shape=ShapeRule.SCATTER, ranks=(2, 0, 2, 2), **_TRAITS)
def scatter(c: Context, self: Arg, dim: Arg, index: Arg, src: Arg) -> Value:
    _locate(c, self, dim, index)
    c.require(src.type.kind is not Kind.SCALAR, "its source is 0-dim")
    return c.read(src, c.dtype)


@op("index_copy", shape=ShapeRule.INDEX_COPY, ranks=(2, 0, 1, 2), **_TRAITS)
def index_copy(c: Context, self: Arg, dim: Arg, index: Arg, source: Arg) -> Value:
    return scatter(c, self, dim, index, source)


@op("index", shape=ShapeRule.SELECT, subscript=True, ranks=(2,), **_TRAITS)
def subscript(c: Context, self: Arg, dim: Arg, index: Arg) -> Value:
    c.require(index.type.dtype in (torch.int64, torch.int32), "its index is a mask")
    return gather(c, self, dim, index)


@op("index_put", shape=ShapeRule.INDEX_COPY, subscript=True, ranks=(2, 0, 1, 2), **_TRAITS)
def assignment(c: Context, self: Arg, dim: Arg, index: Arg, values: Arg, *, accumulate: bool = False) -> Value:
    c.require(index.type.dtype in (torch.int64, torch.int32), "its index is a mask")
    c.require(not accumulate, "it accumulates")
    return scatter(c, self, dim, index, values)
