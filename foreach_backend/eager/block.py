"""`fuse()` and `flush()`."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from .. import config, report, torch_private
from ..errors import BuildError
from ..jit import runtime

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
        return native.close_block if native else _close


def _close(*exception: object) -> None:
    if (native := runtime.loaded()) and native.open_blocks():
        native.close_block()


class _Block(_Idle):
    def __enter__(self) -> None:
        reason = config.DISABLED_REASON if config.disabled() else None
        try:
            if reason is None:
                _prepare()
        except BuildError as error:
            reason = str(error)
            runtime.warn_once(reason)
        if reason:
            caller = traceback.extract_stack(limit=2)[0]
            report.note_unfused({report.Unfused("fuse()", reason, caller.filename, caller.lineno or 0): 1})
        if native := runtime.loaded():
            opened = native.open_blocks()
            try:
                native.open_block(reason is None and not torch_private.dynamo_is_watching())
            except BaseException:
                if native.open_blocks() > opened:
                    native.close_block()
                raise

    __exit__ = _NativeExit()


@functools.cache
def _prepare() -> None:
    from . import escapes, planner

    native = runtime.load()
    native.prepare_eager(planner, list(escapes.guarded_functions()))
    os.register_at_fork(before=native.flush)


def fuse() -> _Idle:
    """A context manager and decorator. Inside, elementwise calls are recorded, and run as fused kernels
    when the block ends or a value is needed."""
    return _Idle() if torch.compiler.is_dynamo_compiling() else _Block()


def flush() -> None:
    """Runs all recorded work now. Call it before code that reads or writes tensor memory without PyTorch."""
    if not torch.compiler.is_dynamo_compiling() and (native := runtime.loaded()):
        native.flush()
