"""Spells `cat` and `stack` of arrays as a copy of each tensor into its part of the result, since copies fuse."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ...compat import fx
from .calls import name_of
from .respelling import Spelling, Values, Writer, is_plain_array

_JOINS = ("cat", "concat", "concatenate", "stack")


def find_join(node: Node, values: Values) -> Spelling | None:
    if node.op != "call_function" or name_of(node) not in _JOINS or not node.args or node.kwargs.keys() - {"dim"}:
        return None
    items: Any = node.args[0]
    dim, result = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0), values.get(node)
    if not (isinstance(items, (list, tuple)) and len(items) > 1 and type(dim) is int and result is not None):
        return None
    tensors: list[Any] = [result, *(values.get(item) for item in items)]
    if not all(map(is_plain_array, tensors)):
        return None
    if not all(isinstance(size, int) for x in tensors for size in (*x.shape, *x.stride())):
        return None
    rank = result.dim() - (name_of(node) == "stack")
    alike = all((x.dim(), x.dtype, x.device) == (rank, result.dtype, result.device) for x in tensors[1:])
    # With four dimensions or five, ATen may choose a channels-last result.
    in_rows = result.is_contiguous() and (result.dim() < 4 or (tensors[1].is_contiguous() and tensors[1].size(-1) > 1))
    apart = all(size == 1 for size in result.shape[:dim])  # parts that interleave would be taken to overlap
    return partial(_copy_into_parts, result, list(items), dim) if alike and in_rows and apart else None


def _copy_into_parts(result: Any, items: list[Node], dim: int, writer: Writer) -> Node:
    items = [writer.copies[item] for item in items]
    whole = writer.call(torch.empty, (tuple(result.shape),), result, dtype=result.dtype, device=result.device)
    unversioned = writer.call(fx.GET_DATA, (whole,), result.detach())
    if name_of(writer.old) == "stack":
        parts = writer.call("unbind", (unversioned, dim), result.unbind(dim))
    else:
        lengths = [writer.known[item].size(dim) for item in items]
        parts = writer.call("split", (unversioned, lengths, dim), result.split(lengths, dim))
    targets = [writer.call(operator.getitem, (parts, at), part) for at, part in enumerate(writer.known[parts])]
    for target, item in zip(targets, items):
        writer.call("copy_", (target, item), writer.known[target])
    return whole
