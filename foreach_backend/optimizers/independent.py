"""`independent=True`: steps a few parameters in a trial, and binds the rest to that record."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from ..eager.block import new_block
from ..jit import runtime
from ..mapping import trials
from ..mapping.surroundings import ATOMS
from ..mapping.trials import Failure
from ..private import aten, optim
from .scene import Scene, frozen
from .survey import Survey, Unfollowable

_LONGEST_REST = 256  # in steps
_MOST_AUDITED = 1024
_UNLIKE = Failure("a parameter's step depends on its position, or on the others")


class Call:
    """The arguments of one step. Its closure runs once, however often the step is begun."""

    def __init__(self, step: optim.Step, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.step, self.optimizer, self._args, self._kwargs = step, optimizer, args, kwargs
        given = (*args, *kwargs.values())
        self.closure: Any = next(filter(callable, given), None)
        self.has_plain_arguments = all(type(x) in ATOMS or x is self.closure for x in given)
        self.result: Any = None
        self.losses: list[Callable[[], Any]] = []  # gives or raises what the closure did, if it has run

    def run(self, closure: Callable[..., Any] | None = None) -> None:
        if self.closure is None:
            self.result = self.step(self.optimizer, *self._args, **self._kwargs)
            return
        ready = self.losses.copy()

        def replay(*args: Any, **kwargs: Any) -> Any:
            if ready:
                return ready.pop()()
            runtime.loaded().fail_trial("it calls the closure more than once")
            return self.closure(*args, **kwargs)

        chosen = closure or (replay if ready else self.closure)
        args = [chosen if x is self.closure else x for x in self._args]
        kwargs = {name: chosen if x is self.closure else x for name, x in self._kwargs.items()}
        self.result = self.step(self.optimizer, *args, **kwargs)


class _Dropped(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class _ReachedClosure(BaseException):
    pass


class _Attempt(NamedTuple):
    mapping: Any
    scene: Scene
    fingerprints: list[int] | None  # of each class, unless two of its parameters were stepped differently
    outline: Hashable

    def effects(self, call: Call) -> Any:
        return self.fingerprints, frozen(self.scene.changes()), frozen(call.result)

    def drop(self) -> None:
        self.mapping.drop()
        self.scene.restore()

    def commit(self) -> None:
        self.scene.keep(self.mapping.commit())


class Stepper:
    """Remembers which kinds of step have been audited, and how long to do without trials."""

    def __init__(self) -> None:
        self._audited: set[Hashable] = set()
        self._known: tuple[Survey, int] | None = None
        self._failure = Failure("")
        self._rest = self._rest_left = 0

    def step(self, call: Call) -> Any:
        failure = trials.why_no_trial()
        if not failure and runtime.loaded().in_trial():
            call.run()
            return call.result
        if not failure and self._rest_left:
            self._rest_left -= 1
            failure = self._failure
        if not failure:
            try:
                self._step_by_trial(call)
                return call.result
            except _Dropped as dropped:
                failure = dropped.failure
            self._begin_rest(failure)
        failure.note("independent=True", "the step ran on every parameter")
        with new_block():
            call.run()
        return call.result

    def _scene(self, call: Call) -> Scene:
        try:
            scene = Scene(call.optimizer, call.step, self._known)
        except Unfollowable as reason:
            raise _Dropped(Failure(str(reason))) from None
        self._known = scene.known
        return scene

    def _begin_rest(self, failure: Failure) -> None:
        self._failure = failure
        self._rest_left = self._rest = min(max(4 * self._rest, 1), _LONGEST_REST)

    def _step_by_trial(self, call: Call) -> None:
        if not call.has_plain_arguments:
            raise _Dropped(Failure("it was given more than a closure"))
        if optim.has_global_hooks() and any(
            optim.runs_hooks(vars(base).get("step", len)) for base in type(call.optimizer).__mro__[1:]
        ):
            raise _Dropped(Failure("an inner step may run hooks"))
        if call.closure:
            _run_closure(call, self._scene(call))
        native, scene = runtime.loaded(), self._scene(call)
        rows = native.Rows(scene.columns, scene.survey.sizes, scene.survey.around.reachable, True)
        mapping = native.Mapping(rows, False)
        if 2 * mapping.size() > len(scene.parameters):
            raise _Dropped(Failure("few parameters are alike in shape, group and state"))
        few = _attempt(call, scene, mapping)
        if few.fingerprints is None:
            few.drop()
            raise _Dropped(_UNLIKE)
        if few.outline in self._audited:
            self._rest = 0
            return few.commit()
        # A few parameters cannot show all that depends on their number. So a new kind of step is recorded whole too.
        try:
            expected = few.effects(call)
        finally:
            few.drop()
        whole = _attempt(call, scene, native.Mapping(rows, True))
        if whole.effects(call) == expected:
            if len(self._audited) > _MOST_AUDITED:
                self._audited.clear()
            self._audited.add(few.outline)
        else:
            self._begin_rest(_UNLIKE)
        whole.commit()


def _attempt(call: Call, scene: Scene, mapping: Any) -> _Attempt:
    try:
        failure = trials.record(mapping, lambda rows: scene.show(rows, mapping.groups(), call.run))
        if failure or scene.survey.around.took_something():
            raise _Dropped(failure or Failure("it takes items out of a container that all parameters share"))
        fingerprints, outlines = mapping.compare_shares()
        changed = frozenset((where, type(value)) for where, value in scene.changes().items())
        return _Attempt(
            mapping, scene, fingerprints, (frozenset(outlines), changed, mapping.sizes(), *scene.survey.switches)
        )
    except BaseException:
        mapping.drop()
        scene.restore()
        raise


def _run_closure(call: Call, scene: Scene) -> None:
    """Runs it ahead of the step, if a trial shows that the step does nothing before it."""
    native = runtime.loaded()
    reached: list[tuple[tuple[Any, ...], dict[str, Any], bool]] = []

    modes: list[object] = []

    def stop(*args: Any, **kwargs: Any) -> None:
        if ATOMS.issuperset(map(type, (*args, *kwargs.values()))) and aten.dispatch_state() == modes[0]:
            reached.append((args, kwargs, torch.is_grad_enabled()))
        raise _ReachedClosure

    def begin(rows: list[Any]) -> list[Any]:
        modes.append(aten.dispatch_state())
        try:
            scene.show_nothing(lambda: call.run(stop))
        except _ReachedClosure:
            pass
        return []

    mapping = native.Mapping(native.Rows([[]], [], [], False), False)
    try:
        failure = trials.record(mapping, begin)
        if failure or not reached or scene.changes():
            raise _Dropped(failure or Failure("calling the closure is not the first thing that it does"))
    finally:
        scene.restore()
    args, kwargs, grad_enabled = reached[0]
    outcome: Future[Any] = Future()
    call.losses.append(outcome.result)
    try:
        with torch.set_grad_enabled(grad_enabled):
            outcome.set_result(call.closure(*args, **kwargs))
    except Exception as error:  # the step may catch it
        outcome.set_exception(error)
        raise _Dropped(Failure("its closure raised an error")) from None
