"""The torch.compile backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import config, dynamo_private
from .passes import fuse_graph
from .passes.fusable_nodes import NEEDS_GRAD
from .passes.lowering import Lowering
from .passes.rewrite import rewrite
from .passes.walk import lower


def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(backend="foreach")` calls."""
    lowering = lower(module, example_inputs)
    if _gains_from_fused_gradients(lowering):
        return dynamo_private.with_gradients(_compile_half, module, example_inputs)
    return _callable(rewrite(lowering))


def _gains_from_fused_gradients(lowering: Lowering) -> bool:
    """AOTAutograd is slow to trace, and does not notice inputs that begin to overlap, so it gets only pure loops."""
    waiting = sum(count for entry, count in lowering.unfused.items() if entry.reason == NEEDS_GRAD and count > 1)
    mutates = any(lowering.writes[ref.anchor.region] for ref in lowering.inputs.values())
    return waiting > 0 and not (mutates or lowering.not_static or lowering.barrier is not None or config.disabled())


def _compile_half(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    with torch.no_grad():
        return _callable(fuse_graph(module, example_inputs))


def _callable(module: GraphModule) -> Callable[..., Any]:
    # Optimizer state arrives as attributes, and a module's own lookup of those is slow.
    vars(module).update(module.named_buffers(recurse=False, remove_duplicate=False))
    vars(module).update(module.named_parameters(recurse=False, remove_duplicate=False))
    return module.forward


dynamo_private.keep_ops_whole(backend)
