"""Checks the promise of `independent=True`, by recording a new kind of step on every parameter too.

A step may depend on the number or the position of its parameters, and a record of a few representatives cannot show
that. An audit compares the two records, and the changes that the two runs have made to Python's state.
"""

from __future__ import annotations

import numbers
from collections import deque
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ... import policy, reasons
from ...compat import distributed
from ...reasons import Reason
from ...watch.changes import Change
from ..speculation import CannotSpeculate, Failure
from .attempt import Attempt
from .call import ATOMS

if TYPE_CHECKING:
    from ...jit.native import Recording

_MOST_REMEMBERED = 1024  # audits
_DEEPEST_COMPARED = 16  # levels of containers


class BrokenPromise(CannotSpeculate):
    """The step treats like parameters differently, so it must never be speculated again."""


class Auditor:
    """Remembers what the earlier audits of one optimizer vouch for, so that most steps need none."""

    def __init__(self) -> None:
        # By the kind of step: how many parameters got each treatment in each audit, and the branches seen in any.
        self._passed: dict[Hashable, tuple[list[dict[int, int]], set[int]]] = {}
        self._trusted_paths = {0}  # the ways that guards have gone in the audits that passed; 0 is to have none
        self._count = 0
        self.unaudited_steps = 0

    def check(self, attempt: Attempt) -> None:
        """Returns if the attempt may be committed. Otherwise it undoes the attempt, and raises CannotSpeculate."""
        record = attempt.record
        kind: Hashable
        kind, counts, branches, paths = record.coverage()
        if attempt.edits or attempt.changes:
            kind = kind, frozenset(map(_kind_of_change, (*attempt.edits, *attempt.changes)))
        audits, seen = self._passed.get(kind) or ([], set())
        is_covered = counts in audits or any(_covers(audited, counts) for audited in audits)
        if is_covered and seen.issuperset(branches) and record.treats_classes_alike():
            self.unaudited_steps += 1
            return
        try:
            _audit(attempt)
        except BrokenPromise as refusal:
            # A rare branch, such as an early return on a NaN, says nothing about the steps that do not take it.
            if paths <= self._trusted_paths:
                raise
            raise CannotSpeculate(refusal.failure) from None
        self._trusted_paths |= paths
        self._count = (self._count + 1) % _MOST_REMEMBERED
        if not self._count:
            self._passed.clear()
        audits, seen = self._passed.setdefault(kind, ([], set()))
        audits.insert(0, counts)
        seen.update(branches)


def _kind_of_change(change: Change) -> object:
    """Includes by how much a count or a list has grown. Another amount than in the audit may be one per parameter."""
    before, after = change.before, change.after
    growth = None
    if type(before) is int and type(after) is int:
        growth = after - before
    elif change.key is None and type(after) is list:
        growth = len(after) - len(before)
    return str(change), type(after), growth


def _covers(audited: dict[int, int], counts: dict[int, int]) -> bool:
    return all(count <= policy.MAX_GROWTH_AFTER_AUDIT * audited.get(what, 0) for what, count in counts.items())


class _Effects(NamedTuple):
    """What two speculations of one step must agree on."""

    work: Any  # the record's fingerprints and the step's result, or else the failure
    changes: dict[Hashable, tuple[str, Any]]  # by location: its name and its new value
    order: int = 0  # a hash of the order of the rows, as far as the commit depends on that


def _audit(attempt: Attempt) -> None:
    """The audit's own record is never committed, so a step's bits do not depend on whether it was audited."""
    record_again = attempt.setup.record_on
    expected = found = _describe_and_undo(attempt)
    if attempt.record.treats_classes_alike():
        if not attempt.record.has_room_for_an_audit():
            raise CannotSpeculate(reasons.AUDIT_TOO_LARGE)
        found = _describe_and_undo(record_again(attempt.kind, attempt.rows, attempt.recording))
        if found == expected:
            return attempt.redo()
        if found._replace(order=expected.order) == expected:
            raise CannotSpeculate(reasons.OUT_OF_ORDER)
    # A step that differs from run to run even on the same representatives has not broken the promise.
    if _describe_and_undo(record_again(attempt.kind, attempt.rows)) != expected:
        raise CannotSpeculate(reasons.UNSTEADY)
    raise BrokenPromise(_difference(expected, found))


def _describe_and_undo(attempt: Attempt) -> _Effects:
    if attempt.failure:
        effects = _Effects(attempt.failure, {})
    else:
        recording, record = attempt.recording, attempt.record
        work = record.fingerprints(), _frozen(attempt.result, recording)
        changed = {x.location: (str(x), _frozen(x.after, recording)) for x in (*attempt.edits, *attempt.changes)}
        effects = _Effects(work, changed, record.order())
    attempt.undo()
    return effects


def _frozen(value: Any, recording: Recording, depth: int = _DEEPEST_COMPARED) -> Any:
    """Gives a copy that compares by value, and that an undo leaves alone. What cannot be copied equals only itself."""
    if isinstance(value, numbers.Number) or type(value) in ATOMS:
        return repr(value)
    if type(value) in (torch.Tensor, torch.nn.Parameter) and (values := recording.identify(value)):
        return values, value.dtype, value.shape, value.stride(), value.storage_offset()
    if parts := distributed.local_parts(value):
        return parts[0], _frozen(parts[1], recording)
    if depth and isinstance(value, dict):
        return [(_frozen(key, recording, 0), _frozen(item, recording, depth - 1)) for key, item in dict.items(value)]
    if depth and isinstance(value, (list, tuple, deque)):
        return [_frozen(item, recording, depth - 1) for item in value]
    return value.copy() if isinstance(value, set) else _Itself(value)


class _Itself:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value


def _difference(expected: _Effects, found: _Effects) -> Failure:
    """Says how the promise was broken, with whatever evidence the two descriptions give."""
    if isinstance(found.work, Failure):
        return found.work._replace(reason=_broken_promise(f": for some parameter {found.work.reason}"))
    for location, (name, _) in (expected.changes | found.changes).items():
        if expected.changes.get(location) != found.changes.get(location):
            return Failure(_broken_promise(f": it changes {name} for each one"))
    return Failure(reasons.BROKEN_PROMISE)


def _broken_promise(evidence: str) -> Reason:
    return reasons.BROKEN_PROMISE._replace(text=reasons.BROKEN_PROMISE.text + evidence)
