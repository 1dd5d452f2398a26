"""Under `fuse(optimizer)`, closures and hooks run as plain PyTorch, wherever in the step they are called."""

import contextlib
import copy
import types

import pytest
import torch
from support import assert_same, with_gradients
from torch.optim import SGD, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import foreach_backend as fb


class Derived(SGD):
    def step(self, closure=None):
        return super().step(closure)


class Outer(torch.optim.Optimizer):
    def __init__(self, ps):
        self.inner = SGD(ps, lr=0.5)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure):
        return self.inner.step(closure=closure)


def scheduled(ps):
    lr_scheduler.StepLR(optimizer := SGD(ps, lr=0.5), 1)
    return optimizer


def patched(ps):
    optimizer = SGD(ps, lr=0.5)
    optimizer.step = lambda closure, step=optimizer.step: step(closure)
    return optimizer


def duck(ps):
    inner = SGD(ps, lr=0.5)
    return types.SimpleNamespace(step=inner.step, param_groups=inner.param_groups, inner=inner)


KINDS = {
    "stock": lambda ps: SGD(ps, lr=0.5),
    "derived": lambda ps: SGD(ps) and Derived(ps, lr=0.5),  # the first puts torch's wrapper on the base class
    "outer": Outer,
    "scheduled": scheduled,
    "patched": patched,
    "duck": duck,
}


@pytest.mark.parametrize("in_a_block", [False, True])
@pytest.mark.parametrize("independent", [None, False])
@pytest.mark.parametrize("kind", KINDS)
def test_nothing_in_them_is_recorded(kind, independent, in_a_block):
    def run(wrap, surroundings):
        launches = []

        def look(*_):
            with fb.explain() as report:
                [x.mul_(2) for x in (torch.ones(2), torch.ones(3))]
                fb.flush()
            launches.append(report.launches)

        optimizer = wrap(KINDS[kind](ps := with_gradients()))
        hooked = getattr(optimizer, "inner", optimizer)
        hooked.register_step_pre_hook(look), hooked.register_step_post_hook(look)
        with register_optimizer_step_post_hook(look), fb.explain() as report, surroundings:
            optimizer.step(look)
        assert next(iter(hooked._optimizer_step_pre_hooks.values())) is look
        return (launches, ps), report.launches

    nothing = contextlib.nullcontext()
    got, launches = run(lambda x: fb.fuse(x, independent=independent), fb.fuse() if in_a_block else nothing)
    assert_same(got, run(lambda x: x, nothing)[0])
    assert launches == 1


def test_a_hook_that_removes_itself():
    optimizer, seen = fb.fuse(SGD(with_gradients()), independent=False), []
    handle = optimizer.register_step_pre_hook(lambda *_: (seen.append(0), handle.remove())[0])
    with contextlib.suppress(RuntimeError):  # torch may still be going over its hooks
        optimizer.step()
    optimizer.step()
    assert seen == [0]


def test_a_closure_keeps_its_attributes_and_its_class():
    class Counter:
        calls = 0

        def __call__(self):
            self.calls += 1

    class Curious(SGD):
        def step(self, closure):
            closure()
            closure.calls += 10
            return isinstance(closure, Counter), closure == counter, copy.deepcopy(closure).calls

    counter = Counter()
    assert fb.fuse(Curious(with_gradients())).step(counter) == (True, True, 11) and counter.calls == 11


def test_other_callable_arguments_stay_as_they_are():
    class Taking(SGD):
        def step(self, *given):
            return given

    given = torch.autocast("cpu"), torch.nn.ReLU(), SGD
    assert all(type(a) is type(b) for a, b in zip(fb.fuse(Taking(with_gradients())).step(*given), given))


def test_lbfgs_calls_its_closure_many_times():
    def closure():
        optimizer.zero_grad()
        recorded.append(fb.jit.runtime.load().is_recording())
        (loss := sum((p * p).sum() for p in ps)).backward()
        return loss

    optimizer, recorded = fb.fuse(torch.optim.LBFGS(ps := with_gradients(), max_iter=3)), []
    optimizer.step(closure)
    assert len(recorded) > 1 and not any(recorded)
