"""Groups that differ only in numbers share a record, unless the step could tell them apart."""

import itertools
import math

import numpy
import pytest
import torch
from support import assert_same, fell_back, independent, with_gradients
from support.exactness import SAME_KERNELS

import foreach_backend as fb

SHAPES = [(4, 3), (5,), (2, 2)] * 12
LATE = 7  # by this step no audit is due any more


def groups_of(ps, size=3, rate=lambda n: 0.5 + n / 8):
    starts = range(0, len(ps), size)
    return [{"params": ps[at : at + size], "lr": rate(n), "betas": (0.5, 1 / (n + 2))} for n, at in enumerate(starts)]


def descend(group, scale=1):
    for p in group["params"]:
        print(end=".")
        if p.grad is not None:
            p.sub_(p.grad * (group["lr"] * scale))


class Stepped(torch.optim.Optimizer):
    def __init__(self, groups, body):
        super().__init__(groups, {})
        self.body, self.age, self.head, self.count = body, 0, groups[4], torch.zeros(())

    def step(self):
        self.age += 1
        self.body(self)


def settings(optimizer):
    return repr([{key: x for key, x in group.items() if key != "params"} for group in optimizer.param_groups])


def visits_of(capsys, body, device="cpu", without=(), **options):
    """Checks weights and groups against the plain run, and gives how many parameters the last step has visited."""

    def run(wrap):
        optimizer = wrap(Stepped(groups_of(ps := with_gradients(SHAPES, device), **options), body))
        for at in without:
            ps[at].grad = None
        for _ in range(LATE + 2):
            capsys.readouterr()
            optimizer.step()
        return (ps, settings(optimizer), optimizer.count), len(capsys.readouterr().out)

    (got, visits), (want, _) = run(independent), run(lambda x: x)
    assert_same(got, want)
    return visits


def each_group(turn):
    def body(self):
        for group in self.param_groups:
            turn(group)

    return body


def count(group):
    group["t"] = group.get("t", 0) + 1
    group["now"] = (group["lr"] / group["t"], group["t"])
    descend(group, 1 / (1 - group["betas"][1] ** group["t"]))


def clip(group):
    for p in group["params"]:
        print(end=".")
        p.mul_(min(group["lr"], 1 / p.grad.abs().amax().item()))


SHARED = {
    "a rate": descend,
    "a counter": count,
    "functions": lambda group: descend(group, max(0.75, math.sqrt(float(group["lr"]))) * abs(-group["lr"])),
    "a branch that all take": lambda group: descend(group, 2 if 0 < group["lr"] < 100 else 3),
    "a key that goes": lambda group: (group.pop("betas", None), descend(group)),
    "beside a parameter's number": clip,
    "a foreach call": lambda group: torch._foreach_mul_(ps := [p for p in group["params"]], [group["lr"] for _ in ps]),
}


@pytest.mark.parametrize("name", SHARED)
def test_one_turn_serves_all_groups(capsys, device, name):
    assert visits_of(capsys, each_group(SHARED[name]), device) <= 2


@pytest.mark.parametrize("rate", [numpy.float64, int], ids=["NumPy's float", "an int"])
def test_other_kinds_of_number(capsys, rate):
    assert visits_of(capsys, each_group(count), rate=lambda n: rate(n + 1)) <= 2


def test_a_group_for_each_parameter(capsys):
    assert visits_of(capsys, each_group(count), size=1) == 1


def count_if_active(group):
    if [p for p in group["params"] if p.grad is not None]:
        count(group)


def test_a_group_without_gradients_does_not_count_with_the_others(capsys):
    assert visits_of(capsys, each_group(count_if_active), without=(6, 7, 8, 13)) <= 8


def count_parameters(group):
    for _ in group["params"]:
        group["seen"] = group.get("seen", 0) + 1
    descend(group)


def clip_as_one(group):
    descend(group)
    peak = torch.stack([p.grad.amax() for p in group["params"]]).amax()
    for p in group["params"]:
        p.div_(peak)


def divide_with_care(group):
    try:
        descend(group, 1 / (1 - group["lr"] * 0.5 - 0.5))
    except ZeroDivisionError:
        descend(group)


NEEDS_EACH = {
    "an error in one": divide_with_care,
    "how many parameters it has": lambda group: descend(group, 1 + (len(group["params"]) == 6)),
    "a branch that some take": lambda group: descend(group, 2 if group["lr"] > 1 else 3),
    "a tensor of it": lambda group: descend(group, torch.tensor(group["lr"])),
    "a text": lambda group: descend(group, len(f"{group['lr']}")),
    "its type": lambda group: descend(group, 2 if type(group["lr"]) is float else 3),
    "an array of it": lambda group: descend(group, float(numpy.asarray([group["lr"]]).dtype == numpy.float64)),
    "two in one op": lambda group: [p.clamp_(-group["lr"], group["lr"]) for p in group["params"]],
    "a list of its own": lambda group: descend(group, len(group.setdefault("log", []))),
    "a total of its own": clip_as_one,
}


@pytest.mark.parametrize("name", NEEDS_EACH)
def test_a_use_that_needs_each_group_gets_them_without_a_fallback(capsys, name):
    visits_of(capsys, each_group(NEEDS_EACH[name]), size=6)


