"""`python -m foreach_backend info` and `build`."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import torch

from .. import config, reasons
from ..backends import all_devices, backend_of
from ..errors import BuildError
from ..frontends import compile
from ..frontends.eager.block import RECORDING
from ..frontends.speculation import SPECULATION
from ..jit import cache, runtime, toolchain
from ..jit.features import Feature

_NATIVE = (RECORDING, SPECULATION)
_FEATURES = (*_NATIVE, compile.GRAPHS, compile.WHOLE_OPS, compile.GRADIENTS)


def build() -> bool:
    """Builds the runtime and passes the probes, which leaves only kernels for later."""
    try:
        runtime.load()
    except BuildError as error:
        print(f"FAILED: {error}")
        return False
    all_on = not any([feature.check() for feature in _FEATURES])
    info()
    return all_on


def info() -> None:
    """Builds nothing, so that it answers in seconds."""
    describe_machine()
    _show("runtime", lambda: "built" if runtime.is_built() else "not built; run `python -m foreach_backend build`")
    for feature in _FEATURES:
        _show(feature.name, partial(_state_of, feature))
    if config.disabled():
        print(f"everything runs as plain PyTorch: {reasons.DISABLED}")
    _show("cache", lambda: f"{config.cache_dir()}, at most {cache.size_limit() >> 20} MB for each user")
    readable = cache.readable_folders()
    for folder in readable:
        sizes = [status.st_size for status, _ in cache.entries(folder)]
        print(f"  {folder.name}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MB")
    if os.path.isdir(config.cache_dir() / "user-0") and "user-0" not in [folder.name for folder in readable]:
        print("  user-0: not used, since another user could change it or a folder above it")


def describe_machine() -> None:
    print(f"foreach_backend {version('foreach-backend')}, torch {torch.__version__}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    _show("compiler", lambda: toolchain.compiler_version(toolchain.compiler()).partition("\n")[0])
    for device in all_devices():
        _show(str(device), partial(backend_of(device).describe, device))


def _state_of(feature: Feature) -> str:
    if feature in _NATIVE and not runtime.is_built():
        return "not probed, since it needs the runtime"
    return f"off: {reason}" if (reason := feature.check()) else "on"


def _show(name: str, value: Callable[[], str]) -> None:
    try:
        print(f"{name}: {value()}")
    except BuildError as error:
        print(f"{name}: {error}")
