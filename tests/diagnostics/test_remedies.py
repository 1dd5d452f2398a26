"""A report names the user's line and a change. Each test makes that change, and finds the entry gone."""

import re

import pytest
import torch
from support import Each, has_reason, independent, tensors, with_gradients

import foreach_backend as fb
from foreach_backend import reasons

compiled = torch.compile(backend="foreach")


def explained(run):
    with fb.explain() as report:
        run(tensors([(4,), (9,), (16,)] * 2))
    assert all(file == __file__ for file in re.findall(r"(\S+\.py):\d+", str(report))), str(report)
    return report


def report_of(run):
    return str(explained(run))


def changes(run):
    """Only `change` lines are searched for a remedy, since a report also quotes the source."""
    return re.findall(r"^  change: (.*)", report_of(run), re.MULTILINE)


def assert_mends(before, remedy, after):
    assert (found := changes(before)) and all(remedy in change for change in found), found
    assert all(change.endswith("nothing, if none does") for change in changes(after))


def branches_at_once(gs):
    for g in gs:
        if g.norm() > 0:
            continue


def branches_later(gs):
    for g in gs:
        norm = g.norm().item()
        if norm > 100:
            g.div_(norm)


@pytest.mark.parametrize("loop", [branches_at_once, branches_later])
def test_a_decision(loop):
    assert_mends(fb.fuse(loop), "torch.where", fb.fuse(lambda gs: [g.div_(g.norm().clamp(min=100)) for g in gs]))


def test_a_read_that_decides_nothing():
    logs = lambda gs: [g.norm().item() for g in gs if g.dim() > 0]
    assert_mends(fb.fuse(logs), "split the loop", fb.fuse(lambda gs: [x.item() for x in [g.norm() for g in gs]]))


def test_an_op_that_must_run_at_its_line():
    def split(gs):
        for g in gs:
            g.mul_(2)
        for g in gs:
            g.nonzero()

    found = changes(fb.fuse(lambda gs: [g.mul_(2).nonzero() for g in gs]))
    assert reasons.DECIDE_IN_A_TENSOR not in found and reasons.FORCED_ALONE.remedy in found
    mended = explained(fb.fuse(split))
    assert not has_reason(mended, reasons.FORCED_ALONE) and not has_reason(mended, reasons.ALONE)


def test_an_op_that_runs_between_launches(way):
    wrap = fb.fuse if way == "eager" else compiled
    text = report_of(wrap(lambda gs: [(g * 2).cumsum(0) * 2 for g in gs]))
    assert re.findall(r"change: (\w+)", text) == ["nothing"] and "launches: 2" in text


def test_a_step_is_no_block():
    update = lambda self, p: p.sub_(p.grad * 0.5)
    early = Each(
        with_gradients(), lambda self, p: (update(self, p), p is self.param_groups[0]["params"][9] and fb.flush())
    )
    text = report_of(lambda _: fb.fuse(early).step())
    assert "early:" in text and "block" not in text.replace("test_a_step_is_no_block", "")


def test_a_read_inside_torch_s_own_optimizer():
    make = lambda: torch.optim.Adafactor(with_gradients())
    before = lambda _: fb.fuse(make(), independent=False).step()
    assert reasons.FUSE_THE_OPTIMIZER in (found := changes(before)) and reasons.DECIDE_IN_A_TENSOR not in found
    mended = explained(lambda _: independent(make()).step())
    assert not has_reason(mended, reasons.FORCED_ALONE) and not has_reason(mended, reasons.EARLY)
    few = fb.fuse(torch.optim.Adafactor(with_gradients([(1,), (2,)])))
    assert reasons.INSIDE_AN_OPTIMIZER in changes(lambda _: few.step())


@pytest.mark.falls_back
def test_a_fallback_names_the_user_s_line():
    assert has_reason(explained(lambda gs: independent(Each(with_gradients([(1,), (2,)]))).step()), reasons.FEW_ALIKE)
    listed, kept = (lambda g: g.sum().tolist()), (lambda g: g.sum())
    assert_mends(lambda gs: fb.foreach_map(listed, gs), "read it after", lambda gs: fb.foreach_map(kept, gs))


def test_nothing_ran_in_a_block():
    class Sam(Each):
        def first_step(self):
            for p in self.param_groups[0]["params"]:
                p.sub_(p.grad * 0.5)

    def mended(_):
        optimizer.first_step = fb.fuse(optimizer.first_step)
        optimizer.first_step()

    optimizer = fb.fuse(Sam(with_gradients()))
    assert_mends(lambda _: optimizer.first_step(), "optimizer.first_step = fuse(optimizer.first_step)", mended)


def double(g):
    g.mul_(2)


def test_a_compiled_callee():
    loop = lambda function: fb.fuse(lambda gs: [function(g) for g in gs])
    assert_mends(loop(torch.compile(double, backend="eager")), "take `torch.compile` off", loop(double))


def test_a_loop_that_compiled_to_a_launch_for_each_tensor():
    each = compiled(double)
    for mended in (fb.fuse, torch.compile(backend="foreach", fullgraph=True)):
        loop = mended(lambda gs: [double(g) for g in gs])
        assert_mends(lambda gs: [each(g) for g in gs], "compile the whole loop", loop)
