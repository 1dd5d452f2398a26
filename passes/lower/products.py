"""Lowers small matrix products as opaque ops, which their batching rule runs together."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from ... import reasons
from ...backends import backend_of
from ...compat import fx
from ...errors import Unfusable
from ...ops.opaque import PRODUCTS
from ...plan import Op
from .lowering import Lowering, Product
from .memory import Region, Window

_FACTORS = (int, float, torch.SymInt, torch.SymFloat)


def is_product(name: str) -> bool:
    return name == "matmul" or name.removesuffix("_") in PRODUCTS


def add_product(lowering: Lowering, node: Node, name: str) -> None:
    """Raises Unfusable, and adds nothing, if the node is to run by itself."""
    product = _read(node, name, lowering.values)
    refs, result = lowering.refs_of(node.args), lowering.values[node]  # type: ignore[arg-type]
    _check([ref.example for ref in refs], result, lowering.grad_enabled[-1])
    if name.endswith("_"):
        written = refs[0]
        if any(lowering.memory.may_overlap(written.view, ref.view) for ref in refs[1:]):
            raise Unfusable(reasons.OVERLAPS_OPERAND)
    else:
        written = lowering.add_result(result, Region(), (len(lowering.program.ops),))
    after = lowering.needs_of(node.all_input_nodes).union(*(ref.needs for ref in refs))
    op = Op(reads=tuple(ref.view for ref in refs), writes=(written.view,), opaque=product.name)
    lowering.add_op(op, product._replace(result=None if name.endswith("_") else written), after)
    lowering.refs[node], lowering.needs[node] = [written], written.needs


def _read(node: Node, name: str, values: dict[Node, Any]) -> Product:
    adds = "add" in name
    given = dict.fromkeys(("beta", "alpha") * adds, 1) | node.kwargs
    tensors = [values.get(x) if isinstance(x, Node) else x for x in node.args]
    factors = [values.get(x) if isinstance(x, Node) else x for x in given.values()]
    if len(tensors) != 2 + adds or len(given) != 2 * adds:
        raise Unfusable(reasons.UNSUPPORTED_SPELLING)
    if not all(isinstance(x, torch.Tensor) for x in tensors) or not all(type(x) in _FACTORS for x in factors):
        raise Unfusable(reasons.UNSUPPORTED_ARGUMENT)
    if name == "matmul":
        first, second = (Window.of(x).sizes for x in tensors)  # type: ignore[arg-type]
        if len(first) not in (2, 3) or len(first) != len(second) or first[:-2] != second[:-2]:
            raise Unfusable(reasons.unsupported("only products of matrices, or of equal batches of them, are batched"))
        name = "mm" if len(first) == 2 else "bmm"
    return Product(name, (*node.args, *given.values()))


def _check(tensors: list[torch.Tensor], result: torch.Tensor, grad_enabled: bool) -> None:
    if grad_enabled and any(x.requires_grad for x in tensors):
        raise Unfusable(reasons.NEEDS_GRAD)
    if reason := backend_of(result.device).why_unsupported():
        raise Unfusable(reason)
    if any((x.dtype, x.device) != (result.dtype, result.device) for x in tensors):
        raise Unfusable(reasons.AUTOCAST)
    if not result.dtype.is_floating_point or any(x.is_neg() for x in tensors):
        raise Unfusable(reasons.OPAQUE)
    sizes = [fx.hint(size) for size in (*tensors[-2].shape, tensors[-1].shape[-1])]
    if not 0 < math.prod(size or 0 for size in sizes) <= backend_of(result.device).max_product_work:
        raise Unfusable(reasons.LARGE_PRODUCT)
