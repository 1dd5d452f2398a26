"""Imports the native runtime, which is built against the installed torch on first use."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import reasons
from ..errors import BuildError
from . import cache, progress, runtime_build

if TYPE_CHECKING:
    from .native import Runtime

_module: Any = None
on_load: list[Callable[[], None]] = []


def loaded() -> Runtime | None:
    """The runtime, or None if nothing has needed it yet."""
    return _module


def load() -> Runtime:
    """Raises BuildError, each time, if there is no runtime to be had."""
    if _module is None and (error := _try_to_load()):
        raise BuildError(error)
    return _module


@functools.cache
def _try_to_load() -> str | None:
    global _module
    try:
        module = _import_shipped() or _import(_fetch())
        module.read_reasons(reasons)
    except (BuildError, ImportError) as error:
        return str(error)
    _module = _module or module
    for callback in on_load:
        callback()
    return None


def _import(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location("foreach_runtime", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_shipped() -> Any:
    """Gives None if the wheel has no runtime for this torch, or has one that needs newer system libraries."""
    try:
        return _import(runtime_build.shipped_file())
    except ImportError:
        return None


def _fetch() -> Path:
    cache.pinned.add(name := runtime_build.entry_name())
    return cache.fetch(name, runtime_build.build, progress.RUNTIME)[0]


def is_built() -> bool:
    return runtime_build.shipped_file().exists() or cache.find(runtime_build.entry_name()) is not None
