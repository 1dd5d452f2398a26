"""Lets the ranks of a process group agree to batch a call's collectives, since they would hang if only some did.

A vote is one all-reduce, and a call votes once in each group that it communicates in. A rank that has a record votes
for it before the commit. A rank without one runs the call plainly, and votes against just before its first collective
in that group. So a call without collectives adds none, and a rank needs neither the runtime nor an earlier step to
know when to vote.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .. import reasons
from ..backends import BACKENDS
from ..compat import distributed
from ..jit import runtime
from .speculation import CannotSpeculate

if TYPE_CHECKING:
    from ..jit.native import CollectivePlan, Record

NO_VOTE: Any = contextlib.nullcontext()
_AGAINST = 1 << 62  # larger than any digest, so the maximum shows whether any rank is against


class _Open(threading.local):
    votes: tuple[Vote, ...] = ()  # of the calls that are running on this thread, the outermost first


_open = _Open()


class Vote:
    """This rank's vote on one call. It is a context manager around the whole call, with any fallback."""

    def __init__(self) -> None:
        self._cast: set[str] = set()  # the names of the groups in which this rank has voted
        self._is_paused = False

    def __enter__(self) -> Vote:
        _watch_collectives()
        self._outer = _open.votes
        _open.votes = (*self._outer, self)
        return self

    def __exit__(self, *exception: object) -> None:
        _open.votes = self._outer

    def paused_in(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a step's closure so that its collectives cast no vote.

        The closure runs ahead of the step on a rank that speculates, and inside the step on a rank that does not.
        """

        @functools.wraps(closure)
        def paused(*args: Any, **kwargs: Any) -> Any:
            was_paused = self._is_paused
            self._is_paused = True
            try:
                return closure(*args, **kwargs)
            finally:
                self._is_paused = was_paused

        return paused

    def cast_against(self, group: str, device: torch.device) -> None:
        if not self._is_paused and group not in self._cast:
            self._cast.add(group)
            _maximum(torch.full((3,), _AGAINST, dtype=torch.int64, device=device), group)

    def cast_for(self, plan: CollectivePlan, names: list[str]) -> list[int]:
        """Votes in the named groups. Gives each row's share of a wave, or raises CannotSpeculate on all their ranks."""
        grid = _grid_of([dist.get_process_group_ranks(distributed.group_named(name)) for name in names])
        if grid is None:
            raise CannotSpeculate(reasons.NO_GRID)
        digest = hash((plan.digest, *grid)) % _AGAINST
        need_waves = int(plan.need_waves)
        groups = list(zip(names, plan.devices, strict=True))
        for name, device in groups:
            for outer in self._outer:  # an enclosing call is running plainly, and this is a collective inside it
                outer.cast_against(name, device)
            self._cast.add(name)
            highest, lowest, need_waves = _maxima([digest, -digest, need_waves], name, device)
            if highest != digest or -lowest != digest:
                raise CannotSpeculate(reasons.LOST_VOTE if highest == _AGAINST else reasons.RANKS_DIFFER)
        shares = plan.shares
        for name, device in groups if need_waves else ():  # all ranks must end each wave at the same row
            shares = _maxima(shares, name, device)
        return shares


def new_vote() -> contextlib.AbstractContextManager[Vote | None]:
    return Vote() if dist.is_available() and dist.is_initialized() else NO_VOTE


def agree_on(record: Record, vote: Vote | None) -> tuple[list[int], int]:
    """Gives what the commit needs for the record's collectives: the rows' shares of a wave, and a label for reports.

    Raises CannotSpeculate if the collectives cannot be batched. Otherwise the record must be committed, since the other
    ranks now wait for its collectives.
    """
    if (plan := record.collective_plan) is None:
        return [], 0
    from ..backends.kernels import label_for

    if any(backend.is_capturing() for backend in BACKENDS.values()):  # the host would have to wait for the vote
        raise CannotSpeculate(reasons.CAPTURING)
    if not vote:
        raise CannotSpeculate(reasons.UNPROMISED_COLLECTIVES)
    return vote.cast_for(plan, record.process_groups), label_for("collectives")


@functools.cache
def _watch_collectives() -> object:
    """Installs the hook on collectives. It stays for as long as the result lives, and the cache holds that."""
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
    """Gives the stride and the span of each group's ranks, or None if voting group by group could miss a rank.

    Votes in one group after another reach every rank that is involved in two cases: all groups have the same ranks, or
    each group is a line of one grid, as the dimensions of a device mesh are.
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
