"""Cuts a graph into its loops over parameters and the parts between them, which keep their order."""

from __future__ import annotations

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...compat import aten, fx
from ...ops import lookup
from ..lower.calls import CASTS, name_of
from ..lower.effects import is_random, reshapes

Compile = Callable[[GraphModule], Callable[..., Any]]

# Nodes that open and close a mode or a transform, such as autocast or `torch.func.grad`. No cut may lie between them.
_OPENS = re.compile(r"enter|increment_nesting|push_|hooks_disable")
_CLOSES = re.compile(r"exit|decrement_nesting|pop_|hooks_enable")
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def stitch(module: GraphModule, for_loops: Compile, for_the_rest: Compile) -> Callable[..., Any]:
    """A function that does what `module` does, by calling its pieces in turn."""
    values = fx.example_values(module, [])
    floats = _floats_of_inputs(module, values)
    nodes = [node for node in module.graph.nodes if node.op.startswith("call_") and node not in floats]
    # After a change of shape in place, the fake tensors no longer tell what crosses a seam.
    is_reshaped = any(reshapes(node, name_of(node)) and name_of(node) for node in nodes)
    if is_reshaped or not (loops := list(_loops(nodes, values))):
        return for_the_rest(module)
    cuts = [0, *itertools.chain.from_iterable(loops), len(nodes)]
    pieces = [
        (nodes[begin:end], at % 2 == 1) for at, (begin, end) in enumerate(itertools.pairwise(cuts)) if begin < end
    ]
    if all(is_loop or not any(_computes(node, values) for node in piece) for piece, is_loop in pieces):
        return for_loops(module)

    graph = Graph()
    copies = {node: graph.node_copy(node) for node in module.graph.nodes if node.op in ("placeholder", "get_attr")}
    held = {str(node.target): operator.attrgetter(str(node.target))(module) for node in copies if node.op == "get_attr"}
    grad_enabled = torch.is_grad_enabled()
    for at, (piece, is_loop) in enumerate(pieces):
        part, inputs, outputs = _extract(module, piece, floats)
        with torch.set_grad_enabled(grad_enabled):
            computes = any(_computes(node, values) for node in piece)
            held[f"piece_{at}"] = for_loops(part) if is_loop else for_the_rest(part) if computes else part.forward
        call = graph.call_method("__call__", (graph.get_attr(f"piece_{at}"), *map(copies.__getitem__, inputs)))
        for index, node in enumerate(outputs):
            copies[node] = graph.call_function(operator.getitem, (call, index))
        for node in piece:
            grad_enabled = bool(node.args[0]) if node.target is fx.SET_GRAD_ENABLED else grad_enabled
    for node in (*_needed(floats, [module.graph.output_node()]), module.graph.output_node()):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return GraphModule(held, graph, "StitchedGraph").forward


def reads_a_tensor_as_a_number(module: GraphModule) -> bool:
    """Dynamo leaves such a call whole for this backend, and Inductor cannot take it."""
    return any(isinstance(node.kwargs.get(name), Node) for node in module.graph.nodes for name in ("alpha", "value"))


def _is_in_the_table(node: Node) -> bool:
    name = name_of(node)
    variant = lookup(name) if name else None
    # Indexing is a model's as often as a loop's, and Inductor has its own ways with it.
    if name in (*CASTS, "norm", "setitem") or (name and is_random(node, name)):
        return True
    return variant is not None and not variant.op_def.shape.is_indexed


def _computes(node: Node, values: dict[Node, Any]) -> bool:
    """False for arithmetic on numbers, views and changes of mode."""
    inputs = [x for source in node.all_input_nodes for x in fx.tensors_in(values.get(source))]
    results = fx.tensors_in(values.get(node))
    if not all(map(fx.is_ordinary, (*inputs, *results))):
        return True
    known = set(map(aten.storage_key, inputs))
    writes = bool(inputs) and ((name_of(node) or "").endswith("_") or _is_in_the_table(node))
    return writes or any(aten.storage_key(x) not in known for x in results)


def _suits_a_loop(node: Node, values: dict[Node, Any], grad_enabled: bool) -> bool:
    if node.target is fx.SET_GRAD_ENABLED or node.op == "call_module":
        return False
    tensors = [x for source in (node, *node.all_input_nodes) for x in fx.tensors_in(values.get(source))]
    if not all(map(fx.is_ordinary, tensors)):
        return False
    if not _computes(node, values):
        return node in values
    return _is_in_the_table(node) and not (grad_enabled and any(x.requires_grad for x in tensors))


