"""Totals over all parameters, branches and lazy numbers in a step with `independent=True`."""

import functools
import math

import pytest
import torch
from support import assert_same, fell_back, independent, tensors, with_gradients
from support.exactness import ROUNDED_ROOTS, WHOLE_NUMBERS
from torch.utils._pytree import tree_map

import foreach_backend as fb

SHAPES = [(6, 4), (5,), (2, 3)] * 10


class Coupled(torch.optim.Optimizer):
    """`find` takes the optimizer and the updated moments, and gives the factor of each or of all."""

    def __init__(self, groups, find):
        super().__init__(groups, {})
        self.find, self.kept = find, torch.zeros(1, device=groups[0]["params"][0].device)

    def step(self):
        ps = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        moments = [self.state[p].setdefault("m", torch.zeros_like(p)).mul_(0.5).add_(p.grad) for p in ps]
        found = self.find(self, moments)
        if not isinstance(found, (list, tuple)):
            self.param_groups[0]["found"], found = found, [found for _ in ps]
        for p, m, factor in zip(ps, moments, found):
            self.state[p]["last"] = factor if isinstance(factor, float) else None
            p.sub_(m * (1 / (1 + abs(factor))))


def compare(find, device, falls_back=False, steps=6, exact=True):
    def run(wrap):
        ps = with_gradients(SHAPES, device)
        optimizer = wrap(Coupled([{"params": ps[:21]}, {"params": ps[21:]}], find))
        for step in range(steps):
            for at, (p, g) in enumerate(zip(ps, tensors(SHAPES, device))):
                p.grad = None if (step, at) in ((3, 0), (4, 29), (4, 7)) else g
            with fb.explain() as report:
                optimizer.step()
        values = ps, optimizer.state_dict()["state"], optimizer.param_groups[0].get("found"), optimizer.kept
        return (values, repr(tree_map(type, values))), report

    want, (got, report) = run(lambda optimizer: optimizer)[0], run(independent)
    assert_same(got, want, exact=device == "cpu" and exact)
    assert fell_back(report) == falls_back and report.launches > 0, str(report)


def peaks(moments):
    return [m.max() for m in moments]


def in_place(total, terms, **options):
    for term in terms:
        total.add_(term, **options)
    return total


def on_the_host(self, moments):
    high = low = 0
    for m in moments:
        high += m.max().item() * 0.3
        low = m.min().item() + low
    return max(0.5, high / -low) if high > 0 else math.sqrt(-low)


def per_row(self, moments):
    highs, lows = torch.stack(peaks(moments)).clamp_(max=5), torch.cat([m.min().view(1) for m in moments])
    return torch.where(highs > -lows, highs / lows, 1.0).mul(highs.max()).unbind()


def two_in_turn(self, moments):
    first = sum(peaks(moments))
    for m in moments:
        m.div_(first).mul_(100)
    return sum(peaks(moments)).item()


TOTALS = {
    "a sum": lambda self, ms: sum(peaks(ms)),
    "without a start": lambda self, ms: functools.reduce(torch.add, peaks(ms)),
    "a maximum": lambda self, ms: functools.reduce(torch.maximum, peaks(ms)),
    "in place": lambda self, ms: in_place(ms[0].new_ones(1), peaks(ms), alpha=2).reciprocal(),
    "in place, two terms each": lambda self, ms: in_place(ms[0].new_zeros(()), (x for m in ms for x in m.aminmax())),
    "from an int, in place": lambda self, ms: functools.reduce(
        lambda a, b: a.__iadd__(b) if a is not None else 0 + b, peaks(ms), None
    ),
    "scaled beyond the terms' range": lambda self, ms: in_place(
        ms[0].new_zeros(()), (x.half() for x in peaks(ms)), alpha=2**15
    ),
    "kept from step to step": lambda self, ms: in_place(self.kept.mul_(0.5), peaks(ms)) * 1,
    "a stack": lambda self, ms: torch.stack(peaks(ms)).max(),
    "a median": lambda self, ms: torch.stack(peaks(ms)).median(),
    "a mean": lambda self, ms: torch.stack(peaks(ms)).round().mean(),
    "by rank": lambda self, ms: sum([m.max() for m in ms if m.dim() == 2] + [m.max() for m in ms if m.dim() == 1]),
    "a list op": lambda self, ms: torch.stack(torch._foreach_norm(ms, math.inf)).max().item(),
    "on the host": on_the_host,
    "only added up": lambda self, ms: sum(m.max().item() for m in ms),
    "a count": lambda self, ms: sum((m > 0).sum().item() for m in ms),
    "a branch": lambda self, ms: 1.0 if sum(peaks(ms)) > 150 else 2.0,
    "a branch for each": lambda self, ms: [1.0 if total > 150 else 2.0 for total in [sum(peaks(ms))] for _ in ms],
    "after a branch of each": lambda self, ms: sum(m.max() if m.max() > 6 else m.min() for m in ms),
    "taken apart again": per_row,
    "two in turn": two_in_turn,
    "a number in the state": lambda self, ms: [m.max().item() for m in ms],
}


def prefixes(self, moments):
    total = 0
    return [total := total + peak for peak in peaks(moments)]


