"""Steps a few parameters in a speculation, and binds the rest to that record."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import torch

from ... import policy, reasons
from ...backends import BACKENDS
from ...compat import aten, optim
from ...jit import runtime
from .. import speculation
from ..eager.block import new_block
from ..speculation import Failure
from ..vote import why_not_batched
from .attempt import Attempt, ReachedClosure, Setup
from .audit import Auditor, BrokenPromise
from .call import ATOMS, Call
from .shadow import Anatomy, CannotSpeculate

_NEED_AN_AUDIT = (reasons.NOT_STOCK, reasons.ROWS_OVERLAP)


class LostVote(CannotSpeculate):
    """No backoff follows, or the ranks would seldom be ready in the same step."""


class Stepper:
    """Remembers what earlier speculations have shown, and how long to do without them."""

    def __init__(self, is_stock: bool) -> None:
        self.is_stock = is_stock
        self._auditor = Auditor()
        self._tags: tuple[str, ...] = (
            speculation.FIRST_TAGS
        )  # the attributes of parameters that the step is known to use
        self._paths: Any = None  # the branches that each parameter took last
        self._has_lazy_floats = False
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
        while not failure:
            try:
                return self._step_speculatively(call)
            except LostVote as refusal:
                failure = refusal.failure
            except CannotSpeculate as refusal:
                if call.is_promised and self.is_stock and refusal.failure.reason in _NEED_AN_AUDIT:
                    self.is_stock = False
                    continue
                failure = self._failure = refusal.failure
                self._is_trusted = not isinstance(refusal, BrokenPromise)
                self._backoff_left = self._backoff
                self._backoff = min(max(policy.BACKOFF_FACTOR * self._backoff, 1), policy.MAX_BACKOFF_STEPS)
        # Without a promise this is only a note, and none where the user has nothing to change.
        is_usual = failure.reason in (reasons.FEW_ALIKE, reasons.DISABLED)
        failure.note(
            "independent=True" if call.is_promised else None if is_usual else "", "the step ran on every parameter"
        )
        with new_block():
            result = call.run(call.optimizer)
        if was_trusted and not self._is_trusted and (unaudited := self._auditor.unaudited_steps):
            warnings.warn(
                f"foreach_backend: {type(call.optimizer).__name__} breaks the promise of independent=True, since "
                f"{failure.reason}. Its steps now run on every parameter. {unaudited} earlier steps were "
                "not audited, and may differ from plain ones.",
                RuntimeWarning,
                stacklevel=2,
            )
        return result

    def _step_speculatively(self, call: Call) -> Any:
        if not call.has_plain_arguments:
            raise CannotSpeculate(reasons.ODD_ARGUMENTS)
        if call.closure and not call.has_run_closure:
            _run_closure(call, self.is_stock)
        with speculation.holding_signals():
            anatomy = Anatomy(call.optimizer)
            if optim.has_global_hooks() and _may_run_hooks(anatomy):
                raise CannotSpeculate(reasons.INNER_GLOBAL_HOOKS)
            few = self._record(call, anatomy)
            if not self.is_stock:
                self._auditor.check(few)
            if reason := why_not_batched(few.mapping, call.vote):
                few.undo()
                raise LostVote(reason) if reason is reasons.LOST_VOTE else CannotSpeculate(reason)
            self._backoff = 0
            return few.commit()

    def _record(self, call: Call, anatomy: Anatomy) -> Attempt:
        rows, guesses = self._read_rows(anatomy), 0
        while True:
            if self._paths:
                rows.regroup(self._paths)
            if not rows.has_enough_alike():
                self._paths = None
                raise CannotSpeculate(reasons.FEW_ALIKE)
            few = Attempt.first(Setup(call, anatomy, rows))
            self._paths = few.mapping.paths()
            if not few.failure:
                return few
            few.undo()
            if few.mapping.guessed_wrong and (guesses := guesses + 1) < policy.MAX_GUESSES:
                continue
            if (name := few.mapping.wanted_attribute()) is None:
                raise CannotSpeculate(few.failure)
            self._tags += (name,)
            rows = self._read_rows(anatomy)

    def _read_rows(self, anatomy: Anatomy) -> Any:
        """Floats in the state are real numbers, unless that would leave each parameter in a class of its own."""
        rows = _rows(anatomy.columns, anatomy.sizes, self._tags, self._has_lazy_floats, self.is_stock)
        if self._has_lazy_floats or self.is_stock or rows.has_enough_alike():
            return rows
        rows = _rows(anatomy.columns, anatomy.sizes, self._tags, True, False)
        self._has_lazy_floats = rows.has_enough_alike()
        return rows


def _rows(columns: list[Any], sizes: list[int], tags: tuple[str, ...], has_lazy_floats: bool, is_stock: bool) -> Any:
    rows = runtime.loaded().Rows(columns, sizes, tags, has_lazy_floats)
    rows.is_stock = is_stock
    return rows


def _may_run_hooks(anatomy: Anatomy) -> bool:
    steps = (vars(base).get("step", len) for base in type(anatomy.optimizers[0]).__mro__[1:])
    return len(anatomy.optimizers) > 1 or any(optim.runs_hooks(inspect.unwrap(x, stop=optim.runs_hooks)) for x in steps)


def _run_closure(call: Call, is_stock: bool) -> None:
    """Runs it ahead of the step, if a speculation shows that the step does nothing before it."""
    reached: list[tuple[tuple[Any, ...], dict[str, Any], bool]] = []
    modes = aten.dispatch_state(BACKENDS)

    def stop(*args: Any, **kwargs: Any) -> None:
        if ATOMS.issuperset(map(type, (*args, *kwargs.values()))) and aten.dispatch_state(BACKENDS) == modes:
            reached.append((args, kwargs, torch.is_grad_enabled()))
        raise ReachedClosure

    with speculation.holding_signals():
        begun = Attempt.first(Setup(call, Anatomy(call.optimizer), _rows([[]], [], (), False, is_stock), stop))
        changes_counters = begun.mapping.changes_kept_values()
        begun.undo()
    if begun.failure or not reached or begun.changes or changes_counters:
        raise CannotSpeculate(begun.failure or reasons.LATE_CLOSURE)
    args, kwargs, grad_enabled = reached[-1]
    with torch.set_grad_enabled(grad_enabled):
        if not call.run_closure(args, kwargs):
            raise CannotSpeculate(reasons.CLOSURE_RAISED)
