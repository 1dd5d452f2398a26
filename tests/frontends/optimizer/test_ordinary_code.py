"""Lines that ordinary optimizers have, and that must not end once per shape."""

import bdb
import math
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import Each, assert_same, fell_back, has_reason, independent, with_gradients

import foreach_backend as fb
from foreach_backend import reasons


def compare(make, steps=4, before=lambda step, ps: None, exact=True):
    """Gives the report of the last step."""

    def run(wrap):
        optimizer = wrap(make(ps := with_gradients()))
        for step in range(steps):
            before(step, ps)
            with fb.explain() as report:
                optimizer.step()
        return ps, report

    (got, report), (want, _) = run(independent), run(lambda x: x)
    assert_same(got, want, exact)
    return report


def test_a_native_enum_in_a_line_that_never_runs():
    def update(self, p):
        if self.param_groups[0].get("sharded"):
            dist.all_reduce(p.grad, op=dist.ReduceOp.SUM)
        p.sub_(p.grad)

    assert compare(lambda ps: Each(ps, update)).launches == 1
    assert fb.compare(Each(with_gradients(), update)).agrees["independent"]


@pytest.mark.falls_back
@pytest.mark.parametrize("bad_step", [0, 3])
def test_one_skipped_step_does_not_break_the_promise(bad_step):
    class Wary(Each):
        def step(self):
            if not any(p.grad.isnan().any() for p in self.param_groups[0]["params"]):
                super().step()

    assert not fell_back(compare(Wary, 6, lambda step, ps: ps[8].grad.fill_(math.nan if step == bad_step else 1)))


def test_clipping_each_parameter_by_itself():
    def update(self, p):
        torch.nn.utils.clip_grad_norm_(p, 2.0)
        p.sub_(p.grad)

    assert compare(lambda ps: Each(ps, update), exact=False).launches


def test_a_total_with_one_representative():
    def begin(self):
        matrices = [p for p in self.param_groups[0]["params"] if p.dim() == 2]
        peak = torch.stack([p.grad.amax() for p in matrices]).amax()
        for p in matrices:
            p.div_(peak)

    assert compare(lambda ps: Each(ps, begin=begin)).launches


def test_a_breakpoint_shows_real_values():
    seen = []
    with mock.patch.object(sys, "breakpointhook", lambda x: seen.append(x.tolist())), fb.explain() as report:
        fb.foreach_map(lambda x: breakpoint(x + 1), [torch.ones(1), torch.zeros(2)])
    assert seen == [[2], [1, 1]] and has_reason(report, reasons.BREAKPOINT)


def test_a_debugger_that_is_attached_shows_real_values():
    def double(x):
        return x * 2

    class Debugger(bdb.Bdb):
        def user_return(self, frame, value):
            if frame.f_code is double.__code__:
                seen.append(value.tolist())

    seen = []
    fb.foreach_map(double, [torch.ones(1)])
    with fb.explain() as report:
        Debugger().runcall(fb.foreach_map, double, [torch.ones(1), torch.ones(2)])
    assert seen == [[2], [2, 2]] and has_reason(report, reasons.BREAKPOINT)
