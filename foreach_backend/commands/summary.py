"""What a process under `python -m foreach_backend run` prints at its end: whether fusing its optimizers is worth it."""

from __future__ import annotations

import multiprocessing.util
import os
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from .. import reasons
from ..backends import BACKENDS, streams_are_in_use
from ..comparison import compare
from ..diagnostics import report
from ..frontends.optimizer import plain, step
from ..frontends.optimizer.everywhere import FusingAll
from ..frontends.optimizer.stock import is_one_call_already
from ..jit import runtime

_MOST_LISTED = 8  # steps in gradient hooks have an optimizer for each parameter
_COMPARED_STEP = 2  # the state exists by then
_KEPT_TIMES = 101
# Timing a step on a GPU means waiting for the GPU. So only the first steps are timed there, and then one in so many.
_FIRST_TIMED, _TIMED_EVERY = 16, 61
_SMALL_SHARE = 0.02

_made: list[_Account] = []  # the first few
_stepped: dict[int, list[_Account]] = {}  # by process, since a forked one inherits its parent's


def begin(independent: bool, compares: bool) -> None:
    FusingAll(independent or None, lambda optimizer: _Account(optimizer, compares))


class _Stopwatch:
    """Times one step without its closure, which is the model's forward and backward pass."""

    def __init__(self, devices: set[torch.device]) -> None:
        self.seconds = 0.0
        self._devices = devices

    def now(self) -> float:
        for device in self._devices:
            torch.get_device_module(device).synchronize(device)
        return time.perf_counter()

    def leaving_out(self, argument: Any) -> Any:
        if not plain.is_closure(argument):
            return argument

        def call(*args: Any, **kwargs: Any) -> Any:
            start = self.now()
            try:
                return argument(*args, **kwargs)
            finally:
                self.seconds -= self.now() - start

        return plain.Plain(argument, call)


