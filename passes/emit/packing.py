"""Makes a rewritten graph cheap to call. Python pays for each name that a function takes, passes on and clears."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import Graph, GraphModule, Node

from .admission import Bypass, admit
from .fused_call import FusedCall, launch

Values = tuple[Any, ...]


def packed(module: GraphModule) -> Callable[..., Any]:
    """Like `module.forward`, by position only. The inputs and attributes travel as one tuple."""
    graph = module.graph
    attributes = {node: operator.attrgetter(str(node.target))(module) for node in graph.nodes if node.op == "get_attr"}
    positions = {node: at for at, node in enumerate((*graph.find_nodes(op="placeholder"), *attributes))}
    ((holder, *checked),) = (node.args for node in graph.find_nodes(op="call_function", target=admit))
    admission, pick = attributes[holder], _picker([positions[node] for node in checked])
    forward, constants = _over_a_tuple(module, positions, attributes).forward, tuple(attributes.values())

    def run(*arguments: Any) -> Any:
        inputs = arguments + constants
        try:
            admission.admit(pick(inputs))
        except Bypass as bypass:
            instead = bypass.run
        else:
            return forward(inputs)
        return instead()

    return run


def _over_a_tuple(module: GraphModule, positions: dict[Node, int], attributes: dict[Node, Any]) -> GraphModule:
    graph = Graph()
    inputs = graph.placeholder("inputs")
    copies: dict[Node, Node] = {}
    held: dict[str, Any] = {}

    def value(node: Node) -> Node:
        if node not in copies:
            copies[node] = graph.call_function(operator.getitem, (inputs, positions[node]))
        return copies[node]

    for node in module.graph.nodes:
        if node.target is launch:
            holder, *operands = node.args
            made = {x: at for at, x in enumerate((x for x in operands if x not in positions), len(positions))}
            pick = _picker([made[x] if x in made else positions[x] for x in operands])
            held[holder.target] = partial(_launch, attributes[holder], pick)
            copies[node] = graph.call_method("__call__", (graph.get_attr(holder.target), inputs, *map(value, made)))
        elif node not in positions and node.target is not admit:
            if node.op == "call_module":
                held[node.target] = module.get_submodule(node.target)
            copies[node] = graph.node_copy(node, value)
    return GraphModule(held, graph, type(module).__name__)


def _picker(positions: list[int]) -> Callable[[Values], Values]:
    first = positions[0] if positions else 0
    run = range(first, first + len(positions))
    return (
        operator.itemgetter(slice(run.start, run.stop)) if positions == list(run) else operator.itemgetter(*positions)
    )


def _launch(call: FusedCall, pick: Callable[[Values], Values], inputs: Values, *made: Any) -> Any:
    return call.native(pick(inputs + made))
