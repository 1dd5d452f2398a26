"""Spells `cat` and `stack` of arrays as a copy of each tensor into its part of the result, since copies fuse."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..private import fx
from .calls import name_of

_JOINS = ("cat", "concat", "concatenate", "stack")


def split_joins(module: GraphModule, values: dict[Node, Any]) -> tuple[GraphModule, dict[Node, Any]]:
    joins = {node: found for node in module.graph.nodes if (found := _items_and_dim(node, values))}
    if not joins:
        return module, values
    graph = Graph()
    copies: dict[Node, Node] = {}
    known: dict[Node, Any] = {}
    for node in module.graph.nodes:
        if node in joins:
            items, dim = joins[node]
            copies[node] = _copy_into_parts(graph, known, node, values[node], [copies[item] for item in items], dim)
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if node in values:
            known[copies[node]] = values[node]
    return GraphModule(module, graph), known


def _items_and_dim(node: Node, values: dict[Node, Any]) -> tuple[list[Node], int] | None:
    if node.op != "call_function" or name_of(node) not in _JOINS or not node.args or node.kwargs.keys() - {"dim"}:
        return None
    items: Any = node.args[0]
    dim, result = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0), values.get(node)
    if not (isinstance(items, (list, tuple)) and len(items) > 1 and type(dim) is int and result is not None):
        return None
    tensors: list[Any] = [result, *(values.get(item) for item in items)]
    if not all(isinstance(x, torch.Tensor) and fx.is_ordinary(x) and not x.requires_grad for x in tensors):
        return None
    if not all(isinstance(size, int) for x in tensors for size in (*x.shape, *x.stride())):
        return None
    rank = result.dim() - (name_of(node) == "stack")
    alike = all((x.dim(), x.dtype, x.device) == (rank, result.dtype, result.device) for x in tensors[1:])
    # With four dimensions or five, ATen may choose a channels-last result.
    in_rows = result.is_contiguous() and (result.dim() < 4 or (tensors[1].is_contiguous() and tensors[1].size(-1) > 1))
    apart = all(size == 1 for size in result.shape[:dim])  # parts that interleave would be taken to overlap
    return (list(items), dim) if alike and rank and in_rows and apart else None


def _copy_into_parts(
    graph: Graph, known: dict[Node, Any], join: Node, result: Any, items: list[Node], dim: int
) -> Node:
    def add(node: Node, value: Any) -> Node:
        node.meta["stack_trace"], known[node] = join.meta.get("stack_trace"), value
        return node

    options = {"dtype": result.dtype, "device": result.device}
    whole = add(graph.call_function(torch.empty, (tuple(result.shape),), options), result)
    unversioned = add(graph.call_function(fx.GET_DATA, (whole,)), result.detach())
    if name_of(join) == "stack":
        parts = add(graph.call_method("unbind", (unversioned, dim)), result.unbind(dim))
    else:
        lengths = [known[item].size(dim) for item in items]
        parts = add(graph.call_method("split", (unversioned, lengths, dim)), result.split(lengths, dim))
    targets = [add(graph.call_function(operator.getitem, (parts, at)), x) for at, x in enumerate(known[parts])]
    for target, item in zip(targets, items):
        add(graph.call_method("copy_", (target, item)), known[target])
    return whole
