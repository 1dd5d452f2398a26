"""Random numbers in a speculation come in the plain loop's order."""

import pytest
import torch
from support import Each, assert_same, fell_back, independent, row_by_row, tensors, with_gradients

import foreach_backend as fb

SHAPES = [(6, 4), (5,), (), (70, 70)] * 4
DRAWS = {
    "like": lambda x: x * torch.rand_like(x) + torch.randn_like(x),
    "by shape": lambda x: x + torch.randn(x.shape, device=x.device) * 0.5 * torch.rand((), device=x.device),
    "integers": lambda x: x + torch.randint_like(x, 9, dtype=torch.int32),
    "in place": lambda x: x.uniform_(-1, 1).mul_(2),
    "strided": lambda x: x.transpose(0, -1).normal_() + 1,
    "rarer ones": lambda x: torch.empty_like(x).exponential_() + torch.normal(0.0, 2.0, x.shape, device=x.device) + x,
    "around a tensor": lambda x: torch.normal(x * 2, 0.5) + torch.normal(mean=0, std=1, size=x.shape, device=x.device),
    "a mask": lambda x: x * torch.empty_like(x).bernoulli_(0.5),
    "kept": lambda x: (x * 2, torch.rand(3, device=x.device)),
    "unused": lambda x: (torch.rand(2, device=x.device), x * torch.rand_like(x))[1],
}


def outcome(each, function, device, shapes=SHAPES):
    torch.manual_seed(0)
    xs = tensors(shapes, device)
    with fb.explain() as report:
        results = each(function, xs)
    return (results, xs, torch.rand(2, device=device)), report


@pytest.mark.parametrize("name", DRAWS)
def test_in_a_map(name, device):
    got, report = outcome(fb.foreach_map, DRAWS[name], device)
    assert_same(got, outcome(row_by_row, DRAWS[name], device)[0])
    assert report.launches > 0 and not fell_back(report), str(report)


def test_noise_around_a_tensor_is_a_draw_and_a_sum(device):
    """ATen defines it so for every device."""
    got, report = outcome(fb.foreach_map, lambda x: torch.normal(x * 2, 0.5), device)
    assert_same(got, outcome(row_by_row, lambda x: torch.empty_like(x).normal_(0, 0.5) + x * 2, device)[0])
    assert report.launches > 0 and not fell_back(report), str(report)


def test_draws_that_outgrow_the_allowance_are_made_in_turns(monkeypatch, device):
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "1")
    function, shapes = lambda x: x.add_(torch.randn_like(x.double())), [(100, 100), (7,)] * 12
    got, report = outcome(fb.foreach_map, function, device, shapes)
    assert_same(got, outcome(row_by_row, function, device, shapes)[0])
    assert report.launches >= 4 and not fell_back(report), str(report)


def test_generators():
    def run(each, function):
        generator = torch.Generator().manual_seed(1)
        return outcome(each, lambda x: function(x, generator), "cpu")

    for function, falls in (
        (lambda x, own: x + torch.rand(x.shape, generator=own) * torch.rand(()), False),
        (lambda x, own: x + torch.rand(x.shape, generator=torch.Generator()), True),
        (lambda x, own: x * torch.bernoulli(x.sigmoid()), True),
        (lambda x, own: x * float(torch.rand(())), None),
        (lambda x, own: torch.nn.functional.dropout(x, 0.25), False),
    ):
        got, report = run(fb.foreach_map, function)
        assert_same(got, run(row_by_row, function)[0])
        assert falls in (None, fell_back(report)), str(report)


def noise(p):
    return torch.randn(p.shape, device=p.device)


def twice(order):
    def begin(self):
        for p in order(list(self.param_groups[0]["params"])):
            p.mul_(torch.rand((), device=p.device))

    return {"begin": begin, "update": lambda self, p: p.add_(noise(p))}


STEPS = {
    "in one loop": {"update": lambda self, p: p.add_(noise(p) * 0.5).mul_(torch.rand_like(p))},
    "in two loops": twice(list),
    "kept for later": {
        "update": lambda self, p: p.add_(self.state[p].pop("n", 0)).mul_(2) is self.state[p].update(n=noise(p))
    },
    "for matrices only": {"update": lambda self, p: p.add_(noise(p) if p.dim() == 2 else 1)},
}
ODD_STEPS = {
    "backwards": twice(reversed),
    "by rank": twice(lambda ps: sorted(ps, key=lambda p: -p.dim())),
    "once for all": {
        "begin": lambda self: setattr(self, "n", torch.rand(())),
        "update": lambda self, p: p.add_(self.n),
    },
    "for nobody": {"begin": lambda self: torch.rand(1) is None},
}


@pytest.mark.parametrize("name", [*STEPS, *(pytest.param(name, marks=pytest.mark.falls_back) for name in ODD_STEPS)])
def test_in_a_step(name, device):
    def run(wrap):
        ps = with_gradients(device=device)
        optimizer = wrap(Each(ps, **(STEPS | ODD_STEPS)[name]))
        for _ in range(4):
            optimizer.step()
        return ps, torch.rand(2, device=device)

    with fb.explain() as report:
        got = run(independent)
    assert_same(got, run(lambda optimizer: optimizer))
    assert fell_back(report) == (name in ODD_STEPS) and report.launches > 0, str(report)


@pytest.mark.parametrize(
    "skipped",
    [(3,), *(pytest.param(rows, marks=pytest.mark.falls_back) for rows in [(3, 23), (0, 5), (2, 21, 22, 23)])],
)
def test_draws_in_an_order_that_the_state_sets(skipped):
    def by_count(self):
        buckets = {}
        for p in self.param_groups[0]["params"]:
            if p.grad is not None:
                self.state[p]["count"] = self.state[p].get("count", 0) + 1
                buckets.setdefault(self.state[p]["count"], []).append(p)
        for count, bucket in buckets.items():
            for p in bucket:
                p.add_(noise(p) / count)

    def run(wrap):
        torch.manual_seed(0)
        ps = with_gradients([(4,)] * 24)
        optimizer = wrap(Each(ps, lambda self, p: None, begin=by_count))
        for step in range(8):
            for at, p in enumerate(ps):
                p.grad = None if step == 4 and at in skipped else torch.ones(4)
            optimizer.step()
        return ps

    with fb.explain() as report:
        got = run(independent)
    assert_same(got, run(lambda optimizer: optimizer))
    assert report.launches > 0