class _Account:
    """Of one optimizer's steps. It holds no reference to the optimizer."""

    def __init__(self, optimizer: Optimizer, compares: bool) -> None:
        self._kind = type(optimizer)
        self._compares = compares
        self._name = self._kind.__name__
        self._steps = 0
        self._step_times: deque[float] = deque(maxlen=_KEPT_TIMES)
        self._starts: deque[float] = deque(maxlen=_KEPT_TIMES)
        self._report: report.Report | None = None
        self._devices: set[torch.device] = set()  # those with streams
        self._wrapper = self._comparison = ""
        self._is_one_call = False
        if len(_made) < _MOST_LISTED:
            _made.append(self)

    def __call__(self, optimizer: Optimizer, run: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if (native := runtime.loaded()) and native.in_speculation():
            return run(args, kwargs)
        if (stepped := _stepped.get(os.getpid())) is None:
            stepped = _stepped[os.getpid()] = []
            # Unlike `atexit`, this also runs in a worker that multiprocessing has forked.
            multiprocessing.util.Finalize(None, _print_accounts, (stepped,), exitpriority=0)
        if not self._steps or (len(stepped) < _MOST_LISTED and self not in stepped):
            stepped.append(self)
        self._steps += 1
        if self not in stepped[:_MOST_LISTED]:
            return run(args, kwargs)
        is_due = self._compares and self._steps == _COMPARED_STEP
        has_closure = any(x is not None for x in (*args, *kwargs.values()))
        if is_due and not has_closure:
            self._compare(optimizer)
        # A report costs time, so only steps 1, 2, 4, 8 and so on get one.
        if self._steps.bit_count() > 1:
            result = self._time(run, args, kwargs)
        else:
            self._describe(optimizer)
            with report.explain() as self._report:
                result = self._time(run, args, kwargs)
        if is_due and has_closure:  # it has only now made the gradients
            self._compare(optimizer)
        return result

    def _describe(self, optimizer: Optimizer) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self._name = f"{self._kind.__name__} on {len(parameters)} tensors"
        self._devices = {
            p.device for p in parameters if p.device.type in BACKENDS and BACKENDS[p.device.type].has_streams
        }
        self._is_one_call = bool(parameters) and is_one_call_already(optimizer)
        self._wrapper = _wrapper_around(optimizer)

    def _time(self, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._starts.append(time.perf_counter())
        is_due = not self._devices or self._steps <= _FIRST_TIMED or self._steps % _TIMED_EVERY == 0
        if not is_due or (streams_are_in_use() and any(backend.is_capturing() for backend in BACKENDS.values())):
            return run(args, kwargs)
        watch = _Stopwatch(self._devices)
        args, kwargs = tuple(map(watch.leaving_out, args)), {name: watch.leaving_out(x) for name, x in kwargs.items()}
        start = watch.now()
        result = run(args, kwargs)
        self._step_times.append(watch.now() - start + watch.seconds)
        return result

    def _compare(self, optimizer: Optimizer) -> None:
        try:
            self._comparison = str(compare(optimizer)).partition("\n")[2]
        except Exception as error:  # the training goes on
            self._comparison = f"not compared: {error}"

    @property
    def has_run(self) -> bool:
        return bool(self._steps) or self._kind in step.compiled_classes

    def lines(self) -> Iterator[str]:
        if not self._steps and self.has_run:
            yield f"{self._name}: its step is compiled by torch.compile, so it was left alone; there is nothing to gain"
            return
        if not self._steps:
            yield f"{self._name}: its `step` was never called in this process; a wrapper or native code may do its work"
            return
        share, timing = None, ""
        if times := list(self._step_times)[self._steps > 1 :]:  # the first step builds kernels
            timing = f", {statistics.median_low(times) * 1e3:.2f} ms each"
        starts = list(self._starts)[self._steps > 2 :]
        if times and len(starts) > 1:
            share = min(statistics.median_low(times) / statistics.median_low(map(float.__sub__, starts[1:], starts)), 1)
            timing += f", {share * 100:.1f}% of an iteration"
        yield f"{self._name}: {self._steps} steps{timing}"
        yield from (f"  {line}" for line in (*self._details(share), *self._comparison.splitlines()))

    def _details(self, share: float | None) -> Iterator[str]:
        if (own := self._report) is None:
            return
        sampled = 1 << self._steps.bit_length() - 1
        yield f"step {sampled}: launches {own.launches}, fused ops {own.fused_ops}, unfused ops {own.unfused_ops}"
        if self._wrapper:
            yield f"a wrapper calls it, {self._wrapper}, and these figures leave out the work that the wrapper does"
        if self._is_one_call:
            yield "it is `fused=True` already, so there is little or nothing to gain"
            return
        if fallback := report.first_fallback(own):
            yield f"first fallback: {fallback}"
        if report.has_noted(own, reasons.COMPILED_CALLEE):
            yield "its step calls compiled code, which is left alone"
        if report.has_noted(own, reasons.NATIVE_CALLEE):
            yield "its step calls native code, which is left alone"
        if not own.launches:
            yield "nothing was fused, so there is nothing to gain"
        elif share is not None and share < _SMALL_SHARE and not self._comparison:
            yield "the step is now a small part of an iteration; `run --compare` shows how much it took before"


def _wrapper_around(optimizer: Optimizer) -> str:
    """Names the innermost method of another optimizer that is running, if there is one."""
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        # Reading a frame's variables can keep its tensors alive, so only the likely frames are looked at.
        if "step" in code.co_name and code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if owner is not optimizer and step.is_optimizer(owner):
                return f"{type(owner).__name__}.{code.co_name}"
        frame = frame.f_back
    return ""


def say_if_nothing_stepped() -> None:
    """For the process that `run` has started. Its children say nothing unless they have stepped."""
    if os.getpid() not in _stepped:
        _print_accounts([])


def _print_accounts(stepped: list[_Account]) -> None:
    listed = stepped[:_MOST_LISTED] + [x for x in _made if x not in stepped and (x.has_run or not stepped)]
    lines = [line for account in listed for line in account.lines()] or ["no optimizer has stepped in this process"]
    if len(stepped) > _MOST_LISTED:
        lines.append(f"and {len(stepped) - _MOST_LISTED} more optimizers")
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK")
    prefix = f"foreach_backend, rank {rank}: " if rank else "foreach_backend: "
    print("".join(f"{prefix * (not line.startswith(' '))}{line}\n" for line in lines), end="", file=sys.stderr)
