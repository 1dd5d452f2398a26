"""Runs plain per-parameter loops as fused multi-tensor kernels."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .eager.block import flush
from .fusing import fuse
from .mapping import foreach_map
from .report import explain

if TYPE_CHECKING:
    from . import passes
    from .compiler import backend

__all__ = ["backend", "explain", "flush", "foreach_map", "fuse", "passes"]


def __getattr__(name: str) -> Any:
    """These two import Dynamo, which takes seconds that eager mode need not pay."""
    if name == "backend":
        return importlib.import_module(".compiler", __name__).backend
    if name == "passes":
        return importlib.import_module(".passes", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
