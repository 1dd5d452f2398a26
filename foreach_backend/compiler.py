"""The torch.compile backend."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from . import config, dynamo_private, gradients
from .passes import fuse_graph
from .passes.packing import packed
from .passes.rewrite import rewrite
from .passes.walk import lower


def backend(module: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """What `torch.compile(backend="foreach")` calls."""
    if settings:
        warnings.warn(f"the foreach backend ignores torch.compile's {' and '.join(settings)}", stacklevel=2)
    lowering = lower(module, example_inputs)
    if gradients.worth_fusing(lowering) and not config.disabled():
        return gradients.differentiate(_compile_half, module, example_inputs)
    return packed(rewrite(lowering))


def _compile_half(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    with torch.no_grad():
        return packed(fuse_graph(module, example_inputs))


dynamo_private.keep_ops_whole(backend)
