"""Hypothesis draws functions for `foreach_map`, and optimizers that keep or break the promise of independence."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same
from test_random_programs import READS, REGISTERS, STATEMENTS, build, inputs, seeded

import foreach_backend as fb

DRAWS = ("random", "like", "uniform_")
# Each takes two registers and a dict, in which "own" is the row's state.
OWN = {name: STATEMENTS[name] for name in STATEMENTS.keys() - {"step", "total", "collect", "keep", "flip", *DRAWS}} | {
    "store": lambda a, b, s: s["own"].update(m=a.clone()) or b,
    "recall": lambda a, b, s: s["own"].setdefault("m", torch.zeros_like(a)).add_(b),
    "count": lambda a, b, s: s["own"].update(n=s["own"].get("n", 0) + 1) or a * (s["own"]["n"] % 3),
    "counter": lambda a, b, s: a * int(s["own"].setdefault("t", torch.tensor(0.0)).add_(1)),
    "fresh": lambda a, b, s: torch.ones(a.shape, dtype=a.dtype, device=a.device).add_(b),
    "rebind": lambda a, b, s: setattr(a, "data", a * 2) or a,
}
FOREIGN = {name: STATEMENTS[name] for name in ("step", "flip", *DRAWS)} | {
    name: READS[name] for name in ("flush", "caught")
}
FOREIGN |= {
    "item": lambda a, b, s: a * float(b.sum() > 0),
    "draw": lambda a, b, s: a * random.randrange(3),
    "raise": lambda a, b, s: a.add_(1)[4],
}
COUPLED = {name: STATEMENTS[name] for name in ("total", "collect")} | {
    "position": lambda a, b, s: a * s["position"],
    "odd": lambda a, b, s: a + 1 if s["position"] == 7 else a,
    "size": lambda a, b, s: a * s["size"],
    "earlier": lambda a, b, s: a + s["items"][-1].to(a.dtype) if s["items"] else a,
}
ALL = OWN | FOREIGN | COUPLED


def bodies(odd):
    register = st.integers(0, REGISTERS - 1)
    statement = lambda names: st.tuples(st.sampled_from(sorted(names)), register, register, register)
    usual = st.lists(statement(OWN), min_size=2, max_size=6)
    mixed = st.tuples(usual, st.lists(statement(odd), min_size=1, max_size=2)).flatmap(
        lambda x: st.permutations(x[0] + x[1])
    )
    return st.sampled_from([usual, usual, usual, mixed]).flatmap(lambda chosen: chosen)


def execute(body, row, state):
    registers = [*row, row[0]]
    for name, a, b, result in body:
        registers[result] = ALL[name](registers[a], registers[b], state)
    return registers[3]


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
        function = lambda row, own, scale: execute(body, row, {"own": own, "scale": scale})
        return [caught(lambda: each(function, made, states, scale=scale)) for _ in range(2)], made, states, scale

    @seeded
    @given(bodies(FOREIGN), inputs())
    def run(body, rows):
        want = outcome(lambda f, *lists, **shared: [f(*row, **shared) for row in zip(*lists)], body, rows * 2)
        with fb.explain() as report:
            assert_same(outcome(fb.foreach_map, body, rows * 2), want)
        mapped.append(report.launches > 0)

    run()
    assert sum(mapped) > len(mapped) // 5


class Drawn(torch.optim.Optimizer):
    def __init__(self, groups, phases):
        super().__init__(groups, {})
        self.phases, self.steps, self.scale = phases, 0, torch.tensor(2)

    def step(self):
        self.steps += 1
        shared = {"scale": self.scale, "total": torch.zeros(()), "items": []}
        for group in self.param_groups:
            for position, p in enumerate([p for p in group["params"]]):
                if p.grad is not None:
                    shared.update(own=self.state[p], position=position, size=len(group["params"]))
                    p.copy_(execute(self.phases[self.steps > 4], [p, p.grad, p.clone()], shared))
        return shared["total"]


@pytest.mark.filterwarnings("ignore::UserWarning")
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
        return results, ps, [p.grad for p in ps], optimizer.state_dict()["state"], optimizer.steps, optimizer.scale

    @seeded
    @given(
        st.tuples(bodies(FOREIGN | COUPLED), bodies(FOREIGN | COUPLED)),
        st.lists(st.sampled_from([(5,), (3, 4), (), (1,)]), min_size=1, max_size=2),
        st.sampled_from([torch.float32, torch.float64]),
        st.sets(st.tuples(st.integers(0, 7), st.integers(0, 23)), max_size=3),
    )
    def run(phases, shapes, dtype, absent):
        drawn = phases, shapes, dtype, absent
        want = outcome(lambda optimizer: optimizer, *drawn)
        with fb.explain() as report:
            assert_same(outcome(lambda optimizer: fb.fuse(optimizer, independent=True), *drawn), want)
        kept.append(report.launches > 0 and "every parameter" not in str(report))

    run()
    assert len(kept) // 8 < sum(kept) < len(kept)
