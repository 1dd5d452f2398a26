"""Imports the native runtime, which is built against the installed torch on first use."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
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
        cache.pinned.add(name := runtime_build.entry_name())
        path, _ = cache.fetch(name, runtime_build.build, progress.RUNTIME)
        spec = importlib.util.spec_from_file_location("foreach_runtime", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.read_reasons(reasons)
    except (BuildError, ImportError) as error:
        return str(error)
    _module = _module or module
    for callback in on_load:
        callback()
    return None


def is_built() -> bool:
    return cache.find(runtime_build.entry_name()) is not None
