"""Runs plain per-parameter loops as fused multi-tensor kernels."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

# `python -m foreach_backend run` imports the package too, but only to start another Python. It must not load torch.
if TYPE_CHECKING or sys.argv[:2] != ["-m", "run"] or not sys.orig_argv[-len(sys.argv)].endswith(__name__):
    from .api import fuse, fuse_all
    from .comparison import compare
    from .diagnostics.report import explain
    from .frontends.eager.block import flush
    from .frontends.map import foreach_map, tree_map

if TYPE_CHECKING:
    from . import passes
    from .frontends.compile import backend

__all__ = ["backend", "compare", "explain", "flush", "foreach_map", "fuse", "fuse_all", "passes", "tree_map"]


def __getattr__(name: str) -> Any:
    """These two import Dynamo, which takes seconds that eager mode need not pay."""
    if name == "backend":
        return importlib.import_module(".frontends.compile", __name__).backend
    if name == "passes":
        return importlib.import_module(".passes", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
