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
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from .. import reasons
from ..backends import BACKENDS
from ..compat import distributed
from ..diagnostics import report
from ..jit import runtime
from .speculation import CannotSpeculate

if TYPE_CHECKING:
    from ..jit.native import CollectivePlan, Recording

NO_VOTE: Any = contextlib.nullcontext()
_AGAINST = 1 << 62  # larger than any digest, so the maximum shows whether any rank is against


class Agreement(NamedTuple):
    """What all ranks have settled on for a record that has collectives."""

    shares: list[int]  # how much of a wave each row takes up
    shares_work: bool  # one rank does each row's replicated products and factorisations
    keeps_trial: bool  # the commit uses the results of the factorisations that were tried
    label: int  # reports count the collectives under it


class Ballot(NamedTuple):
    """The ranks get the maximum of each field. A digest goes in with both signs, which shows whether all are equal."""

    digest: int
    negated_digest: int
    shared_digest: int
    negated_shared_digest: int
    needs_waves: int
    needs_waves_if_shared: int
    has_trial: int
    cannot_keep_trial: int

    @classmethod
    def on(cls, plan: CollectivePlan, grid: list[int]) -> Ballot:
        digest, shared = hash((plan.digest, *grid)) % _AGAINST, plan.shared_digest % _AGAINST
        waves = plan.waves.are_several, plan.shared_waves.are_several
        return cls(digest, -digest, shared, -shared, *waves, plan.has_trial, not plan.can_keep_trial)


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
            _maximum(torch.full((len(Ballot._fields),), _AGAINST, dtype=torch.int64, device=device), group)

    def cast_for(self, plan: CollectivePlan, groups: list[tuple[str, torch.device]], label: int) -> Agreement:
        """Votes in the named groups. Gives what was agreed, or raises CannotSpeculate on all their ranks."""
        grid = _grid_of([dist.get_process_group_ranks(distributed.group_named(name)) for name, _ in groups])
        if grid is None:
            raise CannotSpeculate(reasons.NO_GRID)
        ballot = Ballot.on(plan, grid)
        for name, device in groups:
            for outer in self._outer:  # an enclosing call is running plainly, and this is a collective inside it
                outer.cast_against(name, device)
            self._cast.add(name)
            ballot = Ballot(*_maxima(ballot, [(name, device)]))
            if ballot.digest != -ballot.negated_digest:
                raise CannotSpeculate(reasons.LOST_VOTE if ballot.digest == _AGAINST else reasons.RANKS_DIFFER)
        shares_work = ballot.shared_digest == -ballot.negated_shared_digest != 0
        if ballot.has_trial and not shares_work:
            raise CannotSpeculate(reasons.RANKS_FACTORISE_APART)
        shares = (plan.shared_waves if shares_work else plan.waves).shares
        if ballot.needs_waves_if_shared if shares_work else ballot.needs_waves:
            shares = _maxima(shares, groups)  # all ranks must end each wave at the same row
        return Agreement(shares, shares_work, not ballot.cannot_keep_trial, label)


def new_vote() -> contextlib.AbstractContextManager[Vote | None]:
    return Vote() if dist.is_available() and dist.is_initialized() else NO_VOTE


def agree_on(recording: Recording, vote: Vote | None) -> Agreement | None:
    """Gives what the commit needs for the record's collectives, if it has any.

    Raises CannotSpeculate if the collectives cannot be batched. Otherwise the record must be committed, since the other
    ranks now wait for its collectives.
    """
    record = recording.record
    if record is None or (plan := record.collective_plan) is None:
        return None
    from ..backends.kernels import label_for

    if any(backend.is_capturing() for backend in BACKENDS.values()):  # the host would have to wait for the vote
        raise CannotSpeculate(reasons.CAPTURING)
    if not vote:
        raise CannotSpeculate(reasons.UNPROMISED_COLLECTIVES)
    agreement = vote.cast_for(plan, record.process_groups, label_for("collectives"))
    # Only the rank that makes a factorisation learns that it fails. No rank may write before all have heard.
    if plan.has_trial and _maxima([not recording.try_shared_work(agreement)], record.process_groups)[0]:
        raise CannotSpeculate(reasons.SOLVER_FAILS)
    if plan.shared_digest and not agreement.shares_work:
        report.note(reasons.RANKS_WORK_APART)
    return agreement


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


def _maxima(numbers: Sequence[int], groups: list[tuple[str, torch.device]]) -> list[int]:
    for name, device in groups:
        numbers = _maximum(torch.tensor(numbers, dtype=torch.int64, device=device), name).tolist()
    return list(numbers)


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