def halve_if_several(group):
    descend(group, 0.5 if len([p for p in group["params"]]) > 1 else 1)


@pytest.mark.parametrize("turn", [count_parameters, halve_if_several])
def test_a_count_of_each_group_s_parameters(turn):
    def run(wrap):
        ps = with_gradients([(3,)] * 7 + [(2,)] * 40)
        groups = [{"params": ps[a:b], "lr": 0.5} for a, b in ((0, 2), (2, 3), (3, 5), (5, 6), (6, 7))]
        optimizer = wrap(Stepped([*groups, {"params": ps[7:]}], lambda self: count_in(self, turn)))
        for _ in range(3):
            optimizer.step()
        return ps, settings(optimizer)

    def count_in(self, turn):
        for group in self.param_groups:
            if "lr" in group:
                turn(group)

    assert_same(run(independent), run(lambda x: x))


def test_what_a_group_learns_from_its_last_gradient(capsys):
    def note_rank(group):
        for p in group["params"]:
            if p.grad is not None:
                group["rank"] = p.dim()

    visits_of(capsys, each_group(note_rank), size=6, without=(5, 11, 10, 17, 23, 22))


def by_a_variable(self):
    seen = 0
    for group in self.param_groups:
        seen += 1
        descend(group, seen if self.age > LATE else 1)


def by_a_list(self):
    seen = []
    for group in self.param_groups:
        seen.append(0)
        descend(group, len(seen) if self.age > LATE else 1)
    seen.clear()


def by_a_new_attribute(self):
    self.seen = []
    for group in self.param_groups:
        self.seen.append(0)
        descend(group, len(self.seen) if self.age > LATE else 1)
    del self.seen


def by_a_flag_that_returns(self):
    self.odd = False
    for group in self.param_groups:
        self.odd = not self.odd
        descend(group, 1 + (self.odd and self.age > LATE))


def by_an_iterator(self):
    numbers = itertools.count(1)
    for group in self.param_groups:
        descend(group, next(numbers) if self.age > LATE else 1)


def by_a_tensor(self):
    seen = torch.zeros(())
    for group in self.param_groups:
        seen.add_(1)
        descend(group, seen.item() if self.age > LATE else 1)


def by_a_counter(self):
    for group in self.param_groups:
        self.count.add_(1)
        descend(group)


def by_a_closure(self):
    seen = 0

    def number():
        nonlocal seen
        seen += 1
        return seen

    for group in self.param_groups:
        descend(group, number() if self.age > LATE else 1)


def by_an_alias(self):
    for group in self.param_groups:
        self.head["n"] = self.head.get("n", 0) + 1
        descend(group)


def by_a_mode(self):
    for group in self.param_groups:
        scale = 1 + (torch.is_grad_enabled() and self.age > LATE)
        with torch.no_grad():
            descend(group, scale)
        torch.set_grad_enabled(True)
    torch.set_grad_enabled(False)


def by_the_last(self):
    for group in self.param_groups:
        descend(group)
    group["last"] = self.age > LATE


def by_a_break(self):
    for group in self.param_groups:
        descend(group)
        if self.age > LATE:
            break


def by_two_loops(self):
    for group in self.param_groups:
        for other in self.param_groups if self.age > LATE else ():
            other["n"] = other.get("n", 0) + 1
        descend(group)


def by(choose):
    def body(self):
        for group in self.param_groups:
            descend(group, choose(self, group) if self.age > LATE else 1)

    return body


TELLERS = {x.__name__: x for x in list(globals().values()) if getattr(x, "__name__", "").startswith("by_")} | {
    "by_position": lambda self: [descend(x, n if self.age > LATE else 1) for n, x in enumerate(self.param_groups)],
    "by_number": by(lambda self, group: len(self.param_groups)),
    "by_the_first": by(lambda self, group: self.param_groups[0]["lr"]),
    "by_identity": by(lambda self, group: 1 + (group is self.head)),
    "by_address": by(lambda self, group: 1 + (id(group) == id(self.head))),
}


@pytest.mark.parametrize("name", TELLERS)
def test_a_step_that_begins_to_tell_its_groups_apart_gets_the_real_ones(capsys, name):
    assert visits_of(capsys, TELLERS[name], size=6) > 2


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", ["AdamW", "SGD", "RAdam", "NAdam", "ASGD", "Adafactor", "Adagrad", "RMSprop"])
def test_grouping_changes_no_bit_of_a_stock_step(device, kind, foreach):
    def run(is_merged):
        ps = with_gradients(SHAPES, device)
        groups = [{"params": ps[at : at + 9], "lr": 0.1 / (1 + at), "weight_decay": at / 64} for at in range(0, 36, 9)]
        make = lambda groups: fb.fuse(getattr(torch.optim, kind)(groups, foreach=foreach))
        optimizers = [make(groups)] if is_merged else [make([group]) for group in groups]
        with fb.explain() as report:
            for optimizer in optimizers * 7:
                optimizer.step()
        assert report.launches
        return ps, fell_back(report)

    assert_same(run(True), run(False), SAME_KERNELS)
