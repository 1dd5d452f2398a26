"""Traces a graph together with its backward pass, and cuts the two apart at the tensors that autograd saves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ... import reasons
from ...backends import BACKENDS
from ...compat import aten, autograd
from ...passes.lower import effects
from ...passes.lower.calls import name_of
from ...passes.lower.lowering import Lowering


class Halves(NamedTuple):
    forward: GraphModule  # inputs -> results, saved tensors, the numbers that backward needs
    backward: GraphModule  # saved tensors, numbers, a gradient per differentiable result -> one per input, or None
    differentiable: list[bool]  # of each result
    saved: list[int | None]  # of each saved tensor: the input that it is, if any
    grad_enabled: bool  # as the graph starts


def needs_grad(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def reads_input_number(node: Node) -> bool:
    """True for an `item()` of an input. Dynamo passes a float that changes between calls as a 0-dim tensor."""
    return name_of(node) == "item" and all(source.op == "placeholder" for source in node.all_input_nodes)


def worth_fusing(lowering: Lowering) -> bool:
    """Tracing is slow, so only a graph with a loop is traced. Its autograd history must follow from sizes alone."""
    repeats = Counter(entry.op for entry in lowering.unfused.elements() if entry.reason == reasons.NEEDS_GRAD)
    if max(repeats.values(), default=0) < 2 or lowering.barrier is not None:
        return False
    if lowering.grad_enabled != [lowering.grad_enabled_at_entry]:
        return False
    nodes = list(lowering.module.graph.nodes)
    regions = {ref.anchor.region for ref in lowering.inputs.values()}
    if any(lowering.writes[region] for region in regions) or any(effects.is_random(x, name_of(x)) for x in nodes):
        return False
    if any(effects.depends_on_values(node, name_of(node)) and not reads_input_number(node) for node in nodes):
        return False
    # A gradient can only be handed back for an argument.
    if any(node.op == "get_attr" and ref.example.requires_grad for node, ref in lowering.inputs.items()):
        return False
    if any(map(torch.is_autocast_enabled, BACKENDS)):
        return False
    # One autograd node stands for all the outputs, so none of them may lie on the way to another.
    for output in nodes[-1].all_input_nodes:
        for ref in lowering.refs.get(output, ()):
            feeds = any(x.example.requires_grad for x in lowering.refs_of(output.users))
            if ref.anchor.region in regions or (ref.example.requires_grad and feeds):
                return False
            regions.add(ref.anchor.region)
    return True


def split(lowering: Lowering) -> Halves | None:
    """Gives None if the graph cannot be split, as when it overwrites a saved tensor, where autograd must raise."""
    module = lowering.module
    differentiable: list[bool] = []
    origins: list[int | None] = []
    overwritten = False

    def joint(*inputs: Any) -> Any:
        nonlocal overwritten
        saved: list[tuple[torch.Tensor, int]] = []
        placeholders: list[torch.Tensor] = []

        def pack(tensor: torch.Tensor) -> int:
            saved.append((tensor, aten.version(tensor)))
            return len(saved) - 1

        with torch.autograd.graph.saved_tensors_hooks(pack, placeholders.__getitem__):
            results = list(module(*inputs))
        overwritten = any(aten.version(x) != version for x, version in saved)
        positions = {id(x): at for at, x in enumerate(inputs)}
        origins.extend(positions.get(id(x)) for x, _ in saved)
        differentiable.extend(map(needs_grad, results))
        ends = list(filter(needs_grad, results))
        placeholders += [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x, _ in saved]
        seeds = [torch.empty(y.shape, dtype=y.dtype, device=y.device) for y in ends]
        sources = list(filter(needs_grad, inputs))
        found = iter(torch.autograd.grad(ends, sources, seeds, allow_unused=True) if ends else ())
        gradients = [next(found, None) if needs_grad(x) else None for x in inputs]
        return results, [x for x, _ in saved], placeholders, seeds, gradients

    traced = autograd.trace(joint, [lowering.values[node] for node in module.graph.find_nodes(op="placeholder")])
    if overwritten or not any(differentiable):
        return None
    outputs: Any = traced.graph.output_node().args[0]
    results, saved, placeholders, seeds, gradients = outputs
    nodes = list(traced.graph.nodes)[:-1]
    earlier = set(nodes[: nodes.index([*placeholders, *seeds][0])])
    first = earlier | {node for node in nodes if _is_forward_number(node, earlier)}
    second = set(nodes) - first - {*placeholders, *seeds}
    crossing = [node for node in nodes if node in first and not second.isdisjoint(node.users)]
    if not all(_is_forward_number(node, earlier) for node in crossing):  # a derivative has bypassed the hooks
        return None
    kept = [node for node, origin in zip(saved, origins) if origin is None]
    return Halves(
        _extract(traced, traced.graph.find_nodes(op="placeholder"), first, (results, kept, crossing)),
        _extract(traced, [*placeholders, *crossing, *seeds], second, gradients),
        differentiable,
        origins,
        lowering.grad_enabled_at_entry,
    )


def _is_forward_number(node: Node, earlier: set[Node]) -> bool:
    """True for a size or a float that is known once forward has run."""
    if not isinstance(node.meta.get("val"), (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return False
    return node in earlier or all(x in earlier or _is_forward_number(x, earlier) for x in node.all_input_nodes)


def _extract(traced: GraphModule, inputs: Sequence[Node], members: set[Node], outputs: Any) -> GraphModule:
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in inputs:
        copies[node] = graph.placeholder(f"input_{len(copies)}")
        copies[node].meta = dict(node.meta)
    for node in traced.graph.nodes:
        if node in members and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(torch.fx.map_arg(outputs, copies.__getitem__))
    return GraphModule(traced, graph)
