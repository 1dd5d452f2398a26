"""Counts what one of eight ranks does in a step on a 7B model. The other ranks are fake, and no kernel runs."""

import math
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import LLAMA_7B, Each, fell_back, independent
from support.cuda_double import device as typed_device
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty
from torch.testing._internal.distributed.fake_pg import FakeStore

import foreach_backend as fb
from foreach_backend.frontends import vote

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not typed_device.IS_ON, reason="needs the typed device")]
RANKS = 8


@pytest.fixture
def late_step():
    def run(make, shapes):
        ps = [torch.nn.Parameter(empty(shape, device_mesh=mesh, placements=[Shard(0)])) for shape in shapes]
        for p in ps:
            p.grad = torch.empty_like(p)
        optimizer = independent(make(ps))
        optimizer.step()
        typed_device.take_blas_calls()
        counts.peak_bytes = counts.held_bytes
        votes.reset_mock()
        with fb.explain() as report:
            optimizer.step()
        assert not fell_back(report)
        assert counts.peak_bytes - counts.held_bytes <= 2 << 30
        return votes.call_count + int(re.search(r"launches (\d+), .*\n  collectives", str(report))[1])

    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    counts, votes = typed_device.settings(), mock.Mock(side_effect=lambda numbers, groups: list(numbers))
    try:
        with mock.patch.object(torch.cuda, "set_device"):
            mesh = init_device_mesh("cuda", (RANKS,))
        counts.dry = 1
        # Nothing is copied to the device, so a vote could not be read back.
        with mock.patch.object(vote, "_maxima", votes):
            yield run
    finally:
        counts.dry = 0
        dist.destroy_process_group()


def test_muon(late_step):
    shapes = [shape for shape in LLAMA_7B if len(shape) == 2]
    collectives = late_step(torch.optim.Muon, shapes)
    assert collectives <= 60
    # Each of the five rounds has three products, and the smaller side of each matrix is the same.
    factors = sum(math.prod(call.size) for call in typed_device.take_blas_calls())
    assert 0 < factors <= 5 * sum(math.prod(shape) + 2 * min(shape) ** 2 for shape in shapes) / 6


def test_lamb(late_step):
    def update(self, p):
        state = self.state[p]
        if not state:
            state.update(m=torch.zeros_like(p), v=torch.zeros_like(p))
        m, v = state["m"].lerp_(p.grad, 0.1), state["v"].mul_(0.999).addcmul_(p.grad, p.grad, value=0.001)
        step = (m / (v.sqrt() + 1e-6)).add_(p, alpha=0.01)
        p.sub_(step * (p.norm() / step.norm().clamp(min=1e-6)), alpha=0.01)

    assert late_step(lambda ps: Each(ps, update), LLAMA_7B) == 2
