"""`independent=True`: steps a few parameters in a speculation, and binds the rest to that record."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Hashable
from typing import Any

import torch

from ... import policy, reasons
from ...backends import BACKENDS
from ...compat import aten, optim
from ...jit import runtime
from ...reasons import Reason
from .. import speculation
from ..eager.block import new_block
from ..speculation import Failure
from .attempt import Attempt, Effects, ReachedClosure, Setup
from .call import ATOMS, Call
from .shadow import Anatomy, CannotSpeculate

_MOST_AUDITED = 1024


class _BrokenPromise(CannotSpeculate):
    pass


class Stepper:
    """Remembers which kinds of step have been audited, and how long to do without speculations."""

    def __init__(self) -> None:
        self._audited: set[Hashable] = set()
        self._unaudited_steps = 0
        self._failure: Failure | None = None
        self._backoff = self._backoff_left = 0
        self._is_trusted = True

    def step(self, call: Call) -> Any:
        failure, was_trusted = speculation.why_impossible(), self._is_trusted
        if not failure and runtime.loaded().in_speculation():
            return call.run(call.optimizer)
        if not failure and (self._backoff_left or not was_trusted):
            self._backoff_left -= was_trusted
            failure = self._failure
        if not failure:
            try:
                return self._step_speculatively(call)
            except CannotSpeculate as refusal:
                failure = self._failure = refusal.failure
                self._is_trusted = not isinstance(refusal, _BrokenPromise)
            self._backoff_left = self._backoff = min(
                max(policy.BACKOFF_FACTOR * self._backoff, 1), policy.MAX_BACKOFF_STEPS
            )
        failure.note("independent=True", "the step ran on every parameter")
        with new_block():
            result = call.run(call.optimizer)
        if was_trusted and not self._is_trusted and self._unaudited_steps:
            warnings.warn(
                f"foreach_backend: {type(call.optimizer).__name__} breaks the promise of independent=True, since "
                f"{failure.reason}. Its steps now run on every parameter. {self._unaudited_steps} earlier steps were "
                "not audited, and may differ from plain ones.",
                RuntimeWarning,
                stacklevel=2,
            )
        return result

    def _step_speculatively(self, call: Call) -> Any:
        if not call.has_plain_arguments:
            raise CannotSpeculate(reasons.ODD_ARGUMENTS)
        if call.closure:
            _run_closure(call)
        native = runtime.loaded()
        with speculation.holding_signals():
            anatomy = Anatomy(call.optimizer)
            if optim.has_global_hooks() and _may_run_hooks(anatomy):
                raise CannotSpeculate(reasons.INNER_GLOBAL_HOOKS)
            rows = native.Rows(anatomy.columns, anatomy.sizes)
            if policy.MIN_ROWS_PER_PROXY * rows.shown() > len(anatomy.parameters):
                raise CannotSpeculate(reasons.FEW_ALIKE)
            few = Attempt.first(Setup(call, anatomy, rows))
            if few.failure:
                few.undo()
                raise CannotSpeculate(few.failure)
            if few.kind() in self._audited and few.mapping.treats_classes_alike():
                self._unaudited_steps += 1
                self._backoff = 0
            else:
                _audit(few)
                if len(self._audited) > _MOST_AUDITED:
                    self._audited.clear()
                self._audited.add(few.kind())
            return few.commit()


def _audit(few: Attempt) -> None:
    """A few parameters cannot show all that depends on their number. So a new kind of step is recorded whole too.

    It is always the record of the few that is committed, so the bits do not depend on which steps were audited.
    """
    expected = found = few.undo_and_describe()
    if few.mapping.treats_classes_alike():
        if not few.mapping.has_room_for_an_audit():
            raise CannotSpeculate(reasons.AUDIT_TOO_LARGE)
        if (found := Attempt(few.setup._replace(audited=few.mapping)).undo_and_describe()) == expected:
            return few.redo()
    if Attempt(few.setup).undo_and_describe() != expected:
        raise CannotSpeculate(reasons.UNSTEADY)
    raise _BrokenPromise(_difference(expected, found))


def _difference(expected: Effects, found: Effects) -> Failure:
    if isinstance(found.work, Failure):
        return found.work._replace(reason=_broken_promise(f": for some parameter {found.work.reason}"))
    changed = expected.changes | found.changes
    names = (
        name for location, (name, _) in changed.items() if expected.changes.get(location) != found.changes.get(location)
    )
    return Failure(_broken_promise(f": it changes {name} for each one" if (name := next(names, None)) else ""))


def _broken_promise(evidence: str) -> Reason:
    return reasons.BROKEN_PROMISE._replace(text=reasons.BROKEN_PROMISE.text + evidence)


def _may_run_hooks(anatomy: Anatomy) -> bool:
    steps = (vars(base).get("step", len) for base in type(anatomy.optimizers[0]).__mro__[1:])
    return len(anatomy.optimizers) > 1 or any(optim.runs_hooks(inspect.unwrap(x, stop=optim.runs_hooks)) for x in steps)


def _run_closure(call: Call) -> None:
    """Runs it ahead of the step, if a speculation shows that the step does nothing before it."""
    reached: list[tuple[tuple[Any, ...], dict[str, Any], bool]] = []
    modes = aten.dispatch_state(BACKENDS)

    def stop(*args: Any, **kwargs: Any) -> None:
        if ATOMS.issuperset(map(type, (*args, *kwargs.values()))) and aten.dispatch_state(BACKENDS) == modes:
            reached.append((args, kwargs, torch.is_grad_enabled()))
        raise ReachedClosure

    with speculation.holding_signals():
        begun = Attempt.first(Setup(call, Anatomy(call.optimizer), runtime.loaded().Rows([[]], []), stop))
        changes_counters = begun.mapping.changes_kept_values()
        begun.undo()
    if begun.failure or not reached or begun.changes or changes_counters:
        raise CannotSpeculate(begun.failure or reasons.LATE_CLOSURE)
    args, kwargs, grad_enabled = reached[-1]
    with torch.set_grad_enabled(grad_enabled):
        if not call.run_closure(args, kwargs):
            raise CannotSpeculate(reasons.CLOSURE_RAISED)
