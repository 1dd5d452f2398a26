"""Records one speculation of an optimizer's step, on a shadow of the optimizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ... import reasons
from ...jit import runtime
from ...watch import changes
from ...watch.changes import Change
from .. import speculation
from ..driver import Policy
from ..numbers import real_if_total
from ..speculation import CannotSpeculate, Failure, Speculation
from .call import Call
from .shadow import Anatomy, InPlaceShadow, Shadow, replaces_a_view

if TYPE_CHECKING:
    from ...jit.native import Recording, Rows

_NEED_THE_REAL_OPTIMIZER = (reasons.REACHES_OPTIMIZER, reasons.KEEPS_OPTIMIZER)


class ReachedClosure(BaseException):
    """Ends a speculation that only looks for the place where the step calls its closure."""


class Setup(NamedTuple):
    """What all the speculations of one step have in common."""

    call: Call
    anatomy: Anatomy
    policy: Policy
    # If this is given, the step gets it in place of its closure, and may use no parameter or state before it calls it.
    stop: Callable[..., Any] | None = None

    def record(self, rows: Rows) -> Attempt:
        """Steps a copy of the optimizer if that will do, and otherwise the real one, unless a thread could see that."""
        if self.anatomy.can_be_copied():
            attempt = self.record_on(Shadow, rows)
            needs_the_real_one = attempt.failure and attempt.failure.reason in _NEED_THE_REAL_OPTIMIZER
            if not needs_the_real_one or attempt.recording.guessed_wrong or speculation.has_other_threads():
                return attempt
            attempt.undo()
        elif speculation.has_other_threads():
            raise CannotSpeculate(reasons.UNCOPYABLE)
        return self.record_on(InPlaceShadow, rows)

    def record_on(self, kind: type[Shadow], rows: Rows, audited: Recording | None = None) -> Attempt:
        """Makes one recording. With `audited` it is an audit, in which every parameter is its own representative."""
        call, anatomy, policy, stop = self
        native = runtime.load()
        shadow = kind(anatomy, stop is not None, rows.group_kinds, audited is not None)
        result = None

        def step(representatives: list[tuple[Any, ...]], groups: list[int]) -> list[Any]:
            nonlocal result
            shadow.fill(representatives, groups)
            try:
                result = call.run(shadow.optimizer)
                if native.has_lazy_numbers():  # a total stays lazy until it is used, and must not outlive the step so
                    result = real_if_total(result)
                    for part in shadow.dicts():
                        part.update({key: real_if_total(value) for key, value in part.items()})
                return shadow.new_states(representatives)
            finally:
                shadow.empty()

        def find_closure(representatives: list[tuple[Any, ...]], groups: list[int]) -> list[Any]:
            try:
                call.run(shadow.optimizer, stop)
            except ReachedClosure:
                pass
            return []

        try:
            body = find_closure if stop else step
            roots = shadow.parts if policy.runs_only_torch else [*shadow.roots, call.step, call.loss]
            made = speculation.examine(native.record_step(rows, body, roots, shadow.parts, shadow.originals, audited))
            del roots  # `has_escaped` would count the references in this list
            edits: Sequence[Change] = ()
            if made.changes:
                edits, made.changes = shadow.split(made.changes)
            failure = _failure_of(made, edits, shadow, rows)
            return Attempt(made.recording, failure, made.changes, edits, result, shadow.writes_table, self, kind, rows)
        finally:
            shadow.dissolve()


@dataclass(slots=True)
class Attempt(Speculation):
    """A speculation of a step. Its `changes` are only those outside the optimizer."""

    edits: Sequence[Change]  # to the shadow's attributes and groups; the commit makes them on the real optimizer
    result: Any
    writes_table: bool  # the step has added, replaced or removed some parameter's entry in `state`
    # An audit needs these three to record the step again.
    setup: Setup
    kind: type[Shadow]
    rows: Rows

    def commit(self, agreement: object) -> Any:
        self.recording.commit(self._finish if self.edits or self.writes_table else None, agreement)
        return self.result

    def _finish(self, states: list[Any]) -> None:
        """The runtime calls this even if Ctrl-C interrupts the commit, so that the state matches the weights."""
        changes.redo(self.edits)
        if self.writes_table:
            self.setup.anatomy.store_states(states)


def _failure_of(made: Speculation, edits: Sequence[Change], shadow: Shadow, rows: Rows) -> Failure | None:
    """Adds the failures that come of stepping a shadow to those that any speculation can have."""
    if rows.merges_groups and made.recording.reached_an_original:
        return Failure(reasons.TELLS_GROUPS_APART)
    if shadow.tells_groups_apart or shadow.open_loops:
        return made.failure or Failure(reasons.TELLS_GROUPS_APART)
    if any(map(replaces_a_view, edits)):
        return made.failure or Failure(reasons.CHANGES_GROUPS)
    if made.recording.reached_an_original:
        return Failure(reasons.REACHES_OPTIMIZER)
    if not made.failure and shadow.has_escaped():
        return Failure(reasons.KEEPS_OPTIMIZER)
    return made.failure
