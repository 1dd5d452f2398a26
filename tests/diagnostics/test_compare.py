"""`compare` tells the truth, and leaves no trace."""

import copy
import itertools
import random
import re
import threading
from pathlib import Path
from types import MethodType
from unittest import mock

import numpy
import pytest
import torch
from support import Each, assert_same, with_gradients
from torch.optim.optimizer import register_optimizer_step_pre_hook

import foreach_backend as fb
from foreach_backend import comparison
from foreach_backend.diagnostics import report as reports

BOTH = {"fuse": True, "independent": True}


def test_it_changes_nothing_and_runs_no_hook(device):
    def never(*args):
        raise AssertionError

    optimizer = torch.optim.SGD(ps := with_gradients(device=device), lr=0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step(), scheduler.step(), optimizer.register_step_post_hook(never)
    tensors = lambda: [x for p in ps for x in (p, p.grad, optimizer.state[p]["momentum_buffer"])]
    look = lambda: [(x.clone(), x._version) for x in tensors()]
    before = look()
    with register_optimizer_step_pre_hook(never), fb.fuse():
        result = fb.compare(optimizer)
    assert_same(look(), before)
    assert result.agrees == BOTH and min(result.speedup.values()) > 0
    assert "SGD on 18 tensors" in str(result) and str(result).count(" 1  none") == 2, str(result)
    with pytest.raises(AssertionError):
        optimizer.step()


@pytest.mark.falls_back
def test_attributes_aliases_and_generators():
    outside = torch.Generator().manual_seed(1)

    def update(self, p):
        self.seen[p] += 1
        self.flat += 1
        p.sub_(torch.rand(p.shape, generator=outside) * self.part[0] * random.random() * numpy.random.rand())

    optimizer = Each(ps := with_gradients(), update)
    optimizer.seen, optimizer.flat = dict.fromkeys(ps, 0), torch.zeros(4)
    optimizer.part, optimizer.unused = optimizer.flat[2:], [re.compile("bias"), threading.Event()]
    states = lambda: (
        outside.get_state(),
        torch.get_rng_state(),
        random.getstate(),
        numpy.random.get_state()[1].tolist(),
    )
    before = copy.deepcopy(states())
    result = fb.compare(optimizer)
    assert_same(states(), before)
    assert result.agrees == BOTH and not any(optimizer.seen.values()) and not optimizer.flat.any()
    assert "the step ran on every parameter" in str(result) and "independent=True)" not in str(result)


def test_a_small_update_that_differs_is_noticed():
    def update(self, p):
        p.sub_(p.grad * (1e-4 if fb.jit.runtime.loaded().in_speculation() else 2e-4))

    result = fb.compare(Each(with_gradients(), update))
    assert result.agrees == {"fuse": True, "independent": False} and "independent=True)" not in str(result)


STEADY, NOISY = [1] * 9, [0.3, 0.4, 0.5, 0.5, 0.5, 0.5, 0.9, 1.1, 1.2]


@pytest.mark.parametrize(
    ("fuse", "independent", "launches", "is_stock", "advice"),
    [
        (0.5, 0.48, 1, False, "fuse(optimizer)"),
        (0.5, 0.25, 1, False, "independent=True)"),
        (0.5, 0.25, 1, True, "fuse(optimizer)"),
        (1.2, 0.95, 1, False, "nothing to gain"),
        (0.5, 0.25, 0, False, "nothing to gain"),
        (NOISY, NOISY, 1, False, "nothing to gain"),
    ],
)
def test_the_advice(fuse, independent, launches, is_stock, advice):
    with fb.explain() as report, fb.fuse():
        for x in [torch.ones(2) for _ in range(4 * launches)]:
            x.mul_(2)
    runs = {
        way: comparison._Run(x if x is NOISY else [x] * 9, STEADY, report) for way, x in zip(BOTH, (fuse, independent))
    }
    text = str(comparison.Comparison("", runs, BOTH, is_stock, ""))
    assert text.endswith(advice) and ("0.91 to 2.50" in text) == (fuse is NOISY)


@pytest.mark.parametrize(
    "consume",
    [
        lambda p: setattr(p, "grad", None),
        lambda p: p.grad.zero_(),
        lambda p: setattr(p.grad, "data", torch.empty(0)),
    ],
)
def test_each_step_gets_the_gradients(consume):
    def update(self, p):
        self.state[p]["sum"] = self.state[p].get("sum", 0) + p.grad.abs()
        consume(p)

    optimizer = Each(ps := with_gradients(), update)
    with (
        mock.patch.object(comparison, "_agrees", wraps=comparison._agrees) as agrees,
        mock.patch.object(reports, "note_fallback"),
    ):
        assert fb.compare(optimizer).agrees == BOTH
    for stepped in agrees.call_args.args[:2]:
        torch.testing.assert_close([x["sum"] for x in stepped.state.values()], [13 * p.grad.abs() for p in ps])


class Scaled(torch.nn.Parameter):
    def __new__(cls, data, rate):
        made = torch.Tensor._make_subclass(cls, data, True)
        made.rate = rate
        return made


class Quantised(torch.Tensor):
    """State in eight bits, which wraps plain tensors as torchao's does."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, *geometry):
        return cls(**inner)

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is not torch.ops.aten.copy_.default:
            return op(*(x.codes * x.scale if isinstance(x, cls) else x for x in args), **kwargs or {})
        own, values = args
        own.codes.copy_((values / own.scale.copy_(values.abs().max() / 127)).round())
        return own


@pytest.mark.falls_back
def test_subclasses_and_attributes():
    def update(self, p):
        state = self.state[p]
        state["m"].copy_(state["m"] * 0.5 + p.grad)
        p.sub_(state["m"] * state["tagged"].factor, alpha=p.rate)

    optimizer = Each(ps := [Scaled(p.detach(), 0.5) for p in with_gradients()], update)
    for p in ps:
        p.grad = torch.randn_like(p)
        optimizer.state[p].update(
            m=Quantised(torch.zeros_like(p, dtype=torch.int8), torch.ones(())), tagged=torch.ones(1)
        )
        optimizer.state[p]["tagged"].factor = torch.tensor(0.25)
    before = [p.clone() for p in ps]
    assert fb.compare(optimizer).agrees == BOTH
    assert all(map(torch.equal, ps, before)) and not any(x["m"].codes.any() for x in optimizer.state.values())


@pytest.mark.parametrize(
    "bind", [lambda step, optimizer: step, lambda step, optimizer: MethodType(lambda self: step(), optimizer)]
)
def test_a_step_that_a_trainer_has_patched(bind):
    optimizer = torch.optim.AdamW(ps := with_gradients())
    own, calls, before = optimizer.step, [], [p.clone() for p in ps]
    optimizer.step = bind(lambda: (calls.append(1), own()), optimizer)
    result = fb.compare(optimizer)
    assert result.agrees == BOTH and "left out" in str(result) and "independent=True)" not in str(result)
    assert not calls and not optimizer.state and all(map(torch.equal, ps, before))


def test_a_step_that_changes_something_else():
    log, total, lock, counter = [], torch.zeros(()), threading.Lock(), itertools.count()
    late = lambda self: setattr(self, "steps", self.steps + 1) or (self.steps > 5 and log.append(1))
    ps = with_gradients()
    for begin, text in [
        (late, "changes `log` outside"),
        (lambda self: total[None].add_(1), "writes a tensor outside"),
        (lambda self: ps[0].grad.zero_(), "writes a tensor outside"),
        (lambda self: setattr(total, "data", total + 1), "writes a tensor outside"),
        (lambda self: setattr(ps[0], "grad", None), "writes a tensor outside"),
        (lambda self: lock.acquire(), "cannot tell"),
        (lambda self: next(counter), "cannot tell"),
    ]:
        (optimizer := Each(ps, begin=begin)).steps = 0
        with pytest.raises(ValueError, match=text):
            fb.compare(optimizer)
    assert (log, total.item(), lock.locked(), next(counter), bool(ps[0].grad.all())) == ([], 0, False, 0, True)


def test_a_step_that_amplifies_rounding_agrees_as_well_as_it_can():
    def update(self, p):
        p.sub_((p.grad.abs().sqrt() * 1e9).sin())

    assert fb.compare(Each(with_gradients([(50,)] * 8), update)).agrees == BOTH


def test_what_it_lacks(monkeypatch):
    with pytest.raises(ValueError, match="needs gradients"):
        fb.compare(Each([torch.ones(1)]))
    with pytest.raises(ValueError, match="without arguments"):
        fb.compare(torch.optim.LBFGS(with_gradients()))
    with pytest.raises(TypeError, match="takes an optimizer"):
        fb.compare(print)
    with pytest.raises(MemoryError, match="no room"):
        fb.compare(Each(with_gradients(), begin=lambda self: torch.empty(1 << 60, dtype=torch.uint8)))
    monkeypatch.setattr(Path, "read_text", lambda self: "MemAvailable:   0 kB")
    with pytest.raises(MemoryError, match="no room"):
        fb.compare(Each(with_gradients()))
