"""Hypothesis draws functions for `foreach_map`, and optimizers that keep or break the promise of independence."""

import functools
import math
import operator
import random
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Each, assert_same, fell_back, independent, row_by_row, whole_numbers, with_gradients
from support.exactness import WHOLE_NUMBERS
from support.programs import READS, REGISTERS, STATEMENTS, build, inputs, seeded
from support.state_places import PLACES, WATCHED

import foreach_backend as fb


def peak(x):
    return float(x.max()) if x.numel() else 0.0


class Box:
    def __init__(self, total):
        self.total, self.count = total, 0

    def add(self, x):
        self.count += 1
        return self.total.add_(x) * self.count


# Each takes two registers and a dict, in which "own" is the row's state.
OWN = {name: STATEMENTS[name] for name in STATEMENTS.keys() - {"step", "total", "collect", "keep"}} | {
    "store": lambda a, b, s: s["own"].update(m=a.clone()) or b,
    "recall": lambda a, b, s: s["own"].setdefault("m", torch.zeros_like(a)).add_(b),
    "count": lambda a, b, s: s["own"].update(n=s["own"].get("n", 0) + 1) or a * (s["own"]["n"] % 3),
    "counter": lambda a, b, s: a * int(s["own"].setdefault("t", torch.tensor(0.0)).add_(1)),
    "fresh": lambda a, b, s: torch.ones(a.shape, dtype=a.dtype, device=a.device).add_(b),
    "tag": lambda a, b, s: a * getattr(b, "rate", 3),
    "object": lambda a, b, s: s["own"].setdefault("box", Box(torch.zeros_like(a))).add(b),
    "number": lambda a, b, s: a + a.sign() * max(-2.0, peak(b) * 0.5 + 1) if a.is_floating_point() else a,
    "remember": lambda a, b, s: s["own"].update(x=s["own"].get("x", 0.0) * 0.5 + peak(a)) or b,
    "branch": lambda a, b, s: a.add_(1) if peak(b) > 3 else a * 2,
    "truth": lambda a, b, s: a.neg_() if (b > 5).any() else b,
    # Clamping puts some rows right at the threshold, and the others may be next to it.
    "tie": lambda a, b, s: a + 1 if peak(b.clamp(max=2)) >= 2 else a,
    "near tie": lambda a, b, s: a - 1 if peak(b.clamp(max=2)) > math.nextafter(2, 0) + 0 * peak(a) else a,
    "elements": lambda a, b, s: a * (b.numel() % 3),
    "stride": lambda a, b, s: a * sum((b * 2).stride()[:1]),
    "rank": lambda a, b, s: a + b.dim(),
    "rebind": lambda a, b, s: setattr(a, "data", a * 2) or a,
}
FOREIGN = {name: STATEMENTS[name] for name in ("step",)} | {name: READS[name] for name in ("flush", "caught")}
FOREIGN |= {
    "item": lambda a, b, s: a * int((b > 0).any()) * int(peak(b) > 0 or peak(a)),
    "draw": lambda a, b, s: a * random.randrange(3),
    "raise": lambda a, b, s: a.add_(1)[4],
}
TOTALS = {name: STATEMENTS[name] for name in ("total", "collect")} | {
    "host total": lambda a, b, s: s.update({"on the host": s["on the host"] + peak(b)}) or a,
}
COUPLED = {
    "position": lambda a, b, s: a * s["position"],
    "odd": lambda a, b, s: a + 1 if s["position"] == 7 else a,
    "size": lambda a, b, s: a * s["size"],
    "earlier": lambda a, b, s: a + s["items"][-1].to(a.dtype) if s["items"] else a,
}
ALL = OWN | FOREIGN | TOTALS | COUPLED


