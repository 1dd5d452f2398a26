"""Matrix products. No kernel is written for them: those of one shape become one of torch's batched calls."""

from __future__ import annotations

import torch

from ..ir.builder import Value
from ..ir.opcodes import Opcode
from .arithmetic import ONE
from .context import Arg, Context
from .table import Promotion, ShapeRule, StrideRule, op


def _product(c: Context, tensors: tuple[Arg, ...], numbers: tuple[Arg, ...] = ()) -> Value:
    c.require(c.dtype.is_floating_point, "only products of floats are batched")
    in_order = all(arg.type.is_tensor for arg in tensors) and all(arg.type.is_number for arg in numbers)
    c.require(in_order, "its matrices are no tensors, or its factors no numbers")
    c.require(len({arg.type.device for arg in tensors}) == 1, "its tensors are on different devices")
    values = [c.read(arg, c.dtype) for arg in tensors] + [c.read(arg, torch.float64) for arg in numbers]
    return c.emit(Opcode.PRODUCT, c.dtype, *values)


def _with_addend(name: str, rank: int) -> None:
    @op(name, promotion=Promotion.SELF, shape=ShapeRule.PRODUCT, stride_rule=StrideRule.CONTIGUOUS, ranks=(rank,) * 3)
    def product(c: Context, self: Arg, mat1: Arg, mat2: Arg, beta: Arg = ONE, alpha: Arg = ONE) -> Value:
        return _product(c, (self, mat1, mat2), (beta, alpha))


def _plain(name: str, rank: int) -> None:
    @op(name, promotion=Promotion.SELF, shape=ShapeRule.PRODUCT, stride_rule=StrideRule.CONTIGUOUS, ranks=(rank,) * 2)
    def product(c: Context, self: Arg, mat2: Arg) -> Value:
        return _product(c, (self, mat2))


_plain("mm", 2)
_plain("bmm", 3)
_with_addend("addmm", 2)
_with_addend("baddbmm", 3)