def with_one_buffer(self, moments):
    total, buffer = 0, moments[0].new_zeros(())
    for m in moments:
        total = total + buffer.copy_(m.max())
    return total


OTHERS = {
    "prefixes": prefixes,
    "one buffer": with_one_buffer,
    "a mean by len": lambda self, ms: sum(peaks(ms)) / len(ms),
    "a mean by size": lambda self, ms: (stack := torch.stack(peaks(ms))).round().sum() / stack.numel(),
    "a majority": lambda self, ms: float(((stack := torch.stack(peaks(ms))) > 99).sum() > len(stack) / 2),
    "scaled halves": lambda self, ms: in_place(ms[0].new_zeros(()).half(), peaks(ms), alpha=0.5),
    "backwards": lambda self, ms: sum(peaks(ms[::-1])),
    "decaying": lambda self, ms: functools.reduce(lambda a, b: a * 0.5 + b, peaks(ms)),
    "one item": lambda self, ms: torch.stack(peaks(ms))[2],
    "a slice": lambda self, ms: torch.stack(peaks(ms))[1:].max(),
    "sorted and taken apart": lambda self, ms: torch.stack(peaks(ms)).sort().values.unbind(),
    "the largest on the host": lambda self, ms: max(m.max().item() for m in ms),
    "the last": lambda self, ms: ms[-1].max().item(),
}


@pytest.mark.parametrize("name", TOTALS)
def test_a_total_is_widened_to_all_rows_in_order(name, device):
    compare(TOTALS[name], device, exact=WHOLE_NUMBERS if name == "a mean" else True)


@pytest.mark.falls_back
@pytest.mark.parametrize("name", OTHERS)
def test_what_is_no_total_falls_back(name):
    compare(OTHERS[name], "cpu", falls_back=True, steps=3, exact=WHOLE_NUMBERS if name == "a mean by size" else True)


def leave_early(self, group, p):
    return p.grad.max() > 50


def lower_the_rate(self, group, p):
    self.rate = 0.5 if p.grad.max() > 50 else self.rate


def count_in_one_group(self, group, p):
    self.count += bool(p.grad.max() > 50 and group is self.param_groups[0])


@pytest.mark.filterwarnings("ignore:.*breaks the promise")
@pytest.mark.parametrize(
    ("visit", "spikes"),
    [
        pytest.param(leave_early, [(17,), (5,)], marks=pytest.mark.falls_back),
        pytest.param(leave_early, [(0,), (5,)], marks=pytest.mark.falls_back),
        pytest.param(leave_early, [(20,), (25,)], marks=pytest.mark.falls_back),
        pytest.param(lower_the_rate, [(0,), (0, 10), (10,)], marks=pytest.mark.falls_back),
        (count_in_one_group, [(3, 24, 25), (3, 4)]),
    ],
)
def test_an_audit_vouches_for_a_branch_only_where_it_could_see_its_effect(visit, spikes):
    class Branching(torch.optim.Optimizer):
        count = 0

        def step(self):
            self.rate = 1.0
            for group in self.param_groups:
                for p in group["params"]:
                    if visit(self, group, p):
                        break
                    p.sub_(p.grad * self.rate)
            self.rate = 1.0

    def run(wrap):
        ps = with_gradients(([(4,)] * 18 + [(2,)] * 2) * 2)
        optimizer = wrap(Branching([{"params": ps[:20]}, {"params": ps[20:]}], {}))
        for rows in ((), (), (), *spikes):
            for at, p in enumerate(ps):
                p.grad = torch.full_like(p, 64 if at in rows else 1)
            optimizer.step()
        return ps, optimizer.count

    with fb.explain() as report:
        got = run(independent)
    assert_same(got, run(lambda optimizer: optimizer))
    assert report.launches > 0


def test_floats_of_the_state_may_differ_within_a_class(device):
    class Adapting(torch.optim.Optimizer):
        def step(self):
            for p in self.param_groups[0]["params"]:
                state = self.state[p]
                state.update(
                    size=state.get("size", 0.0) + abs(p.grad.max().item()), decay=state.get("decay", 1.0) * 0.5
                )
                p.sub_(p.grad * (round(state["decay"], 3) / math.sqrt(state["size"])))

    def run(wrap):
        optimizer = wrap(Adapting(ps := with_gradients(SHAPES, device), {}))
        for _ in range(4):
            optimizer.step()
        return ps, optimizer.state_dict()["state"]

    assert_same(run(independent), run(lambda optimizer: optimizer), exact=ROUNDED_ROOTS)


def test_sets_of_parameters_and_the_id_of_a_group():
    class Sorting(torch.optim.Optimizer):
        def step(self):
            matrices = {id(group): {p for p in group["params"] if p.dim() == 2} for group in self.param_groups}
            for group in self.param_groups:
                for p in group["params"]:
                    p.sub_(p.grad * self.rates[id(group)] * (1 + (p in matrices[id(group)])))

    def run(wrap):
        optimizer = wrap(Sorting(ps := with_gradients(SHAPES), {}))
        optimizer.rates = {id(optimizer.param_groups[0]): 0.5}
        return [optimizer.step() for _ in range(3)], ps

    assert_same(run(independent), run(lambda optimizer: optimizer))