def _loops(nodes: list[Node], values: dict[Node, Any]) -> Iterator[tuple[int, int]]:
    depth, grad_enabled, suits = 0, torch.is_grad_enabled(), []
    for node in nodes:
        mode = "" if name_of(node) else getattr(node.target, "__name__", "")
        depth += bool(_OPENS.search(mode))
        suits.append(depth == 0 and _suits_a_loop(node, values, grad_enabled))
        depth -= bool(_CLOSES.search(mode))
        grad_enabled = bool(node.args[0]) if node.target is fx.SET_GRAD_ENABLED else grad_enabled
    for suited, group in itertools.groupby(range(len(nodes)), suits.__getitem__):
        if suited and (loop := _loop_within(list(group), nodes, values)):
            yield loop


def _loop_within(run: list[int], nodes: list[Node], values: dict[Node, Any]) -> tuple[int, int] | None:
    """A loop applies one line of source to several of the graph's inputs. A model's layers apply it to activations."""
    positions: defaultdict[Hashable, list[int]] = defaultdict(list)
    subjects: defaultdict[Hashable, set[Node]] = defaultdict(set)
    for at in run:
        if _is_in_the_table(node := nodes[at]) and _computes(node, values):
            line = node.target, node.meta.get("stack_trace")
            first = node.args[0] if node.args and isinstance(node.args[0], (list, tuple)) else node.args[:1]
            positions[line] += [at] * len(first)
            subjects[line].update(filter(None, (_input_behind(x, values) for x in first if isinstance(x, Node))))
    if not any(len(inputs) > 1 for inputs in subjects.values()):
        return None
    repeated = [at for found in positions.values() if len(found) > 1 for at in found]
    begin, end = min(repeated), max(repeated) + 1
    while end <= run[-1] and nodes[end].target is operator.getitem:  # no list crosses a seam
        end += 1
    members = set(nodes[begin:end])
    crossing = (x for node in members for x in node.all_input_nodes if x not in members)
    return (begin, end) if all(isinstance(values.get(x), (torch.Tensor, *_NUMBERS)) for x in crossing) else None


def _input_behind(node: Node, values: dict[Node, Any]) -> Node | None:
    while node.op.startswith("call_") and node.all_input_nodes and not _computes(node, values):
        node = node.all_input_nodes[0]
    return None if node.op.startswith("call_") else node


def _floats_of_inputs(module: GraphModule, values: dict[Node, Any]) -> dict[Node, None]:
    """Dynamo passes a float that changes as a tensor. Inductor takes no float, so each piece works it out again."""
    found: dict[Node, None] = {}
    for node in module.graph.nodes:
        known = all(x in found or x.op == "placeholder" for x in node.all_input_nodes)
        wrapped = all(fx.holds_a_python_number(x) for x in node.all_input_nodes if fx.tensors_in(values.get(x)))
        if node.op.startswith("call_") and isinstance(values.get(node), torch.SymFloat) and known and wrapped:
            found[node] = None
    return found


def _needed(floats: dict[Node, None], users: list[Node]) -> list[Node]:
    wanted = set(users)
    for node in reversed(floats):
        if not wanted.isdisjoint(node.users):
            wanted.add(node)
    return [node for node in floats if node in wanted]


def _extract(
    module: GraphModule, piece: list[Node], floats: dict[Node, None]
) -> tuple[GraphModule, list[Node], list[Node]]:
    own, graph = [*_needed(floats, piece), *piece], Graph()
    members = set(own)
    sizes = [
        x for x in module.graph.find_nodes(op="placeholder") if isinstance(x.meta.get("example_value"), torch.SymInt)
    ]
    outside = dict.fromkeys((*sizes, *(x for node in own for x in node.all_input_nodes if x not in members)))
    inputs = [node for node in outside if node.op != "get_attr"]
    outputs = [node for node in piece if not members.issuperset(node.users)]
    copies = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(inputs)}
    for node, copy in copies.items():
        copy.meta = {"example_value": node.meta.get("example_value")}
    for node in (*(x for x in outside if x.op == "get_attr"), *own):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.__getitem__, outputs)))
    return GraphModule(module, graph), inputs, outputs
