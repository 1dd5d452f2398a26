"""Rows that hold tags and objects, overlap, or change from step to step."""

import collections
import dataclasses
import os
import random
import tempfile
import types

import pytest
import torch
from support import Each, assert_same, fell_back, independent, row_by_row, tensors, with_gradients

import foreach_backend as fb

SHAPES = [(4, 3), (5,)] * 12


def compare(run, falls_back=False):
    torch.manual_seed(0)
    want = run(row_by_row)
    torch.manual_seed(0)
    with fb.explain() as report:
        assert_same(run(fb.foreach_map), want)
    assert fell_back(report) == falls_back and (falls_back or report.launches > 0), str(report)


def stepped(update, prepare=lambda ps: None, before=lambda step, ps: None, steps=6):
    """Compares the steps with plain ones, and gives the number of rows that Python saw in each."""
    visits, writable = [], (tally := tempfile.TemporaryFile()).fileno()

    def run(wrap):
        prepare(ps := with_gradients(SHAPES))
        optimizer = wrap(
            Each(ps, lambda self, p: p.grad is None or (os.write(writable, b"."), update(p, self.state[p])))
        )
        visits.clear()
        for step in range(steps):
            before(step, ps)
            optimizer.step()
            visits.append(os.lseek(writable, 0, os.SEEK_CUR))
            os.lseek(writable, 0, os.SEEK_SET)
        return ps

    want = run(lambda optimizer: optimizer)
    assert_same(run(independent), want)
    tally.close()
    return visits


def test_only_the_tags_that_a_step_reads_part_its_classes():
    def tag(ps):
        for at, p in enumerate(ps):
            p.name_in_model, p.rate, p.main_grad = f"layer.{at}", 0.5 ** (at // 12), p.grad * 2

    assert stepped(lambda p, state: p.sub_(p.main_grad * p.rate), tag)[-1] == 3


@dataclasses.dataclass
class Average:
    total: torch.Tensor
    squash: object = torch.sign
    count: int = 0

    def add(self, x):
        self.count += 1
        self.total = self.total + self.squash(x)
        return self.total / self.count


def test_objects_in_the_state():
    def update(p, state):
        if not state:
            state["own"] = types.SimpleNamespace(inner=Average(torch.zeros_like(p), None))
        p.sub_(Average.add(types.SimpleNamespace(**vars(state["own"].inner) | {"squash": abs}), p.grad))
        state["own"].inner.count += 1

    assert stepped(update)[-1] == 2


def test_objects_as_rows_and_results():
    def run(each):
        averages = [Average(x, torch.sign if at % 3 else lambda x: x * 2) for at, x in enumerate(tensors(SHAPES))]
        results = each(lambda own, x: Average(own.add(x), None), averages, tensors(SHAPES))
        return [(type(own).__name__, own.total, own.count) for own in averages + results]

    compare(run)


class Plain:
    def __init__(self, x):
        self.x = x


class Slotted:
    __slots__ = ("x",)
    __init__ = Plain.__init__


class Finalized(Plain):
    def __del__(self):
        pass


@pytest.mark.parametrize("kind", [Slotted, Finalized])
def test_an_object_that_a_copy_cannot_stand_for(kind):
    compare(lambda each: each(lambda own: own.x * 2, list(map(kind, tensors(SHAPES)))), falls_back=True)


def test_an_object_that_is_looked_up_or_shared():
    def looked_up(each):
        objects = list(map(Plain, tensors(SHAPES)))
        rates = {objects[7]: 3}
        return each(lambda own: own.x * rates.get(own, 1), objects)

    def shared(each):
        own = Plain(1)
        return each(lambda x, own: setattr(own, "x", own.x + 1) or x * own.x, tensors(SHAPES), [own] * len(SHAPES))

    def with_one_dict(each):
        objects = [Plain(1) for _ in SHAPES]
        objects[4].__dict__ = vars(objects[0])
        return each(lambda x, own: setattr(own, "x", own.x + 1) or x * own.x, tensors(SHAPES), objects)

    for run in (looked_up, shared, with_one_dict):
        compare(run, falls_back=True)


@pytest.mark.parametrize("seed", range(6))
def test_rows_that_overlap_take_turns(seed, device):
    def run(each):
        choose, flat = random.Random(seed), tensors([(12,)], device)[0]
        xs, ys = (tensors([(5,)] * 40, device) for _ in range(2))
        for at in choose.sample(range(40), 6):
            choose.choice([xs, ys])[at] = flat[choose.randrange(7) :][:5]
        xs[choose.randrange(40)] = ys[39] = xs[0].clone()
        return each(lambda x, y: x.mul_(0.5).add_(y.max() * torch.rand_like(x)) + 1, xs, ys), xs, ys

    compare(run)


def test_rows_that_all_overlap_run_plainly():
    compare(
        lambda each: each(lambda total, x: total.mul_(0.5).add_(x) + 0, [torch.ones(5)] * 9, tensors([(5,)] * 9)), True
    )


def test_a_tied_parameter():
    def tie(ps):
        ps[8].data = ps[20].data = ps[0].data

    assert stepped(lambda p, state: p.mul_(0.5).sub_(p.grad), tie)[-1] == 2


@pytest.mark.falls_back
def test_a_periodic_fallback_does_not_hold_back_the_steps_between():
    def update(p, state):
        state["age"] = state.get("age", 0) + 1
        p.sub_(p.grad * (len(p.nonzero()) if state["age"] % 3 == 0 else 1))

    assert stepped(update, steps=12)[3:] == [2, 2, 2 + len(SHAPES)] * 3


def test_changing_gradients_need_few_audits():
    def before(step, ps):
        choose = random.Random(step)
        for p in ps:
            p.grad = None if choose.random() < 0.2 else torch.full_like(p, step)

    assert sum(count > 4 for count in stepped(lambda p, state: p.sub_(p.grad), before=before, steps=40)) <= 5


def test_a_growing_deque_needs_few_audits():
    def update(p, state):
        state.setdefault("past", collections.deque()).append(p.grad * 0.5)
        p.sub_(sum(state["past"]))

    assert stepped(update, steps=12)[5:] == [2] * 7


@pytest.mark.falls_back
@pytest.mark.filterwarnings("ignore:.*breaks the promise")
def test_a_count_of_rows_is_audited_once_some_are_not_representatives():
    def run(wrap):
        ps = with_gradients(SHAPES)
        count = lambda self: setattr(self, "idle", sum(p.grad is None for p in self.param_groups[0]["params"]))
        optimizer = wrap(Each(ps, lambda self, p: p.add_(2 + self.idle), count))
        for idle in ([], [4], [4], [4, 6]):
            for at in idle:
                ps[at].grad = None
            optimizer.step()
        return ps

    assert_same(run(independent), run(lambda optimizer: optimizer))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x * sum(value for value in vars(x).values() if isinstance(value, int)),
        lambda x: x * any(vars(x).values()),
        lambda x: (x * 2, dict(vars(x))),
    ],
)
def test_a_tag_that_is_found_without_its_name(use):
    for at, x in enumerate(xs := tensors(SHAPES)):
        x.tag = at // 2 % 2
    assert_same(fb.foreach_map(use, xs), row_by_row(use, xs))


def test_the_hash_of_an_object_is_its_own():
    holders = list(map(Plain, tensors(SHAPES)))
    rates = {hash(holder): float(at) for at, holder in enumerate(holders)}
    compare(lambda mapper: mapper(lambda holder: holder.x * rates.get(hash(holder), 1.0), holders), falls_back=True)
