"""`compare` tells the truth, and leaves no trace."""

import copy
import itertools
import random
import re
import threading
from pathlib import Path

import numpy
import pytest
import torch
from support import Each, assert_same, with_gradients
from torch.optim.optimizer import register_optimizer_step_pre_hook

import foreach_backend as fb
from foreach_backend import comparison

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


@pytest.mark.parametrize(
    ("times", "advice"),
    [((2, 1, 0.95), "fuse(optimizer)"), ((2, 1, 0.5), "independent=True)"), ((1, 1.2, 0.95), "nothing to gain")],
)
def test_the_advice(times, advice):
    with fb.explain() as report:
        runs = {way: comparison._Run(time, report) for way, time in zip(("plain", *BOTH), times)}
    assert str(comparison.Comparison("", runs, BOTH)).endswith(advice)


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
