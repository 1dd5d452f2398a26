"""Copies a graph with some nodes spelled as others that fuse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ...compat import fx

Values = dict[Node, Any]


def is_plain_array(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and fx.is_ordinary(value) and not value.requires_grad and value.dim() > 0


class Writer:
    """Adds the nodes that stand for one of the old graph."""

    def __init__(self, graph: Graph, known: Values, copies: dict[Node, Node], old: Node) -> None:
        self.graph, self.known, self.copies, self.old = graph, known, copies, old

    def call(self, target: Any, args: tuple[Any, ...], value: Any, **kwargs: Any) -> Node:
        """`target` is a function or a method's name, and `value` what it gives."""
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta["stack_trace"], self.known[node] = self.old.meta.get("stack_trace"), value
        return node

    def compute(self, method: str, *args: Any, **kwargs: Any) -> Node:
        first, *rest = map_arg(args, self.known.__getitem__)
        return self.call(method, args, getattr(first, method)(*rest, **kwargs), **kwargs)

    def replace(self, user: Node, node: Node | None) -> None:
        """For a spelling that gives no node of its own, but one for each user. None drops the user."""
        self.copies[user] = node  # type: ignore[assignment]


Spelling = Callable[[Writer], Node | None]


def respell(
    module: GraphModule, values: Values, *finders: Callable[[Node, Values], Spelling | None]
) -> tuple[GraphModule, Values]:
    spellings = {node: found for node in module.graph.nodes for find in finders if (found := find(node, values))}
    if not spellings:
        return module, values
    graph = Graph()
    copies: dict[Node, Node] = {}
    known: Values = {}
    for node in module.graph.nodes:
        if node in copies:
            continue
        spell = spellings.get(node)
        own = spell(Writer(graph, known, copies, node)) if spell else graph.node_copy(node, copies.__getitem__)
        if own:
            copies[node] = own
            if node in values:
                known[own] = values[node]
    return GraphModule(module, graph), known
