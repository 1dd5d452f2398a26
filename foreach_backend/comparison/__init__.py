"""`compare`: whether fusing helps one optimizer, and whether it gives the plain values."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import operator
import re
import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..compat import optim, subclasses
from ..diagnostics import report
from ..frontends import speculation
from ..frontends.eager.block import plain_block
from ..frontends.optimizer import fuse_step, is_optimizer
from ..frontends.optimizer.stock import is_stock
from .copying import Copy
from .rehearsal import Generators, rehearse

_WARM_STEPS, _TIMED_STEPS = 4, 9  # the first ones build kernels and state, and the last of those is reported on
_LEAST_GAIN = 1.1  # a smaller one may be noise, even beyond the spread
_NO_ROOM = "compare() has no room for two more copies of the parameters, gradients and state of {}; try fewer layers"
_PATCH_LEFT_OUT = "the `step` that was set on this instance is left out; call fuse() before the trainer sets it"
_NUDGES = 10  # a way may be off by this many times what the last bit of the gradients changes
_WAYS = {"fuse": None, "independent": True}
_LINES = {"fuse": "foreach_backend.fuse(optimizer)", "independent": "foreach_backend.fuse(optimizer, independent=True)"}


class _Run(NamedTuple):
    """The times of one way, and of the plain steps that took turns with it."""

    seconds: list[float]
    plain_seconds: list[float]
    report: report.Report

    def speedups(self) -> tuple[float, float, float]:
        """Gives the median over the rounds, and the spread without the best round and the worst."""
        ratios = sorted(map(operator.truediv, self.plain_seconds, self.seconds))
        return statistics.median(ratios), ratios[1], ratios[-2]


class Comparison:
    """`agrees` and `speedup` are keyed by "fuse" and "independent". Print it for the rest."""

    def __init__(self, name: str, runs: dict[str, _Run], agrees: dict[str, bool], is_stock: bool, note: str) -> None:
        self._name, self._runs, self._is_stock, self._note = name, runs, is_stock, note
        self.agrees = agrees
        self.speedup = {way: run.speedups()[0] for way, run in runs.items()}

    def __repr__(self) -> str:
        row = "{:<12} {:<7} {:>9} {:>9} {:>15} {:>9}  {}".format
        milliseconds = lambda seconds: f"{statistics.median(seconds) * 1e3:.2f}"
        lines = [self._name, row("way", "agrees", "ms", "speed-up", "spread", "launches", "first fallback")]
        lines.append(row("plain", "", milliseconds(self._runs["fuse"].plain_seconds), *[""] * 4))
        for way, run in self._runs.items():
            median, low, high = run.speedups()
            figures = milliseconds(run.seconds), f"{median:.2f}x", f"{low:.2f} to {high:.2f}", run.report.launches
            lines.append(
                row(way, "yes" if self.agrees[way] else "NO", *figures, report.first_fallback(run.report) or "none")
            )
        return "\n".join([*map(str.rstrip, lines), *[self._note] * bool(self._note), self._advice()])

    def _advice(self) -> str:
        """Goes from the simplest way on. Each must beat the one before, even in a bad round against a good one."""
        best, to_beat = None, 1.0
        for way, run in self._runs.items():
            _, low, high = run.speedups()
            if self.agrees[way] and self._can_gain(way) and low >= to_beat * _LEAST_GAIN:
                best, to_beat = way, high
        if best:
            return f"use: optimizer = {_LINES[best]}"
        return "there is nothing to gain" + " from a way that agrees" * (not all(self.agrees.values()))

    def _can_gain(self, way: str) -> bool:
        """A stock optimizer needs the promise only if it cannot run once per shape without, as with collectives."""
        own, simpler = self._runs[way].report, self._runs["fuse"].report
        adds_nothing = report.has_fallen_back(own) or (self._is_stock and not report.has_fallen_back(simpler))
        return bool(own.launches) and not (way == "independent" and adds_nothing)


def compare(optimizer: Any) -> Comparison:
    """Steps copies of the optimizer plainly, under `fuse` and with `independent=True`, on the present gradients.

    It changes no parameter, state or generator, and runs no hook. It takes the same number of steps on every rank.
    """
    if not is_optimizer(optimizer):
        raise TypeError(f"compare() takes an optimizer, not an object of type {type(optimizer).__name__}")
    name, parameters = type(optimizer).__name__, _parameters_of(optimizer)
    if all(p.grad is None for p in parameters):
        raise ValueError("compare() needs gradients, and no parameter has a `grad`; call it after `backward()`")
    if failure := speculation.why_impossible():
        raise RuntimeError(f"compare() cannot run, since {failure.reason}")
    _check_room(optimizer)
    generators = Generators({p.device for p in parameters})
    try:
        with plain_block(), optim.without_global_hooks():
            runs, agrees, note = _try_each_way(optimizer, generators)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(_NO_ROOM.format(name)) from error
        raise
    finally:
        generators.restore()
    return Comparison(f"{name} on {len(parameters)} tensors", runs, agrees, is_stock(optimizer), note)


def _try_each_way(optimizer: Any, generators: Generators) -> tuple[dict[str, _Run], dict[str, bool], str]:
    """No more than two copies are alive at a time."""
    # A trainer's patch calls the original optimizer, and so cannot step a copy. The class's own step can.
    is_patched = "step" in getattr(optimizer, "__dict__", {}) and hasattr(type(optimizer), "step")
    for drops_patch in (False, True):
        copy = functools.partial(Copy, optimizer, drops_patch)
        try:
            epsilon = rehearse(rehearsed := copy(), _WARM_STEPS + _TIMED_STEPS, generators)
            break
        except ValueError:
            if drops_patch or not is_patched:
                raise
    runs, agrees, plain = {}, {}, copy()
    for _ in range(_WARM_STEPS + _TIMED_STEPS):
        _time_a_step(plain, generators)
    tolerances = _tolerances(plain.optimizer, rehearsed.optimizer, optimizer, epsilon)
    del rehearsed, plain
    for way, independent in _WAYS.items():
        plain, fused = copy(), copy()
        fuse_step(fused.optimizer, independent)
        runs[way] = _take_turns(fused, plain, generators)
        agrees[way] = _agrees(fused.optimizer, plain.optimizer, tolerances)
        del plain, fused
    return runs, agrees, _PATCH_LEFT_OUT * drops_patch


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _check_room(optimizer: Any) -> None:
    """Linux would kill the process, where a GPU's allocator raises."""
    held = _leaves([(p, p.grad, _state_of(optimizer, p)) for p in _parameters_of(optimizer)])
    size = sum(x.nbytes for x in held if isinstance(x, torch.Tensor) and x.is_cpu and x.layout is torch.strided)
    available = re.search(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
    if available and 2 * size > 1024 * int(available[1]):
        raise MemoryError(_NO_ROOM.format(type(optimizer).__name__))


def _time_a_step(copy: Copy, generators: Generators) -> float:
    """Each step gets the same gradients and the same random numbers."""
    copy.give_gradients()
    generators.restore()

    def now() -> float:
        for device in copy.devices:
            torch.get_device_module(device).synchronize(device)
        return time.perf_counter()

    start = now()
    copy.optimizer.step()
    return now() - start


def _take_turns(fused: Copy, plain: Copy, generators: Generators) -> _Run:
    """A busy moment then slows both alike."""
    for step in range(_WARM_STEPS):
        _time_a_step(plain, generators)
        with report.explain() if step == _WARM_STEPS - 1 else contextlib.nullcontext() as last:
            _time_a_step(fused, generators)
    assert last
    run = _Run([], [], last)
    for _ in range(_TIMED_STEPS):
        run.plain_seconds.append(_time_a_step(plain, generators))
        run.seconds.append(_time_a_step(fused, generators))
    return run


def _state_of(optimizer: Any, p: torch.Tensor) -> Any:
    state = getattr(optimizer, "state", None)
    return state.get(p) if isinstance(state, Mapping) else None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (Mapping, list, tuple, deque)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif isinstance(value, torch.Tensor):
        yield from subclasses.plain_parts(value)
    elif isinstance(value, numbers.Number):
        yield value


def _values_of(optimizer: Any) -> list[torch.Tensor]:
    """The parameters, and then their state and their groups' numbers."""
    parameters = _parameters_of(optimizer)
    groups = [{**group, "params": ()} for group in optimizer.param_groups]
    found = _leaves([parameters, [_state_of(optimizer, p) for p in parameters], groups])
    return [x.detach() if isinstance(x, torch.Tensor) else torch.tensor(complex(x), dtype=torch.cdouble) for x in found]


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return math.inf
    a, b = (x.to_dense() if x.is_floating_point() or x.is_complex() else x.to_dense().double() for x in (a, b))
    gaps = (a - b).masked_fill_((a == b) | (a.isnan() & b.isnan()), 0)
    size = torch.linalg.vector_norm(gaps, dtype=torch.promote_types(a.dtype, torch.float64)).item()
    return math.inf if math.isnan(size) else size


def _tolerances(plain: Any, nudged: Any, first: Any, epsilon: float) -> list[float]:
    """A parameter is judged by how far it has moved, or any update that is small beside it would pass."""
    values, others, starts = _values_of(plain), _values_of(nudged), list(_leaves(_parameters_of(first)))
    found = []
    for at, value in enumerate(values):
        own = torch.finfo(value.dtype).eps if value.is_floating_point() or value.is_complex() else 0
        size = _distance(value, torch.zeros_like(value))
        moved = _distance(value, starts[at].detach()) if at < len(starts) else size
        noise = _distance(value, others[at]) if len(others) == len(values) else 0
        parts = (math.sqrt(max(epsilon, own)) * moved * bool(own), 2 * own * size, _NUDGES * noise)
        found.append(sum(filter(math.isfinite, parts)))
    return found


def _agrees(fused: Any, plain: Any, tolerances: list[float]) -> bool:
    got, want = _values_of(fused), _values_of(plain)
    return len(got) == len(want) and all(_distance(a, b) <= most for a, b, most in zip(got, want, tolerances))
