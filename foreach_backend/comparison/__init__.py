"""`compare`: whether fusing helps one optimizer, and whether it gives the plain values."""

from __future__ import annotations

import math
import numbers
import re
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..compat import distributed, optim
from ..diagnostics import report
from ..frontends import speculation
from ..frontends.eager.block import plain_block
from ..frontends.optimizer import fuse_step, is_optimizer
from .copying import Copy
from .rehearsal import Generators, rehearse

_WARM_STEPS, _TIMED_STEPS = 4, 7  # the first ones build kernels and state, and the last of those is reported on
_LEAST_GAIN = 1.1  # a smaller one may be noise
_NO_ROOM = "compare() has no room for two more copies of the parameters, gradients and state of {}; try fewer layers"
_NUDGES = 10  # a way may be off by this many times what the last bit of the gradients changes
_WAYS = {"fuse": None, "independent": True}
_LINES = {"fuse": "foreach_backend.fuse(optimizer)", "independent": "foreach_backend.fuse(optimizer, independent=True)"}


class _Run(NamedTuple):
    seconds: float
    report: report.Report


class Comparison:
    """`agrees` and `speedup` are keyed by "fuse" and "independent". Print it for the rest."""

    def __init__(self, name: str, runs: dict[str, _Run], agrees: dict[str, bool]) -> None:
        self._name, self._runs = name, runs
        self.agrees = agrees
        self.speedup = {way: runs["plain"].seconds / runs[way].seconds for way in agrees}

    def __repr__(self) -> str:
        row = "{:<12} {:<7} {:>9} {:>9} {:>9}  {}".format
        lines = [self._name, row("way", "agrees", "ms", "speed-up", "launches", "first fallback")]
        lines.append(row("plain", "", f"{self._runs['plain'].seconds * 1e3:.2f}", "", "", ""))
        for way, speedup in self.speedup.items():
            seconds, own = self._runs[way]
            figures = f"{seconds * 1e3:.2f}", f"{speedup:.2f}x", own.launches
            lines.append(row(way, "yes" if self.agrees[way] else "NO", *figures, report.first_reason(own) or "none"))
        return "\n".join([*map(str.rstrip, lines), self._advice()])

    def _advice(self) -> str:
        best, least = None, _LEAST_GAIN
        for way, speedup in self.speedup.items():
            is_idle = way == "independent" and report.has_fallen_back(self._runs[way].report)
            if self.agrees[way] and speedup >= least and not is_idle:
                best, least = way, speedup * _LEAST_GAIN
        if best:
            return f"use: optimizer = {_LINES[best]}"
        return "there is nothing to gain" + " from a way that agrees" * (not all(self.agrees.values()))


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
    generators, runs, agrees = Generators({p.device for p in parameters}), {}, {}
    try:
        with plain_block(), optim.without_global_hooks():
            _nudge((rehearsed := Copy(optimizer)).optimizer)
            epsilon = rehearse(rehearsed, _WARM_STEPS + _TIMED_STEPS, generators)
            runs["plain"] = _measure(plain := Copy(optimizer).optimizer, generators)
            tolerances = _tolerances(plain, rehearsed.optimizer, optimizer, epsilon)
            del rehearsed
            for way, independent in _WAYS.items():
                fuse_step(fused := Copy(optimizer).optimizer, independent)
                runs[way] = _measure(fused, generators)
                agrees[way] = _agrees(fused, plain, tolerances)
                del fused
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise MemoryError(_NO_ROOM.format(name)) from error
        raise
    finally:
        generators.restore()
    return Comparison(f"{name} on {len(parameters)} tensors", runs, agrees)


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]]


def _check_room(optimizer: Any) -> None:
    """Linux would kill the process, where a GPU's allocator raises."""
    held = _leaves([(p, p.grad, _state_of(optimizer, p)) for p in _parameters_of(optimizer)])
    size = sum(x.nbytes for x in held if isinstance(x, torch.Tensor) and x.is_cpu and x.layout is torch.strided)
    available = re.search(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
    if available and 2 * size > 1024 * int(available[1]):
        raise MemoryError(_NO_ROOM.format(type(optimizer).__name__))


def _measure(optimizer: Any, generators: Generators) -> _Run:
    devices = {p.device for p in _parameters_of(optimizer)}

    def timed() -> float:
        start = time.perf_counter()
        optimizer.step()
        for device in devices:
            torch.get_device_module(device).synchronize(device)
        return time.perf_counter() - start

    # The ways cannot take turns without a copy for each, so it is the least time that keeps a busy moment out.
    generators.restore()
    for _ in range(_WARM_STEPS - 1):
        timed()
    with report.explain() as last:
        timed()
    return _Run(min(timed() for _ in range(_TIMED_STEPS)), last)


def _state_of(optimizer: Any, p: torch.Tensor) -> Any:
    state = getattr(optimizer, "state", None)
    return state.get(p) if isinstance(state, Mapping) else None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (Mapping, list, tuple, deque)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif isinstance(value, (torch.Tensor, numbers.Number)):
        yield parts[1] if (parts := distributed.local_parts(value)) else value


@torch.no_grad()
def _nudge(optimizer: Any) -> None:
    for grad in _leaves([p.grad for p in _parameters_of(optimizer)]):
        if grad.is_floating_point():
            grad.mul_(1 + torch.finfo(grad.dtype).eps)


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
