"""Gives a call its signature from the graph's fake values, with the checks that eager mode makes as it records."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ... import reasons
from ...backends import backend_of
from ...compat import fx
from ...errors import Unfusable
from ...ir.dtypes import HALVES, NUMBER_DTYPES, is_integral
from ...ops import ShapeRule
from ...ops.context import KNOWN_VALUES, MAX_DIMS, ArgType, Kind
from ...plan.signature import Signature, describe
from ...policy import MAX_SHORT_SLICE
from .calls import Call
from .memory import Window

_SYMBOL_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
# The other foreach ops read a lone tensor as a Python number, which half types then keep wide.
_TAKE_A_LONE_TENSOR = ("add", "mul", "div", "addcmul", "addcdiv")


class Typer:
    def __init__(self) -> None:
        self._known: dict[Hashable, Signature | Unfusable] = {}

    def signature(self, call: Call, operands: Sequence[Any]) -> Signature:
        """`operands` are the call's as fake tensors, symbols and constants."""
        types = [_type_of(operand) for operand in operands]
        if call.op_def.shape.is_indexed and type(call.operands[1]) is not int:
            raise Unfusable(reasons.unsupported("its dimension changes from call to call"))
        if (unit := call.op_def.unit) and type(operands[unit]) is int and operands[unit] == 1:
            if types[0].kind is types[1].kind is Kind.SCALAR:
                types[unit] = types[unit]._replace(kind=Kind.ONE)
        if (at := call.op_def.selector) and operands[at] is not None:
            if type(operands[at]) not in NUMBER_DTYPES:
                raise Unfusable(reasons.CHANGING_OPTION)
            kinds = (kind for kind, value in KNOWN_VALUES.items() if value == operands[at])
            types[at] = types[at]._replace(kind=next(kinds, Kind.NUMBER))
        key = call.op_def, call.spelling, call.destination, repr(call.options), *types
        if key not in self._known:
            try:
                self._known[key] = describe(call.op_def, types, call.options, call.destination, call.spelling)
            except Unfusable as refusal:
                self._known[key] = refusal
        found = self._known[key]
        if isinstance(found, Unfusable):
            raise Unfusable(found.reason, found.refused)
        _check_values(found, operands)
        if call.spelling.foreach and call.op_def.name not in _TAKE_A_LONE_TENSOR and found.dtype in HALVES:
            if any(at and not at[1] and arg.is_tensor for at, arg in zip(call.spelling.operands, types)):
                raise Unfusable(reasons.unsupported("PyTorch reads its tensor operand as a number"))
        return found


def _type_of(value: Any) -> ArgType:
    if value is None:
        return ArgType(Kind.ABSENT)
    if isinstance(value, torch.Tensor):
        if value.is_conj() or value.is_neg():
            raise Unfusable(reasons.unsupported("an operand is lazily conjugated or negated"))
        if value.dim() > MAX_DIMS:
            raise Unfusable(reasons.TOO_MANY_DIMENSIONS)
        kind = Kind.ARRAY if value.dim() else Kind.SCALAR
        if kind is Kind.ARRAY and is_integral(value.dtype):
            view = Window.of(value)
            if all(size != 0 and (size == 1 or stride == 0) for size, stride in zip(view.sizes, view.strides)):
                kind = Kind.SINGLE
        return ArgType(kind, value.dtype, value.device)
    if isinstance(value, (list, tuple)):
        types = set(map(_type_of, value))
        if len(types) != 1 or (item := types.pop()).kind is not Kind.SCALAR:
            raise Unfusable(reasons.UNSUPPORTED_STACK)
        return item._replace(kind=Kind.LIST)
    dtype = NUMBER_DTYPES.get(type(value)) or _SYMBOL_DTYPES.get(type(value))
    if dtype is None or (type(value) is int and not -(2**63) <= value < 2**63):
        raise Unfusable(reasons.UNSUPPORTED_ARGUMENT)
    return ArgType(Kind.NUMBER, dtype)


def _check_values(signature: Signature, operands: Sequence[Any]) -> None:
    if signature.shape is ShapeRule.SLICEWISE and not has_short_slices(signature, operands[0]):
        raise Unfusable(reasons.LONG_SLICE)
    if signature.shape.is_indexed:
        _check_indexing(signature, *operands)
    for slot in signature.slots:
        number = operands[slot.position]
        if type(number) in NUMBER_DTYPES and not slot.admits(number):
            raise Unfusable(reasons.NUMBER_OUT_OF_RANGE)
    if signature.min_numel:
        sizes = Window.of(operands[0]).sizes
        least = [size if isinstance(size, int) else 2 * bool(size.is_positive) for size in sizes]  # type: ignore[attr-defined]
        if min(math.prod(least), _extent(signature, least)) < signature.min_numel:
            raise Unfusable(reasons.TOO_FEW_ELEMENTS)
    if signature.destination is not None:
        views = [Window.of(x) if isinstance(x, torch.Tensor) else None for x in operands]
        _check_destination(signature.destination, views if signature.shape is ShapeRule.BROADCAST else views[:1])


def _extent(signature: Signature, sizes: Sequence[int]) -> int:
    """Of the axis that a reduction removes."""
    return math.prod(sizes[dim] for dim in signature.reduced_dims(len(sizes)))


def has_short_slices(signature: Signature, reduced: torch.Tensor) -> bool:
    """Only speed depends on it, so the sizes that were traced will do."""
    hints = [MAX_SHORT_SLICE + 1 if (size := fx.hint(x)) is None else size for x in reduced.shape]
    return _extent(signature, hints) <= MAX_SHORT_SLICE


def _check_indexing(signature: Signature, own: torch.Tensor, dim: Any, index: torch.Tensor, source: Any = None) -> None:
    if index.dim() != (1 if signature.shape.takes_vector else own.dim()):
        raise Unfusable(reasons.BAD_SIZES)
    if signature.op_def.subscript and source is None and not all(Window.of(x).is_canonical() for x in (own, index)):
        raise Unfusable(reasons.STRIDED_SUBSCRIPT)
    visited = list(Window.of(own if signature.shape.takes_vector else index).sizes)
    visited[dim] = Window.of(index).sizes[0 if signature.shape.takes_vector else dim]
    if isinstance(source, torch.Tensor) and list(Window.of(source).sizes) != visited:
        raise Unfusable(reasons.SOURCE_OF_OTHER_SIZE)
    races = signature.destination is not None and not backend_of(signature.device).reads_indices_on_host
    if races and torch.are_deterministic_algorithms_enabled():
        raise Unfusable(reasons.DETERMINISTIC)


def _check_destination(destination: int, views: list[Window | None]) -> None:
    written = views[destination]
    assert written is not None
    inputs = [view for view in (views[:destination] if destination else views) if view]
    for dim in range(-max(len(view.sizes) for view in (*inputs, written)), 0):
        sizes = {view.sizes[dim] for view in inputs if -dim <= len(view.sizes)}
        if -dim > len(written.sizes) or (sizes - {1} or sizes) != {written.sizes[dim]}:
            raise Unfusable(reasons.DESTINATION_OF_OTHER_SIZE)
    steps = [(stride, size) for size, stride in zip(written.sizes, written.strides) if size != 1]
    known = sorted((stride, size) for stride, size in steps if isinstance(stride, int) and isinstance(size, int))
    overlaps = any(stride == 0 for stride, _ in steps)
    last = 0
    for stride, size in known:
        overlaps |= stride <= last
        last += (size - 1) * stride
    if overlaps and 0 not in written.sizes:
        raise Unfusable(reasons.OVERLAPS_ITSELF)