def bodies(odd, often=()):
    register = st.integers(0, REGISTERS - 1)
    statement = lambda names: st.tuples(st.sampled_from(sorted(names)), register, register, register)
    usual = st.lists(statement(OWN) | statement(often or OWN), min_size=2, max_size=6)
    mixed = st.tuples(usual, st.lists(statement(odd), min_size=1, max_size=2)).flatmap(
        lambda x: st.permutations(x[0] + x[1])
    )
    return st.sampled_from([usual, usual, usual, mixed]).flatmap(lambda chosen: chosen)


def execute(body, row, state):
    registers = [*row, row[0]]
    for name, a, b, result in body:
        registers[result] = ALL[name](registers[a], registers[b], state)
    return registers[3]


def opened(state):
    return {key: vars(value) if key == "box" else value for key, value in state.items()}


def caught(run):
    torch.manual_seed(0), random.seed(0)
    try:
        return run(), torch.rand(1), random.random()
    except (RuntimeError, IndexError):
        return "raised", torch.rand(1), random.random()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_random_maps(any_device):
    mapped = []

    def outcome(each, body, rows):
        made, scale, _ = build(rows, any_device)
        states = [{} for _ in made]
        for at, row in enumerate(made):
            row[1].rate = at // 4
        function = lambda row, own, scale: execute(body, row, {"own": own, "scale": scale})
        return (
            [caught(lambda: each(function, made, states, scale=scale)) for _ in range(2)],
            made,
            list(map(opened, states)),
            scale,
        )

    @seeded
    @given(bodies(FOREIGN), inputs())
    def run(body, rows):
        want = outcome(lambda f, *lists, **shared: [f(*row, **shared) for row in zip(*lists)], body, rows * 2)
        with fb.explain() as report:
            assert_same(outcome(fb.foreach_map, body, rows * 2), want, WHOLE_NUMBERS)
        mapped.append(report.launches > 0)

    run()
    assert sum(mapped) > len(mapped) // 5


def test_random_wide_rows():
    """Each row has many tensors of one shape, often 0-dim, and folds them into one, as averaging checkpoints does."""
    folds = {"add": operator.add, "iadd": operator.iadd, "mul": operator.mul, "max": torch.maximum}

    @seeded
    @given(
        st.sampled_from(sorted(folds)),
        st.sampled_from([2, 4, 5, 6, 9, 33, 120]),
        st.lists(st.sampled_from([(), (), (1,), (3,)]), min_size=1, max_size=2),
        st.sampled_from([torch.float32, torch.int64]),
    )
    def run(fold, width, shapes, dtype):
        def outcome(each):
            torch.manual_seed(0)
            columns = [whole_numbers(shapes * 3, "cpu", dtype) for _ in range(width)]
            return each(lambda *row: functools.reduce(folds[fold], row) / width, *columns), columns

        with fb.explain() as report:
            assert_same(outcome(fb.foreach_map), outcome(row_by_row))
        assert report.launches and not report.unfused_ops, str(report)

    run()


