"""The runtime checks each plan against the ops that it binds. One that does not fit runs as plain PyTorch."""

import pytest
import torch
from support import assert_same, check, has_reason, lists, row_by_row

import foreach_backend as fb
from foreach_backend import errors, reasons
from foreach_backend.frontends.eager import planner
from foreach_backend.passes.lower.accumulations import fuse_accumulations


@pytest.fixture
def plan_afresh():
    forget = fb.fuse(lambda: fb.jit.runtime.load().forget_schedules())
    forget(), errors._warn.cache_clear()
    yield
    forget()


def mean(*terms):
    return sum(terms) / len(terms)


def test_the_mean_of_five_checkpoints():
    checkpoints = [torch.nn.Sequential(*(torch.nn.BatchNorm1d(4) for _ in range(3))).state_dict() for _ in range(5)]
    for at, checkpoint in enumerate(checkpoints):
        torch._foreach_add_(list(checkpoint.values()), at)
    with fb.explain() as report:
        got = fb.tree_map(mean, *checkpoints)
    assert_same(list(got.values()), row_by_row(mean, *(checkpoint.values() for checkpoint in checkpoints)))
    assert report.launches and not report.unfused_ops


def test_a_planner_that_finds_a_total_where_the_runtime_has_none(plan_afresh, monkeypatch):
    monkeypatch.setattr(planner, "plan", lambda program, plan=planner.plan: plan(fuse_accumulations(program)))
    columns = lists(6, [()] * 4)()
    with fb.explain() as report, pytest.warns(RuntimeWarning, match=reasons.PLAN_DOES_NOT_FIT.text):
        assert_same(fb.foreach_map(mean, *columns), row_by_row(mean, *columns))
    assert has_reason(report, reasons.PLAN_DOES_NOT_FIT)


FAULTS = {
    "a view too far": lambda task: task._replace(operands=[x._replace(views=(99,)) for x in task.operands]),
    "an operand too few": lambda task: task._replace(operands=task.operands[1:]),
    "no view": lambda task: task._replace(operands=[x._replace(views=()) for x in task.operands]),
    "a temporary too far": lambda task: task._replace(frees=(5,)),
    "a tensor for a number": lambda task: task._replace(numbers=[(op, 0, part) for op, _, part in task.numbers]),
    "an op too far": lambda task: task._replace(ops=[*task.ops, 99]),
    "an op left out": lambda task: task._replace(ops=task.ops[1:]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_plan(fault, plan_afresh, monkeypatch):
    def spoil(steps, scratch):
        for step in steps:
            step.tasks[:] = map(FAULTS[fault], step.tasks)

    monkeypatch.setattr(planner, "_follow_lifetimes", spoil)
    with pytest.warns(RuntimeWarning, match=reasons.PLAN_DOES_NOT_FIT.text):
        report = check("eager", lambda ps: [p.mul_(3) + 1 for p in ps], lists(1), launches=0, unfused=12)
    assert has_reason(report, reasons.PLAN_DOES_NOT_FIT)
