"""Opens and closes blocks. In a block, a thread's calls to torch are recorded, and run later as fused kernels."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch

from ... import config, reasons
from ...compat import aten, escapes, exports, extensions, inductor, probes, threads
from ...diagnostics import report
from ...diagnostics.lines import Line
from ...jit import runtime
from ...jit.features import Feature
from ...reasons import Reason
from . import overrides

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Block:
    """A context manager and a decorator. This base class does nothing, and serves where nothing can be recorded."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def fused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            with new_block():
                return function(*args, **kwargs)

        return fused


class _NativeExit:
    """Gives `with` a native `__exit__`.

    A KeyboardInterrupt can strike at the start of any Python function, and would then leave the block open.
    """

    def __get__(self, block: object, owner: type) -> Any:
        native = runtime.loaded()
        close = native.close_block if native else _close
        return close if block is None else MethodType(close, block)


def _close(block: object, *exception: object) -> None:
    if native := runtime.loaded():
        native.close_block(block)


class _RecordingBlock(Block):
    def __enter__(self) -> None:
        if sys.is_finalizing():
            return
        reason = why_off()
        if reason:
            report.note_fallback("fuse()", reason, Line())
        if native := runtime.loaded():
            opened = native.open_blocks()
            try:
                native.open_block(self, reason is None and not aten.dynamo_is_watching())
            except BaseException:
                if native.open_blocks() > opened:
                    native.close_block(self)
                raise

    __exit__ = _NativeExit()


def _prepare() -> None:
    """Loads the runtime, and tells it which functions of torch and of Python it must hook."""
    from . import planner
    from .fast_paths import fast_paths

    with report.timed("building"):
        native = runtime.load()
    hooked = list(escapes.hooked_functions())
    grad = aten.tensor_property("grad")
    tables = escapes.dlpack_tables()
    exports.hand_over(native.mark_exported)
    overrides.prepare()
    native.prepare_eager(planner, hooked, tables, list(fast_paths()), grad, escapes.to_numpy(), _storage_slice())
    native.hook_handoffs(list(threads.handoffs()), threads.is_private)
    native.hook_instances_of(extensions.FOREIGN_FUNCTION, escapes.code_that_counts_devices())
    for loader in extensions.LOADERS:
        native.hook_loader(loader)
    inductor.wrap_compiled_calls(_unrecorded)
    os.register_at_fork(before=native.flush)
    atexit.register(native.close_all_blocks)


def _storage_slice() -> torch.Tensor:
    """Gives a tensor on a slice of a storage, from which the runtime learns to recognise such storages."""
    with aten.plain_pytorch():
        whole = torch.zeros(2, dtype=torch.uint8, device="cpu")
        return whole.set_(whole.untyped_storage()[:1])


def _unrecorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps code that Inductor has compiled. Its kernels bypass the dispatcher, so pending work must run first."""
    native = runtime.load()

    def call(*args: Any, **kwargs: Any) -> Any:
        if not native.is_recording():
            return function(*args, **kwargs)
        native.flush()
        with _Forced(record=False):
            return function(*args, **kwargs)

    return call


class _Forced(_RecordingBlock):
    """A block that records or does not, as it is told, without asking whether the feature is on."""

    def __init__(self, record: bool) -> None:
        self.record = record

    def __enter__(self) -> None:
        runtime.load().open_block(self, self.record)


def _probe() -> None:
    overrides.require_building_blocks()
    native = runtime.load()

    def run() -> None:
        with report.explain():  # otherwise the user's reports would count the probe's ops
            probes.recording(_Forced(record=True), native.is_recording)

    native.side_by_side([run], 1)  # a new thread has none of the caller's modes


exports.watch()
RECORDING = Feature("fuse()", _prepare, _probe)


def why_off() -> Reason | None:
    if sys.is_finalizing():  # planning needs threads and modules that are gone
        return reasons.SHUTTING_DOWN
    if not follow_environment():
        return reasons.DISABLED
    return RECORDING.why_off()


def follow_environment() -> bool:
    """Passes the memory allowance from the environment to the runtime. Gives False if the package is disabled."""
    if native := runtime.loaded():
        return native.follow_environment(_allowance_unless_disabled)
    return not config.disabled() and (RECORDING.check() is not None or follow_environment())


def _allowance_unless_disabled() -> int | None:
    return None if config.disabled() else config.memory_allowance()


def new_block() -> Block:
    return Block() if torch.compiler.is_dynamo_compiling() else _RecordingBlock()


def plain_block() -> Block:
    """Gives a block in which nothing is recorded, even if an outer block is open."""
    return _Forced(record=False) if runtime.loaded() and RECORDING.check() is None else Block()


def flush() -> None:
    """Runs all recorded work now. Call it before using a raw address that was taken before the block."""
    if not torch.compiler.is_dynamo_compiling() and (native := runtime.loaded()):
        native.flush()
