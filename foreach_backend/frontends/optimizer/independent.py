"""Decides, step by step, whether an optimizer runs once per shape or in a block, and remembers what went wrong."""

from __future__ import annotations

import inspect
import math
import warnings
from typing import Any

import torch
from torch.optim import Optimizer

from ... import reasons
from ...backends import BACKENDS
from ...compat import aten, optim
from ...jit import runtime
from ...policy import BACKOFF_FACTOR, MAX_BACKOFF_STEPS
from .. import driver, speculation
from ..driver import PROMISED, PROMISED_STOCK, Policy, Program
from ..eager.block import new_block
from ..hints import Hints
from ..speculation import CannotSpeculate, Failure
from ..vote import NO_VOTE, Vote, new_vote
from .attempt import ReachedClosure, Setup
from .audit import Auditor, BrokenPromise
from .call import ATOMS, Call
from .shadow import Anatomy

# A stock class that fails for one of these reasons can still run once per shape, if it is watched and audited.
_NEED_AN_AUDIT = (reasons.NOT_STOCK, reasons.ROWS_OVERLAP)


class _Backoff:
    """A speculation that fails is wasted time. So after each failure in a row, more steps go by before the next try."""

    failure: Failure  # the latest one, which each skipped step reports
    steps_left: float = 0
    next_length = 0  # a single failure, such as that of a first step, skips nothing

    def begin(self, failure: Failure, is_for_good: bool) -> None:
        self.failure = failure
        self.steps_left = math.inf if is_for_good else self.next_length
        self.next_length = min(max(BACKOFF_FACTOR * self.next_length, 1), MAX_BACKOFF_STEPS)


class Stepper:
    """Makes the steps of one optimizer. Its policy only ever moves from STOCK to PROMISED_STOCK to PROMISED."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._hints = Hints()
        self._auditor = Auditor()
        self._backoff = _Backoff()

    def step(self, own: optim.Step, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        """`own` is the optimizer's own `step`, without the wrapper that runs its hooks."""
        with new_vote() if self.policy.is_requested else NO_VOTE as vote:
            call = Call(own, optimizer, args, kwargs, vote)
            if failure := speculation.why_impossible():
                return self._step_in_a_block(call, failure)
            if runtime.load().in_speculation():  # this is an inner step, which the outer step's speculation records
                return call.run(optimizer)
            if self._backoff.steps_left:
                self._backoff.steps_left -= 1
                return self._step_in_a_block(call, self._backoff.failure)
            return self._try_once_per_shape(call, vote)

    def _try_once_per_shape(self, call: Call, vote: Vote | None) -> Any:
        try:
            return self._step_once_per_shape(call, vote)
        except CannotSpeculate as refusal:
            failure = refusal.failure
            is_broken = isinstance(refusal, BrokenPromise)
        if self.policy is PROMISED_STOCK and failure.reason in _NEED_AN_AUDIT:
            self.policy = PROMISED
            return self._try_once_per_shape(call, vote)
        # If each rank backed off after a lost vote, the ranks would seldom be ready in the same step.
        if failure.reason != reasons.LOST_VOTE:
            self._backoff.begin(failure, is_for_good=is_broken)
        result = self._step_in_a_block(call, failure)
        if is_broken and (unaudited := self._auditor.unaudited_steps):
            warnings.warn(
                f"foreach_backend: {type(call.optimizer).__name__} breaks the promise of independent=True, since "
                f"{failure.reason}. Its steps now run on every parameter. {unaudited} earlier steps were "
                "not checked, and may differ from plain ones.",
                RuntimeWarning,
                stacklevel=2,
            )
        return result

    def _step_once_per_shape(self, call: Call, vote: Vote | None) -> Any:
        if not call.has_plain_arguments:
            raise CannotSpeculate(reasons.ODD_ARGUMENTS)
        if call.closure and not call.has_run_closure:
            _run_closure(call, self.policy)
        with speculation.holding_signals():
            anatomy = Anatomy(call.optimizer)
            if optim.has_global_hooks() and _may_run_hooks(anatomy):
                raise CannotSpeculate(reasons.INNER_GLOBAL_HOOKS)
            record = Setup(call, anatomy, self.policy).record
            program = Program(anatomy.columns, record, anatomy.groups, anatomy.sizes, self._auditor.check)
            self._hints.begin_step()
            result = driver.run(program, self.policy, self._hints, vote)
            self._backoff.next_length = 0
            return result

    def _step_in_a_block(self, call: Call, failure: Failure) -> Any:
        self.policy.note(failure, "the step ran on every parameter")
        with new_block():
            return call.run(call.optimizer)


def _may_run_hooks(anatomy: Anatomy) -> bool:
    """True if the step may call an inner optimizer's or a base class's, where hooks would see only representatives."""
    steps = (vars(base).get("step", len) for base in type(anatomy.optimizers[0]).__mro__[1:])
    return len(anatomy.optimizers) > 1 or any(optim.runs_hooks(inspect.unwrap(x, stop=optim.runs_hooks)) for x in steps)


def _run_closure(call: Call, policy: Policy) -> None:
    """Runs the closure ahead of the step, since the rows cannot be read before it has made the gradients.

    That is right only if the step does nothing before it calls the closure. A speculation that ends at the call shows
    this, and also gives the closure's arguments and its grad mode.
    """
    reached: list[tuple[tuple[Any, ...], dict[str, Any], bool]] = []
    modes = aten.dispatch_state(BACKENDS)

    def stop(*args: Any, **kwargs: Any) -> None:
        if ATOMS.issuperset(map(type, (*args, *kwargs.values()))) and aten.dispatch_state(BACKENDS) == modes:
            reached.append((args, kwargs, torch.is_grad_enabled()))
        raise ReachedClosure

    with speculation.holding_signals():
        no_rows = runtime.load().Rows([[]], [], (), False, policy.runs_only_torch)
        begun = Setup(call, Anatomy(call.optimizer), policy, stop).record(no_rows)
        has_effects = begun.edits or begun.changes or begun.recording.changes_counters
        begun.undo()
    if begun.failure or not reached or has_effects:
        raise CannotSpeculate(begun.failure or reasons.LATE_CLOSURE)
    args, kwargs, grad_enabled = reached[-1]
    with torch.set_grad_enabled(grad_enabled):
        call.run_closure(args, kwargs)
    if call.error is not None:
        raise CannotSpeculate(reasons.CLOSURE_RAISED)
