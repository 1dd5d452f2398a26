"""The FX pass. It is pure: a graph goes in, a new graph comes out, and nothing is compiled until that runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from .emit.rewrite import rewrite
from .lower.walk import lower

__all__ = ["fuse_graph"]


def fuse_graph(module: GraphModule, example_inputs: Sequence[Any] | None = None) -> GraphModule:
    """A module that does what `module` does, with each group of like chains as one kernel call.

    Graphs from Dynamo, `make_fx` and `torch.export` know their types. Any other needs `example_inputs`.
    """
    return rewrite(lower(module, example_inputs))
