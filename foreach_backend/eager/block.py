"""`fuse()` and `flush()`."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import traceback
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import torch

from .. import config, report
from ..features import Feature
from ..jit import runtime
from ..private import aten, escapes, inductor, probes

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Idle:
    """A block that records nothing."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def fused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            with fuse():
                return function(*args, **kwargs)

        return fused


class _NativeExit:
    """A KeyboardInterrupt can strike at the start of any Python function, so `with` is given a native one."""

    def __get__(self, block: object, owner: type) -> Any:
        native = runtime.loaded()
        close = native.close_block if native else _close
        return close if block is None else MethodType(close, block)


def _close(block: object, *exception: object) -> None:
    if native := runtime.loaded():
        native.close_block(block)


class _Block(_Idle):
    def __enter__(self) -> None:
        if sys.is_finalizing():  # planning needs threads and modules that are gone
            return
        reason = config.DISABLED_REASON if config.disabled() else RECORDING.why_off()
        if reason:
            caller = traceback.extract_stack(limit=2)[0]
            report.note_unfused({report.Unfused("fuse()", reason, caller.filename, caller.lineno or 0): 1})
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
    from . import planner

    native = runtime.load()
    native.prepare_eager(planner, list(escapes.guarded_functions()), escapes.dlpack_tables())
    inductor.wrap_compiled_calls(_unrecorded)
    os.register_at_fork(before=native.flush)
    atexit.register(native.close_all_blocks)


def _unrecorded(function: Callable[..., Any]) -> Callable[..., Any]:
    native = runtime.load()

    def call(*args: Any, **kwargs: Any) -> Any:
        if not native.is_recording():
            return function(*args, **kwargs)
        native.flush()
        with _Forced(record=False):
            return function(*args, **kwargs)

    return call


class _Forced(_Block):
    def __init__(self, record: bool) -> None:
        self.record = record

    def __enter__(self) -> None:
        runtime.load().open_block(self, self.record)


def _probe() -> None:
    """On a new thread, which has none of the caller's modes."""
    native = runtime.load()

    def probe() -> None:
        with report.explain():  # or the user's reports would count its ops
            probes.recording(_Forced(record=True), native.is_recording)

    native.side_by_side([probe], 1)


RECORDING = Feature("fuse()", _prepare, _probe)


def fuse() -> _Idle:
    """A context manager and decorator. Inside, elementwise calls are recorded, and run as fused kernels
    when the block ends or a value is needed."""
    return _Idle() if torch.compiler.is_dynamo_compiling() else _Block()


def flush() -> None:
    """Runs all recorded work now. Call it before code that reads or writes tensor memory without PyTorch."""
    if not torch.compiler.is_dynamo_compiling() and (native := runtime.loaded()):
        native.flush()
