"""Defines the autograd node that stands for a whole fused graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from ...backends import BACKENDS
from ...compat import autograd
from .halves import Halves, needs_grad, reads_input_number
from .saved import Saved

Gradients = Sequence[torch.Tensor | None]


class _Compiled(NamedTuple):
    plain: GraphModule
    halves: Halves
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    read: list[bool]  # of each input: whether the graph reads it as a number


class _TensorMeta(NamedTuple):
    """Describes an input without holding its elements, which eager autograd would not hold either."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    number: Any

    @classmethod
    def of(cls, x: torch.Tensor, read: bool) -> _TensorMeta:
        return cls(x.shape, x.stride(), x.dtype, x.device, x.item() if read else None)

    def phantom(self) -> torch.Tensor:
        if self.number is not None:
            return torch.tensor(self.number, dtype=self.dtype).reshape(self.shape)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def differentiate(
    plain: GraphModule, halves: Halves, compile: Callable[[GraphModule], Callable[..., Any]]
) -> Callable[..., Any]:
    read = [any(map(reads_input_number, node.users)) for node in plain.graph.find_nodes(op="placeholder")]
    graphs = _Compiled(plain, halves, compile(halves.forward), compile(halves.backward), read)

    def run(*inputs: Any) -> Any:
        with torch.enable_grad():  # the graph itself may have turned gradients on
            return _Fused.apply(graphs, _Ports.apply(*filter(needs_grad, inputs)), *inputs)

    return run


class _Ports(torch.autograd.Function):
    """Gives a port for each input: a tensor of one element that passes its gradient on to that input."""

    @staticmethod
    def forward(context: Any, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.set_materialize_grads(False)
        return tuple(x.new_empty_strided(x.shape, (0,) * x.dim()) for x in inputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Gradients:
        return gradients


class _Phantom(torch.autograd.Function):
    """Makes a placeholder for one input, whose gradient goes to that input's port.

    Each input has a node of its own. With one node for all, autograd would compute gradients that nobody has asked for.
    """

    @staticmethod
    def forward(context: Any, phantom: list[torch.Tensor], port: torch.Tensor) -> torch.Tensor:
        context.set_materialize_grads(False)
        return phantom[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> Gradients:
        return None, gradient


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graphs: _Compiled, ports: Sequence[torch.Tensor], *inputs: Any) -> tuple[Any, ...]:
        results, kept, context.numbers = graphs.forward(*inputs)
        # A saved tensor may be a result, which will point to this node. It is detached, so that there is no cycle.
        made, hooks = (x.detach() for x in kept), autograd.saved_tensor_hooks()
        context.saved = [Saved(next(made) if at is None else inputs[at], hooks) for at in graphs.halves.saved]
        context.graphs, context.ports = graphs, ports
        context.inputs = [_TensorMeta.of(x, read) if torch.is_tensor(x) else x for x, read in zip(inputs, graphs.read)]
        context.set_materialize_grads(False)
        constant = [y for y, varies in zip(results, graphs.halves.differentiable) if not varies]
        context.mark_non_differentiable(*filter(torch.is_tensor, constant))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Gradients:
        seeds = [g for g, varies in zip(gradients, context.graphs.halves.differentiable) if varies]
        wanted = [autograd.wants_gradient(node) for node, _ in context.next_functions if node is not None]
        unusual = torch.is_grad_enabled() or any(map(torch.is_autocast_enabled, BACKENDS))
        if unusual or not all(wanted) or any(seed is None for seed in seeds):
            return None, None, *_by_autograd(context, gradients, wanted)
        keep = autograd.keeps_graph()
        saved = [x.take(keep) for x in context.saved]
        as_traced = [seed.contiguous() for seed in seeds if seed is not None]
        return None, None, *context.graphs.backward(*saved, *context.numbers, *as_traced)


def _by_autograd(context: Any, gradients: Gradients, wanted: list[bool]) -> Gradients:
    """Rebuilds eager's autograd graph on tensors without elements, hands it the real saved tensors, and runs it."""
    saved, waiting, keep = context.saved, iter(context.saved), autograd.keeps_graph()
    varying = [at for at, needed in enumerate(context.needs_input_grad[2:]) if needed]
    # The graph outlives this call if it is of higher order, and then a later pass decides what is freed.
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda _: next(waiting), lambda x: x.take(autograd.keeps_graph()))
    higher_order = torch.is_grad_enabled()
    with autograd.without_memory(), autograd.without_autocast():
        inputs = [x.phantom() if isinstance(x, _TensorMeta) else x for x in context.inputs]
        with torch.enable_grad():
            for at, port in zip(varying, context.ports, strict=True):
                inputs[at] = _Phantom.apply([inputs[at]], port)
        with torch.set_grad_enabled(context.graphs.halves.grad_enabled), hooks:
            results = context.graphs.plain(*inputs)
    assert next(waiting, None) is None, f"autograd saves fewer than the {len(saved)} tensors that it saved before"
    used = [(y, g) for y, g in zip(results, gradients) if g is not None and needs_grad(y)]
    asked = [at for at, is_wanted in zip(varying, wanted) if is_wanted]
    found: dict[int, torch.Tensor | None] = {}
    if used and asked:
        ends, seeds = zip(*used)
        sources = [inputs[at] for at in asked]
        found.update(zip(asked, torch.autograd.grad(ends, sources, seeds, keep, higher_order, allow_unused=True)))
    return [found.get(at) for at in range(len(inputs))]
