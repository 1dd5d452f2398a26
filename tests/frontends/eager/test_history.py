"""Nothing that outlives a block changes its bits, nor those of a step that never falls back."""

import copy

import pytest
import torch
from support import Each, assert_same, fell_back, independent, python, tensors, with_gradients
from support.exactness import SAME_KERNELS

import foreach_backend as fb


def mostly_reads(ps):
    """Our norms are not ATen's to the bit, and the rest gains nothing from being recorded."""
    for p, norm in zip(ps, [p.norm() for p in ps]):
        for _ in range(12):
            (p @ p).item()
        p.div_(norm)


def one_at_a_time(ps):
    for p in ps:
        p.mul_(1.1).abs_().sqrt_().div_(p.norm().item())


@pytest.mark.parametrize(("loop", "size"), [(mostly_reads, 300), (one_at_a_time, 300), (one_at_a_time, 40_000)])
@pytest.mark.parametrize("inside", [False, True], ids=["alone", "inside another block"])
def test_every_run_of_a_block_gives_the_same_bits(loop, size, inside):
    start = tensors([(size,)] * 8)

    def runs():
        return [(fb.fuse(loop)(ps := copy.deepcopy(start)), ps)[1] for _ in range(12)]

    first, *others = fb.fuse(runs)() if inside else runs()
    for other in others:
        assert_same(other, first, exact=SAME_KERNELS)


def test_an_audited_step_has_the_bits_of_an_unaudited_one():
    def update(self, p):
        p.sub_(p.grad @ p.grad.T @ p / p.norm())

    def run(fresh_each_step):
        ps, optimizer = with_gradients([(16, 40), (7, 7)] * 12), None
        for _ in range(4):
            optimizer = independent(Each(ps, update)) if fresh_each_step or not optimizer else optimizer
            optimizer.step()
        return ps

    with fb.explain() as report:
        assert_same(run(True), run(False), exact=SAME_KERNELS)
    assert not fell_back(report)


def test_which_plans_a_process_saw_first_does_not_matter(tmp_path):
    code = """
import sys, torch, foreach_backend as fb
torch.manual_seed(0)
xs = [torch.randn(24, 24) for _ in range(12)]
loops = [lambda: [(x * 2) @ x for x in xs[:5]], lambda: [(x + 1) @ x for x in xs[5:]]]
if sys.argv[1] == "warm":
    [fb.fuse(loop)() for loop in reversed(loops)]
with fb.explain() as report, fb.fuse():
    results = [loop() for loop in loops]
torch.save((results, sorted(str(report).split("\\nfused: ")[1:])), sys.argv[2])
"""
    for name in ("cold", "warm"):
        python(code, name, tmp_path / name)
    assert_same(*(torch.load(tmp_path / name) for name in ("cold", "warm")), exact=SAME_KERNELS)
