"""Copies, casts and fills."""

from __future__ import annotations

from typing import Any

import torch

from ..ir.builder import Value
from .context import Arg, Context
from .table import Promotion, ShapeRule, StrideRule, op

_LIKE_SELF: dict[str, Any] = {"promotion": Promotion.SELF, "stride_rule": StrideRule.PRESERVE, "complex": True}


def _allocate_like(c: Context, dtype: torch.dtype | None, memory_format: torch.memory_format | None) -> None:
    c.dtype = c.result = dtype or c.dtype
    if memory_format == torch.contiguous_format:
        c.stride_rule = StrideRule.CONTIGUOUS
    else:
        c.require(memory_format in (None, torch.preserve_format), "it changes the memory format")


def _constant_like(name: str, number: int) -> None:
    @op(name, **_LIKE_SELF)
    def constant(
        c: Context, self: Arg, *, dtype: torch.dtype | None = None, memory_format: torch.memory_format | None = None
    ) -> Value:
        _allocate_like(c, dtype, memory_format)
        return c.constant(number, c.dtype)


_constant_like("zeros_like", 0)
_constant_like("ones_like", 1)


@op("full_like", **_LIKE_SELF)
def full_like(
    c: Context,
    self: Arg,
    fill_value: Arg,
    *,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
) -> Value:
    _allocate_like(c, dtype, memory_format)
    return fill(c, self, fill_value)


@op("_to_copy", "clone", float8=True, **_LIKE_SELF)
def to_copy(
    c: Context, self: Arg, *, dtype: torch.dtype | None = None, memory_format: torch.memory_format | None = None
) -> Value:
    _allocate_like(c, dtype, memory_format)
    return c.read(self, c.dtype)


@op("copy", float8=True, **_LIKE_SELF)
def copy(c: Context, self: Arg, src: Arg) -> Value:
    c.require(src.type.device == self.type.device, "it copies between devices")
    return c.read(src, c.dtype)


@op("fill", **_LIKE_SELF)
def fill(c: Context, self: Arg, value: Arg) -> Value:
    c.require(value.type.is_number or value.type.dtype == c.dtype, "PyTorch checks this fill value's range")
    return c.read(value, c.dtype)


@op("zero", **_LIKE_SELF)
def zero(c: Context, self: Arg) -> Value:
    return c.constant(0, c.dtype)


@op("stack", shape=ShapeRule.STACK, stride_rule=StrideRule.CONTIGUOUS, complex=True)
def stack(c: Context, tensors: Arg, *, dim: int = 0) -> Value:
    return c.read(tensors, c.dtype)
