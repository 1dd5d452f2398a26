"""Whole steps as people write them, under both ways in and on every device."""

import itertools

import pytest
import torch
from support import check, lists, tensors


def test_kahan_summation_keeps_each_rounding(way, any_device):
    def loop(ps, updates, errors):
        for p, update, error in zip(ps, updates, errors):
            error.add_(update * 2**-9)
            old = p.clone()
            p.add_(error)
            error.add_(old - p)

    check(way, loop, lists(3, device=any_device, dtype=torch.bfloat16))


def test_a_cautious_update(way, any_device):
    def loop(ps, gs, ms):
        for p, g, m in zip(ps, gs, ms):
            agrees = (m * g > 0).to(g.dtype)
            p.sub_(m * agrees / agrees.mean().clamp(min=1e-3), alpha=0.125)

    check(way, loop, lists(3, device=any_device), exact=False, launches=2)


def test_averaging_through_data_and_out(way, any_device):
    def loop(targets, sources):
        for target, source in zip(targets, sources):
            target.data.mul_(0.75)
            torch.add(target.data, source.data, alpha=0.25, out=target.data)

    check(way, loop, lists(2, device=any_device))


@pytest.mark.parametrize("bounds", [(-1, 1), (1, -1)], ids=str)
def test_clamp_keeps_nans_with_its_bounds_in_any_order(way, any_device, bounds):
    make = lambda: [[x.masked_fill(x > 4, torch.nan) for x in tensors(device=any_device)]]
    check(way, lambda xs: [x.clamp_(*bounds) for x in xs], make)


def test_dtypes_that_take_turns_get_a_launch_each(way, any_device):
    dtypes = (torch.float32, torch.bfloat16, torch.float64)
    make = lambda: [[x.to(dtypes[at % 3]) for at, x in enumerate(tensors(device=any_device))]]
    check(way, lambda xs: [x.mul_(0.5).add_(1) for x in xs], make, launches=3)


def test_each_iteration_reads_the_one_before(way, any_device):
    def loop(xs, ys):
        for earlier, later in itertools.pairwise(xs):
            later.mul_(0.5).add_(earlier)
        for y in ys:
            y.neg_()

    assert check(way, loop, lists(2, [(7,)] * 5, any_device), launches=None, unfused=None).launches > 0


def test_a_branch_on_a_value(device):
    def loop(ps, gs):
        for g in gs:
            g.mul_(2)
        for p, g in zip(ps, gs):
            p.sub_(g) if g.amax() > 6 else p.add_(g)

    assert check("eager", loop, lists(2, device=device), launches=None, unfused=None).launches > 0
