"""Spellings for which ATen runs another kernel than the method's, and so rounds in another way."""

from __future__ import annotations

from dataclasses import replace

from ..ir.builder import Value
from . import arithmetic
from .context import Arg, Context
from .table import OPS, OpDef, Variant


def _takes_multi_tensor_kernel(c: Context, tensor: Arg, number: Arg) -> bool:
    """Such a kernel promotes nothing, and computes with the number as it is."""
    c.even_list = (
        c.rules.has_multi_tensor_kernels and number.type.is_number and not c.integral and tensor.type.dtype == c.dtype
    )
    return c.even_list


def _div_by_listed_number(c: Context, self: Arg, other: Arg) -> Value:
    return c(self) / c.wide(other) if _takes_multi_tensor_kernel(c, self, other) else arithmetic.div(c, self, other)


def _foreach_pow(c: Context, self: Arg, exponent: Arg) -> Value:
    if not _takes_multi_tensor_kernel(c, *((exponent, self) if self.type.is_number else (self, exponent))):
        return arithmetic.pow(c, self, exponent)
    c.stride_order = [int(self.type.is_number)]
    return c.math("pow", c.wide(self), c.wide(exponent))


# `mul_.Scalar`, which `_foreach_mul_` calls and `Tensor.mul_` does not, puts its number on the left.
_MUL_IN_PLACE = replace(OPS["mul"], lower=lambda c, self, other: c.by_value(self) * c.by_value(other))
_DIV_BY_LIST = replace(OPS["div"], lower=_div_by_listed_number)
_FOREACH_POW = replace(OPS["pow"], lower=_foreach_pow)


def scalar_overload(variant: Variant, listed: bool) -> OpDef:
    """The definition for an overload that takes a number or, if `listed`, a number per item."""
    if variant.op_def is OPS["mul"] and variant.in_place:
        return _MUL_IN_PLACE
    if variant.op_def is OPS["div"] and listed:
        return _DIV_BY_LIST
    return _FOREACH_POW if variant.op_def is OPS["pow"] and variant.foreach else variant.op_def
