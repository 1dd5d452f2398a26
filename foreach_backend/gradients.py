"""Fuses a graph that needs gradients, in forward and in backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import dynamo_private, torch_private
from .passes import effects
from .passes.calls import name_of
from .passes.fusable_nodes import NEEDS_GRAD
from .passes.lowering import Lowering


def worth_fusing(lowering: Lowering) -> bool:
    """AOTAutograd is slow to trace, so it gets only loops. They must be pure, so that backward may run them again."""
    repeats = Counter(entry.op for entry in lowering.unfused.elements() if entry.reason == NEEDS_GRAD)
    if max(repeats.values(), default=0) < 2 or lowering.barrier is not None:
        return False
    nodes = list(lowering.module.graph.nodes)
    regions = {ref.anchor.region for ref in lowering.inputs.values()}
    if any(lowering.writes[region] for region in regions) or any(effects.is_random(x, name_of(x)) for x in nodes):
        return False
    # A gradient can only be handed back for an argument.
    if any(node.op == "get_attr" and ref.example.requires_grad for node, ref in lowering.inputs.items()):
        return False
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return False
    # One autograd node stands for all the outputs, so none of them may lie on the way to another.
    for output in nodes[-1].all_input_nodes:
        for ref in lowering.refs.get(output, ()):
            feeds = any(x.example.requires_grad for x in lowering.refs_of(output.users))
            if ref.anchor.region in regions or (ref.example.requires_grad and feeds):
                return False
            regions.add(ref.anchor.region)
    return True


def differentiate(compiler: dynamo_private.Compiler, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    fused = dynamo_private.with_gradients(compiler, module, inputs)
    return lambda *arguments: _Fused.apply(fused, module, *arguments)


def _differentiable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _versions(values: Sequence[Any]) -> list[int]:
    return [torch_private.version(x) for x in values if isinstance(x, torch.Tensor) and not x.is_inference()]


class _Fused(torch.autograd.Function):
    """The fused backward serves the usual case: once, first order, with a gradient for every output. For any other,
    AOTAutograd would raise or put zeros for what is missing, so the plain graph is run again and differentiated."""

    @staticmethod
    def forward(context: Any, fused: Callable[..., Any], plain: GraphModule, *inputs: Any) -> tuple[Any, ...]:
        leaves = [x.detach().requires_grad_() if _differentiable(x) else x for x in inputs]
        with torch.enable_grad():
            outputs = fused(*leaves)
        results = [y.detach() if isinstance(y, torch.Tensor) else y for y in outputs]
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(r for r, y in zip(results, outputs) if torch.is_tensor(y) and not y.requires_grad)
        )
        context.fused, context.plain, context.inputs, context.versions = (
            (leaves, outputs),
            plain,
            inputs,
            _versions(inputs),
        )
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        fused, context.fused = context.fused, None
        higher_order = torch.is_grad_enabled()
        if fused and not higher_order and all(g is not None for g, y in zip(gradients, fused[1]) if _differentiable(y)):
            inputs, outputs = fused
        elif _versions(context.inputs) != context.versions:
            raise RuntimeError(
                "an input of a compiled graph has been modified by an inplace operation, and this backward pass must "
                "run the graph again because it is repeated, of higher order, or leaves some outputs out"
            )
        else:
            with torch.enable_grad():
                inputs = [x.view_as(x) if _differentiable(x) else x for x in context.inputs]
                outputs = context.plain(*inputs)
        used = [(y, g) for y, g in zip(outputs, gradients) if g is not None and _differentiable(y)]
        wanted = list(filter(_differentiable, inputs))
        found = (
            torch.autograd.grad(
                [y for y, _ in used], wanted, [g for _, g in used], create_graph=higher_order, allow_unused=True
            )
            if used
            else [None] * len(wanted)
        )
        remaining = iter(found)
        return None, None, *(next(remaining) if _differentiable(x) else None for x in inputs)