class Drawn(torch.optim.Optimizer):
    def __init__(self, groups, phases):
        super().__init__(groups, {})
        self.phases, self.steps, self.scale = phases, 0, torch.tensor(2)

    def step(self):
        self.steps += 1
        shared = {"scale": self.scale, "total": self.param_groups[0]["params"][0].new_zeros(()).float(), "items": []}
        shared["on the host"] = 0.0
        for group in self.param_groups:
            for position, p in enumerate([p for p in group["params"]]):
                if p.grad is not None:
                    shared.update(own=self.state[p], position=position, size=len(group["params"]))
                    p.copy_(execute(self.phases[self.steps > 4], [p, p.grad, p.clone()], shared))
        scale = shared["total"] + (torch.stack(shared["items"]).amax() if shared["items"] else 0)
        for p in self.param_groups[0]["params"] if scale > shared["on the host"] else ():
            p.sub_(scale.to(p).clamp(-1, 1))
        return shared["total"], shared["on the host"] * 1


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*breaks the promise")
@pytest.mark.falls_back
def test_random_optimizers(any_device):
    kept = []

    def outcome(wrap, phases, shapes, dtype, absent):
        torch.manual_seed(0)
        ps = [torch.randn(shape).to(any_device, dtype) for shape in shapes * (24 // len(shapes))]
        optimizer, results = wrap(Drawn([{"params": ps[:18]}, {"params": ps[18:]}], phases)), []
        for step in range(8):
            torch.manual_seed(step)
            for at, p in enumerate(ps):
                p.grad = None if (step, at) in absent else torch.randn(p.shape).to(p)
            results.append(caught(optimizer.step))
        return (
            results,
            ps,
            [p.grad for p in ps],
            [opened(optimizer.state[p]) for p in ps],
            optimizer.steps,
            optimizer.scale,
        )

    @seeded
    @given(
        st.tuples(bodies(FOREIGN | COUPLED, TOTALS), bodies(FOREIGN | COUPLED)),
        st.lists(st.sampled_from([(5,), (3, 4), (2, 2), (), (1,)]), min_size=1, max_size=3),
        st.sampled_from([torch.float32, torch.float64]),
        st.sets(st.tuples(st.integers(0, 7), st.integers(0, 23)), max_size=3),
    )
    def run(phases, shapes, dtype, absent):
        drawn = phases, shapes, dtype, absent
        want = outcome(lambda optimizer: optimizer, *drawn)
        with fb.explain() as report:
            assert_same(outcome(lambda optimizer: fb.fuse(optimizer, independent=True), *drawn), want, WHOLE_NUMBERS)
        kept.append(report.launches > 0 and not fell_back(report))

    run()
    assert len(kept) // 8 < sum(kept) < len(kept)


# Each takes a group and what the step keeps between groups, and gives a factor for the group's parameters.
GROUP_USES = {
    "rate": lambda group, kept: group["lr"],
    "counter": lambda group, kept: group.update(t=group.get("t", 0) + 1) or group["t"],
    "derived": lambda group, kept: group.update(half=group["lr"] / 2) or max(group["half"], group["decay"]),
    "zero": lambda group, kept: 2 if group["decay"] else 1,
    "threshold": lambda group, kept: 2 if group["lr"] > 1 else 1,
    "rounded": lambda group, kept: round(group["lr"]),
    "length": lambda group, kept: len(group["params"]),
    "active": lambda group, kept: group.update(on=any(p.grad is not None for p in group["params"])) or 1,
    "position": lambda group, kept: kept.append(0) or len(kept),
    "earlier": lambda group, kept: kept.append(group["lr"]) or kept[0],
}


class Grouped(torch.optim.Optimizer):
    def __init__(self, groups, phases):
        super().__init__(groups, {})
        self.phases, self.steps = phases, 0

    def step(self):
        self.steps += 1
        kept = []
        for group in self.param_groups:
            factor = math.prod([GROUP_USES[name](group, kept) for name in self.phases[self.steps > 4]])
            for p in group["params"]:
                if p.grad is not None:
                    p.sub_(p.grad * factor)


@pytest.mark.falls_back
def test_random_groups():
    kept = []

    def outcome(wrap, phases, groups, absent):
        torch.manual_seed(0)
        made = [{"params": whole_numbers(x, "cpu"), "lr": lr, "decay": decay} for x, lr, decay in groups * 3]
        optimizer, ps = wrap(Grouped(made, phases)), [p for group in made for p in group["params"]]
        for step in range(8):
            for at, p in enumerate(ps):
                p.grad = None if (step, at) in absent else torch.randn(p.shape)
            optimizer.step()
        return ps, repr([group | {"params": None} for group in made])

    uses = st.lists(st.sampled_from(sorted(GROUP_USES)), min_size=1, max_size=3)
    shapes = st.lists(st.sampled_from([(5,), (3, 4), (1,), ()]), min_size=1, max_size=5)
    group = st.tuples(shapes, st.sampled_from([0.25, 0.5, 1.5, 2]), st.sampled_from([0, 0.0, 0.125, 0.75]))

    @seeded
    @given(
        st.tuples(uses, uses),
        st.lists(group, min_size=1, max_size=5),
        st.sets(st.tuples(st.integers(0, 7), st.integers(0, 20)), max_size=6),
    )
    def run(phases, groups, absent):
        drawn = phases, groups, absent
        with fb.explain() as report:
            assert_same(outcome(independent, *drawn), outcome(lambda optimizer: optimizer, *drawn))
        kept.append(not fell_back(report))

    run()
    assert len(kept) // 8 < sum(kept)


ROUTES = {
    "directly": lambda add: add,
    "a partial": lambda add: functools.partial(lambda add, n: add(n), add),
    "a decorator": torch.no_grad(),
    "an attribute": lambda add: (lambda box: lambda n: box.add(n))(types.SimpleNamespace(add=add)),
    "a long list": lambda add: (lambda box: lambda n: box[-1](n))([None] * 99 + [add]),
    "a method": lambda add: type("Box", (), {"add": lambda self, n: add(n)})().add,
    "a callable object": lambda add: type("Box", (), {"__call__": staticmethod(add)})(),
    "a generator": lambda add: lambda n: list(add(x) for x in [n]),
    "a model": lambda add: type("Box", (torch.nn.Module,), {"forward": lambda self, n: add(n)})(),
}
# Each takes the number of the step, and the row's tensor or None.
MOMENTS = {
    "each step": lambda step, p: p is None,
    "every third step": lambda step, p: p is None and step % 3 == 0,
    "each row": lambda step, p: p is not None,
    "each matrix": lambda step, p: p is not None and p.dim() == 2,
    "each row from the fifth step on": lambda step, p: p is not None and step >= 4,
    "never": lambda step, p: False,
}


@pytest.mark.filterwarnings("ignore:.*breaks the promise")
@pytest.mark.parametrize("way_in", ["map", pytest.param("step", marks=pytest.mark.falls_back)])
def test_random_python_state(way_in):
    fused = []

    def outcome(fast, counters, body, feeds_back):
        clock, parts = types.SimpleNamespace(step=0), []
        for place, route, moment in counters:
            add, read = PLACES[place]()
            parts.append((functools.reduce(lambda add, name: ROUTES[name](add), route, add), read, MOMENTS[moment]))

        def count(p=None):
            for add, _, is_due in parts:
                if is_due(clock.step, p):
                    add(1)

        def update(p, state):
            count(p)
            p.copy_(execute(body, [p, p.grad, p.clone()], {"own": state, "scale": 2}))
            return p.add_(parts[0][1]() % 5) if feeds_back else p

        ps = with_gradients()
        optimizer, results = Each(ps, lambda self, p: update(p, self.state[p]), lambda self: count()), []
        step = (independent(optimizer) if fast else optimizer).step
        if way_in == "map":
            each = fb.foreach_map if fast else row_by_row
            step = lambda: (count(), each(update, ps, [optimizer.state[p] for p in ps]))[0]
        for clock.step in range(7):
            results.append((caught(step), [read() for _, read, _ in parts]))
        return results, ps, [opened(optimizer.state[p]) for p in ps]

    counter = st.tuples(
        st.sampled_from(sorted(WATCHED)) | st.sampled_from(sorted(PLACES.keys() - {"a huge list"})),
        st.lists(st.sampled_from(sorted(ROUTES)), max_size=8),
        st.sampled_from(sorted(MOMENTS)),
    )
    few_ops = st.lists(st.tuples(st.sampled_from(["store", "count", "item"]), *[st.integers(0, 2)] * 3), max_size=2)

    @seeded
    @given(st.lists(counter, min_size=1, max_size=2, unique_by=lambda x: x[0]), few_ops, st.booleans())
    def run(counters, body, feeds_back):
        want = outcome(False, counters, body, feeds_back)
        with fb.explain() as report:
            assert_same(outcome(True, counters, body, feeds_back), want)
        fused.append(not fell_back(report))

    run()
    assert len(fused) // 12 < sum(fused) < len(fused)
