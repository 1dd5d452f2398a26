"""Lists the native functions that get a trap, which fails a speculation before the function runs.

Either no snapshot can hold the state that such a function uses, or it would tell a proxy from the real tensor.
"""

from __future__ import annotations

import atexit
import builtins
import datetime
import decimal
import inspect
import io
import os
import random
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from enum import IntEnum
from types import ModuleType
from typing import Any

import torch

from .. import reasons
from ..compat import aten
from ..reasons import Reason


class Trigger(IntEnum):
    """When a trap fails the speculation."""

    ALWAYS = 0
    ON_PROXIES = 1  # when the function's one argument is a proxy, or the copy of a part of the optimizer
    OUTSIDE_OUTPUT = 2  # unless logging or a warning calls the function
    ON_IDENTITY = 3  # when the argument is a proxy; for a copy, the trap gives the original's address
    ON_GUESSES = 4  # when a guard fails: the function writes output, which must not come from a wrongly guessed branch
    ON_LAZY_NUMBERS = 5  # never: a replacement runs instead when an argument is a lazy number
    ON_STACKS = 6  # when it would tell the size of a stack, which has terms of the representatives only
    ON_REBINDING = 7  # when the property is set on a tensor that the rows share
    ON_OLD_TENSORS = 8  # unless the speculation has made the tensor that the method is called on


Trap = tuple[Any, Reason, Trigger]


def of_python_and_torch() -> Iterator[Trap]:
    """A function that has been patched with Python, as by a test helper, needs no trap: its code is watched."""
    return (x for x in _candidates() if inspect.isbuiltin(x[0]) or inspect.ismethoddescriptor(x[0]))


def _candidates() -> Iterator[Trap]:
    function: Any
    yield builtins.id, reasons.USES_IDENTITY, Trigger.ON_IDENTITY
    yield builtins.hash, reasons.USES_IDENTITY, Trigger.ON_PROXIES
    for function in (builtins.print, warnings.warn, io.TextIOWrapper.write):
        yield function, reasons.WRONG_GUESS, Trigger.ON_GUESSES
    for function in (*_native_methods(random.Random.__mro__[1]), os.urandom):
        yield function, reasons.RANDOM, Trigger.ALWAYS
    for function in (torch.Generator.manual_seed, torch.Generator.seed, torch.Generator.set_offset):
        yield function, reasons.side_effect("it seeds a generator"), Trigger.ALWAYS
    process = (os.fork, os.system, os.kill, os.putenv, os.unsetenv, os.chdir, signal.raise_signal, atexit.register)
    for function in (*process, decimal.getcontext, decimal.setcontext):
        yield function, reasons.side_effect(f"it calls `{function.__name__}`"), Trigger.ALWAYS
    yield from (
        (x, reasons.side_effect("it changes one of torch's settings"), Trigger.ALWAYS) for x in aten.global_setters()
    )
    # These depend on where a tensor lies in its storage, and a proxy does not lie where its row's tensor does.
    for name in ("storage_offset", "as_strided", "as_strided_", "as_strided_scatter", "as_strided_copy", "is_set_to"):
        for function in filter(None, (aten.native_function(name, method) for method in (True, False))):
            trigger = Trigger.ON_OLD_TENSORS if name == "as_strided" else Trigger.ALWAYS
            yield function, reasons.side_effect(f"it calls `{name}`"), trigger
    for function in (torch.Tensor.size, torch.Tensor.numel, torch.Tensor.nelement, torch.numel):
        yield function, reasons.MEASURES_STACK, Trigger.ON_STACKS
    yield builtins.breakpoint, reasons.BREAKPOINT, Trigger.ALWAYS
    if numpy := sys.modules.get("numpy"):
        yield numpy.ndarray.resize, reasons.side_effect("it resizes an array"), Trigger.ALWAYS
    clocks = [getattr(time, name + unit) for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")]
    clocks += (time.process_time, datetime.datetime.now)
    yield from ((x, reasons.unwatched("it reads a clock"), Trigger.OUTSIDE_OUTPUT) for x in clocks)
    files = (io.FileIO, io.BufferedRandom, io.TextIOWrapper)
    readers = [x for x in _native_methods(*files) if x.__name__.startswith("read") and x.__name__ != "readable"]
    yield from ((x, reasons.unwatched("it reads input"), Trigger.OUTSIDE_OUTPUT) for x in readers)


def of_properties() -> Iterator[Trap]:
    for name, descriptor in aten.tensor_properties().items():
        trigger = Trigger.ON_REBINDING if name.lstrip("_") == "grad" else Trigger.ALWAYS
        yield descriptor, reasons.side_effect(f"it uses `{name}`"), trigger
    for name in ("shape", "nbytes"):
        yield aten.tensor_property(name), reasons.MEASURES_STACK, Trigger.ON_STACKS


def of_numpy(module: ModuleType) -> Iterator[Trap]:
    """`module` is numpy.random, which NumPy loads when it is first named."""
    for method in _native_methods(module.RandomState, module.Generator, module.BitGenerator):
        yield method, reasons.RANDOM, Trigger.ALWAYS


def _native_methods(*classes: type) -> Iterator[Any]:
    for owner in classes:
        for name, value in vars(owner).items():
            if not name.startswith("_") and type(value).__name__ in ("method_descriptor", "cython_function_or_method"):
                yield value
