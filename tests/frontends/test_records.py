"""A speculation gives a record, which can be printed."""

import re
import textwrap

import pytest
import torch
from support import ROOT, Each, assert_same, independent, with_gradients

import foreach_backend as fb

PAGE = (ROOT / "docs/architecture.md").read_text().partition("## Once per shape")[2]


def printed(records, step):
    """Makes two steps on eight like parameters, checks them against the plain loop, and gives the second's record."""

    class Stepped(torch.optim.Optimizer):
        def step(self):
            step(self.param_groups[0]["params"])

    def trained(prepare):
        torch.manual_seed(1)
        parameters = [torch.ones(3) for _ in range(8)]
        for p in parameters:
            p.grad = torch.rand(3) + 0.5
        optimizer = prepare(Stepped(parameters, {}))
        optimizer.step()
        records.texts = []
        optimizer.step()
        return parameters

    want = trained(lambda optimizer: optimizer)
    assert_same(trained(lambda optimizer: fb.fuse(optimizer, independent=True)), want, exact=False)
    return records.texts[0]


def test_the_manual_shows_the_record_of_its_example(records):
    scope = {"torch": torch}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], scope)
    assert printed(records, scope["step"]) == textwrap.dedent(re.search(r"(    (cohort|uniform) .*\n)+", PAGE)[0])


def running_total(parameters):
    total = sum(p.grad.sum() for p in parameters)
    for p in parameters:
        p.div_(total)


@pytest.mark.parametrize(
    ("step", "line"),
    [
        (lambda ps: [p.add_(torch.randn(3)) for p in ps], r"cohort 1  %\d+ = draw normal_"),
        (lambda ps: [p.mul_(1 / p.grad.sum().item()) for p in ps], r"cohort 0  require \S+ <= %\d+ <= \S+"),
        (running_total, r"uniform   %\d+\[\] = add\(%\d+\[\], each of %\d+\)"),
    ],
    ids=["draw", "requirement", "running total"],
)
def test_each_kind_of_instruction_is_printed(records, step, line):
    assert re.search(line, printed(records, step))


def test_a_plain_step_has_only_its_ops(records):
    lines = printed(records, lambda ps: [p.sub_(p.grad, alpha=0.5) for p in ps]).splitlines()
    assert lines[2:] == [f"cohort {at}  row.0[3] = sub_(row.0[3], row.1[3], 0.5)" for at in (0, 1)]


def test_a_guard_sees_what_a_counter_has_counted_in_this_step():
    def step(optimizer, p):
        count = optimizer.state[p].setdefault("count", torch.zeros(()))
        count += 1
        count += p.grad.abs().sum().sign()
        p.add_(1 if count > 3 else 10)

    def trained(prepare):
        parameters = with_gradients(((3,),) * 12)
        optimizer = prepare(Each(parameters, step))
        for _ in range(3):
            optimizer.step()
        return [optimizer.state[p]["count"] for p in parameters], parameters

    torch.manual_seed(1)
    want = trained(lambda optimizer: optimizer)
    torch.manual_seed(1)
    assert_same(trained(independent), want, exact=False)
