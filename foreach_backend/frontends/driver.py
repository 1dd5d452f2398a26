"""The one loop that runs a call once per shape, for `foreach_map` and for optimizer steps.

It sorts the rows into classes, records the user's code on a representative of each, checks the record, and commits it
for all rows. A recording that fails is undone, and is tried again if it has shown how the rows should be sorted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import reasons
from ..diagnostics import report
from ..diagnostics.report import Mention
from ..jit import runtime
from ..policy import MAX_GUESSES
from .hints import Hints
from .speculation import CannotSpeculate, Failure, Speculation
from .vote import Vote, agree_on

if TYPE_CHECKING:
    from ..jit.native import Rows


class Policy(NamedTuple):
    """All that differs between the kinds of call that run once per shape."""

    name: str  # what reports call it
    # The user has asked for it. So a fallback counts as unfused work, and every rank is known to take part in a vote.
    is_requested: bool = True
    needs_alike_rows: bool = True  # unless many rows are alike, the call is better off in a block
    runs_only_torch: bool = False  # any code of the user's fails the speculation, so the watcher has little to follow
    is_audited: bool = False  # the code is trusted only as far as an audit has checked it

    def note(self, failure: Failure, consequence: str) -> None:
        """Tells the open reports that a call has fallen back."""
        mention = Mention.COUNTED
        if not self.is_requested:
            # These two reasons leave the user nothing to mend.
            mention = Mention.SILENT if failure.reason in (reasons.FEW_ALIKE, reasons.DISABLED) else Mention.NOTE
        report.note_fallback(self.name, failure.reason.after(f"{consequence}, since "), failure.line, mention)


MAPPED = Policy("foreach_map", needs_alike_rows=False)
# A class of `torch.optim` under `fuse(optimizer)`, and the same with `independent=True`. Our tests vouch for those.
STOCK = Policy("fuse(optimizer)", is_requested=False, runs_only_torch=True)
PROMISED_STOCK = Policy("independent=True", runs_only_torch=True)
# Any other optimizer with `independent=True`.
PROMISED = Policy("independent=True", is_audited=True)


class Program(NamedTuple):
    """The user's rows and code, for one call."""

    columns: list[list[Any]]
    record: Callable[[Rows], Speculation]
    groups: list[dict[str, Any]]  # of an optimizer
    group_sizes: list[int] | None = None  # a map has none
    # Is given a speculation that has succeeded. It may undo that and raise CannotSpeculate.
    audit: Callable[[Any], None] | None = None


class NoRoom(CannotSpeculate):
    """The record is right, but its commit would need more memory than the allowance."""


def run(program: Program, policy: Policy, hints: Hints, vote: Vote | None) -> Any:
    """Gives the result of the call, or raises CannotSpeculate with nothing changed. The caller holds signals."""
    speculation = _record(program, policy, hints)
    try:
        agreement = agree_on(speculation.recording, vote)
    except CannotSpeculate:
        speculation.undo()
        raise
    result = speculation.commit(agreement)
    if agreement and agreement.shares_work:
        report.note_owned(*speculation.recording.owned_and_shared)
    return result


def _record(program: Program, policy: Policy, hints: Hints) -> Speculation:
    """Records until a speculation succeeds, or until one fails in a way that no other sorting of the rows can mend."""
    rows = _read_rows(program, policy, hints)
    guesses = 0
    while True:
        if policy.needs_alike_rows and not rows.has_enough_alike():
            hints.paths = None
            raise CannotSpeculate(reasons.FEW_ALIKE)
        speculation = program.record(rows)
        recording = speculation.recording
        hints.paths = recording.paths or (hints.paths if speculation.failure else None)
        if not (refusal := _check(speculation, program, policy)):
            return speculation
        kind, failure = refusal
        if recording.guessed_wrong:
            if (guesses := guesses + 1) == MAX_GUESSES:
                raise kind(failure)
        elif recording.wanted_attribute is not None:
            hints.tags += (recording.wanted_attribute,)
            rows = _read_rows(program, policy, hints)
        else:
            finer = hints.sorting.refined(failure.reason, rows, recording.has_lone_stack)
            if finer == hints.sorting or kind is NoRoom:
                raise kind(failure)
            hints.sorting = finer
        rows.sort(*hints.sorting, hints.paths, program.groups)


def _check(speculation: Speculation, program: Program, policy: Policy) -> tuple[type[CannotSpeculate], Failure] | None:
    """If the speculation must not be committed, this undoes it and says why."""
    if speculation.failure:
        speculation.undo()
        return NoRoom if speculation.recording.lacks_room else CannotSpeculate, speculation.failure
    try:
        if program.audit and policy.is_audited:
            program.audit(speculation)
    except CannotSpeculate as refusal:
        return type(refusal), refusal.failure
    return None


def _read_rows(program: Program, policy: Policy, hints: Hints) -> Rows:
    """Rows with different floats are in different classes. If that leaves too few alike, the floats are made lazy.

    Only a step that is audited can have such floats: the classes of `torch.optim` keep their state in tensors.
    """

    def read(has_lazy_floats: bool) -> Rows:
        made = runtime.load().Rows
        rows = made(program.columns, program.group_sizes, hints.tags, has_lazy_floats, policy.runs_only_torch)
        rows.sort(*hints.sorting, hints.paths, program.groups)
        return rows

    rows = read(hints.has_lazy_floats)
    if policy.is_audited and not hints.has_lazy_floats and not hints.paths and not rows.has_enough_alike():
        rows = read(True)
        hints.has_lazy_floats = rows.has_enough_alike()
    return rows
