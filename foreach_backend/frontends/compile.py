"""The backend for `torch.compile`, which hands Dynamo's graph to our pass."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .. import config
from ..compat import probes
from ..diagnostics import report
from ..jit.features import Feature
from ..reasons import Reason

_RESTS = ("eager", "inductor")


def backend(module: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """What `torch.compile(backend="foreach")` calls. `options={"rest": "inductor"}` gives Inductor the rest."""
    options = dict(settings.pop("options", None) or {})
    if (rest := options.pop("rest", "eager")) not in _RESTS:
        raise ValueError(f"the foreach backend's option `rest` must be one of {_RESTS}, not {rest!r}")
    if ignored := [*settings, *(f"options[{name!r}]" for name in options)]:
        warnings.warn(f"the foreach backend ignores torch.compile's {' and '.join(ignored)}", stacklevel=2)
    if reason := GRAPHS.why_off():
        return _plain(module, reason)
    WHOLE_OPS.why_off()
    with report.timed("planning"):
        return _fused(module, example_inputs) if rest == "eager" else _beside_inductor(module, example_inputs)


# These two functions import torch's private API, so they do that only after the probes have passed.
def _fused(module: GraphModule, example_inputs: Sequence[Any] | None) -> Callable[..., Any]:
    from ..passes.emit.packing import packed
    from ..passes.emit.rewrite import rewrite
    from ..passes.lower.walk import lower

    lowering = lower(module, example_inputs)
    if lowering.wants_gradients and not config.disabled() and not GRADIENTS.why_off():
        from . import gradients

        if halves := gradients.worth_fusing(lowering) and gradients.split(lowering):
            with torch.no_grad():
                return gradients.differentiate(module, halves, lambda half: packed(rewrite(lower(half, None))))
    return packed(rewrite(lowering))


def _beside_inductor(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    from ..compat.inductor import compile_graph, compile_piece
    from ..passes.partition import seams

    def ours(piece: GraphModule) -> Callable[..., Any]:
        return _fused(piece, example_inputs if piece is module else None)

    def inductor(piece: GraphModule) -> Callable[..., Any]:
        if seams.reads_a_tensor_as_a_number(piece):
            return ours(piece)
        return compile_graph(module, example_inputs) if piece is module else compile_piece(piece)

    return seams.stitch(module, ours, inductor)


def _plain(module: GraphModule, reason: Reason) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        report.note_unfused({report.Unfused("torch.compile", reason): 1})
        return module(*inputs)

    return run


def _importing(name: str) -> Callable[[], Any]:
    return lambda: importlib.import_module(name, __package__)


GRAPHS = Feature("the torch.compile pass", _importing("..passes"), probes.graphs)
WHOLE_OPS = Feature(
    "keeping Dynamo from splitting ops",
    lambda: _importing("..compat.dynamo")().keep_ops_whole(backend),
    lambda: probes.whole_ops(backend),
)
GRADIENTS = Feature("the fusion of gradients", _importing(".gradients"), probes.gradients)

# Dynamo cannot trace a probe while it is calling the backend, so the probes run at import.
for _feature in (GRAPHS, WHOLE_OPS, GRADIENTS):
    _feature.check()
