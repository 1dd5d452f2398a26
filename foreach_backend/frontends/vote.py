"""Makes all ranks of a process group batch its collectives, or none.

A call votes once in each group that it communicates in. A rank with a record votes for that before its commit. Any
other rank runs plainly, and votes against just before its first collective in the group. So a call without collectives
adds none, and nothing here needs the runtime or an earlier step.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import reasons
from ..backends import BACKENDS
from ..compat import distributed
from ..jit import runtime
from ..reasons import Reason

NO_VOTE: Any = contextlib.nullcontext()
_AGAINST = 1 << 62  # above any digest


class _Open(threading.local):
    votes: tuple[Vote, ...] = ()  # from the outermost call on


_open = _Open()


class Vote:
    def __init__(self) -> None:
        self._cast: set[str] = set()  # the groups that it has been cast in
        self._is_paused = False

    def __enter__(self) -> Vote:
        _watch_collectives()
        self._outer = _open.votes
        _open.votes = (*self._outer, self)
        return self

    def __exit__(self, *exception: object) -> None:
        _open.votes = self._outer

    def paused_in(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure runs ahead of the step on some ranks and inside it on others, so its collectives do not count."""

        @functools.wraps(closure)
        def paused(*args: Any, **kwargs: Any) -> Any:
            was_paused, self._is_paused = self._is_paused, True
            try:
                return closure(*args, **kwargs)
            finally:
                self._is_paused = was_paused

        return paused

    def cast_against(self, group: str, device: torch.device) -> None:
        if not self._is_paused and group not in self._cast:
            self._cast.add(group)
            _maximum(torch.full((3,), _AGAINST, dtype=torch.int64, device=device), group)

    def cast_for(self, mapping: Any) -> Reason | None:
        """Gives why the record must be dropped, if it must. All ranks that it communicates with do the same."""
        from ..backends.kernels import label_for

        stages, names = mapping.stages(), mapping.process_groups()
        grid = _grid_of([dist.get_process_group_ranks(distributed.group_named(name)) for name in names])
        if grid is None:
            return reasons.NO_GRID
        digest, need_waves = hash((stages.digest, *grid)) % _AGAINST, int(stages.need_waves)
        groups = list(zip(names, stages.devices, strict=True))
        for name, device in groups:
            for outer in self._outer:
                outer.cast_against(name, device)
            self._cast.add(name)
            highest, lowest, need_waves = _maxima([digest, -digest, need_waves], name, device)
            if highest != digest or -lowest != digest:
                return reasons.LOST_VOTE if highest == _AGAINST else reasons.RANKS_DIFFER
        for name, device in groups if need_waves else ():
            stages.shares = _maxima(stages.shares, name, device)
        stages.label = label_for("collectives")
        return None


def new_vote() -> contextlib.AbstractContextManager[Vote | None]:
    return Vote() if dist.is_available() and dist.is_initialized() else NO_VOTE


def why_not_batched(mapping: Any, vote: Vote | None) -> Reason | None:
    """For a record that is ready for its commit. If this gives None, it must be committed."""
    if not mapping.communicates():
        return None
    if any(backend.is_capturing() for backend in BACKENDS.values()):  # the host would have to wait for the vote
        return reasons.CAPTURING
    return vote.cast_for(mapping) if vote else reasons.UNPROMISED_COLLECTIVES


@functools.cache
def _watch_collectives() -> object:
    return distributed.before_each_collective(_before_collective, BACKENDS)


def _before_collective(group: str, device: torch.device) -> None:
    if native := runtime.loaded():
        native.fail_speculation(reasons.CALLS_UNRECORDED)
    for vote in _open.votes:
        vote.cast_against(group, device)


def _maximum(numbers: torch.Tensor, group: str) -> torch.Tensor:
    distributed.group_named(group).allreduce(numbers, dist.ReduceOp.MAX).wait()
    return numbers


def _maxima(numbers: list[int], group: str, device: torch.device) -> list[int]:
    return _maximum(torch.tensor(numbers, dtype=torch.int64, device=device), group).tolist()


def _grid_of(groups: Sequence[Sequence[int]]) -> list[int] | None:
    """The stride and the span of each group. None unless a vote in each, in turn, hears from all ranks involved.

    That is so if all have the same ranks, or if each is a line of one grid, as the dimensions of a mesh are.
    """
    lines = [sorted(ranks) for ranks in groups if len(ranks) > 1]
    if all(line == lines[0] for line in lines):
        return []
    bounds: list[int] = []
    for line in lines:
        stride = line[1] - line[0]
        span = stride * len(line)
        if line != list(range(line[0], line[0] + span, stride)) or line[0] % span >= stride:
            return None
        bounds += (stride, span)
    return None if any(outer % inner for inner, outer in itertools.pairwise(sorted(bounds))) else bounds
