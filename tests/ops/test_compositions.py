"""Ops that fuse as several others, and totals over many arrays."""

import pytest
import torch
from support import assert_same, check, fell_back, lists, row_by_row, tensors, whole_numbers
from support.exactness import WHOLE_NUMBERS

import foreach_backend as fb
from foreach_backend.backends import kernels

SHAPES = [(6, 4), (7,), (3, 6), (2, 3, 5)] * 2
CALLS = {
    "softmax": lambda x: (x.softmax(-1), torch.nn.functional.softmax(x * 2, dim=0) + 1),
    "log_softmax": lambda x: x.log_softmax(-1) - x.amax(-1, keepdim=True),
    "a wider softmax": lambda x: x.bfloat16().softmax(0, dtype=torch.float32),
    "softmax beside both sums": lambda x: (x.softmax(-1).sum(0), x.sum(-1), x.transpose(0, -1).softmax(0)),
    "std_mean": lambda x: (*torch.std_mean(x, -1, keepdim=True), *torch.std_mean(x, False)),
    "var_mean": lambda x: (*torch.var_mean(x, dim=0, correction=0), torch.var_mean(x)[0]),
    "extremes": lambda x: (x.max(-1, keepdim=True).values, x.min(dim=0)[0], *x.aminmax(), *x.aminmax(dim=0)),
    "count_nonzero": lambda x: ((x > 0).count_nonzero(), torch.count_nonzero(x.relu(), dim=-1)),
    "einsum": lambda x: (torch.einsum("i,i...->...", x.flatten()[: len(x)], x), torch.einsum("...j,...j->...", x, x)),
}


@pytest.mark.parametrize("name", CALLS)
def test_they_fuse(name, way, any_device):
    check(way, lambda xs: [CALLS[name](x) for x in xs], lists(1, SHAPES, any_device), exact=False, launches=None)


@pytest.mark.parametrize("name", CALLS)
def test_they_fuse_once_per_shape(name, device):
    xs = tensors(SHAPES, device)
    with fb.explain() as report:
        assert_same(fb.foreach_map(CALLS[name], xs), row_by_row(CALLS[name], xs), exact=False)
    assert report.unfused_ops == 0 < report.launches, str(report)


def test_a_softmax_of_values_that_are_not_finite(way, any_device):
    def make():
        xs = tensors([(4, 9)] * 3, any_device)
        xs[0][0], xs[0][1, 2], xs[1][2, 3], xs[2][3, 4] = -torch.inf, -torch.inf, torch.inf, torch.nan
        return [xs]

    check(way, lambda xs: [(x.softmax(1), x.log_softmax(1)) for x in xs], make, exact=False)


def test_a_long_softmax_is_left_to_pytorch(way):
    check(way, lambda xs: [(x * 2).softmax(0) + 1 for x in xs], lists(1, [(40_000,)] * 2), launches=2, unfused=2)


def test_the_indices_of_extremes_are_the_first(way, device):
    def make():
        xs = whole_numbers([(9, 40)] * 3, device)
        xs[1][2, 5:7] = torch.nan
        return [xs]

    check(way, lambda xs: [(*x.max(1), *x.min(0)) for x in xs], make, launches=None, unfused=6)


TOTALS = {
    "weighted": lambda ts: sum(t * (at + 1) for at, t in enumerate(ts)),
    "in place": lambda ts: [total := ts[0] * 1, *(total.add_(t, alpha=2) for t in ts[1:])][0],
    "stacked": lambda ts: torch.stack(ts).sum(0),
    "stacked last": lambda ts: torch.stack(ts, -1).sum(-1) * 2,
}


@pytest.mark.parametrize("name", TOTALS)
def test_the_kernels_of_a_total_do_not_depend_on_its_length(name, way, device):
    for count in (12, 9, 21, 18):
        known = sum(map(len, kernels._kernels.values()))
        make = lambda count=count: [[whole_numbers([shape] * count, device) for shape in [(3, 4), (5,)]]]
        check(way, lambda rows: [TOTALS[name](row) for row in rows], make, exact=WHOLE_NUMBERS, launches=None)
        assert count == 12 or sum(map(len, kernels._kernels.values())) == known


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_mean_of_a_stack_is_rounded_once(dtype, any_device):
    rows = [tensors([(50,)] * 40, any_device, dtype) for _ in range(3)]
    with fb.explain() as report:
        got = fb.foreach_map(lambda ts: torch.stack(ts).mean(0), rows)
    want = [torch.stack(ts).double().mean(0).to(dtype) for ts in rows]
    torch.testing.assert_close(got, want, rtol=torch.finfo(dtype).eps, atol=1e-30)
    assert report.unfused_ops == 0 and not fell_back(report), str(report)


@pytest.mark.parametrize(
    "function",
    [
        lambda ts: (stack := torch.stack(ts), stack.sum(0)),
        lambda ts: (stack := torch.stack(ts)).sum(0) + stack.amax(0),
        lambda ts: (stack := torch.stack(ts), ts[1].add_(1), stack.sum(0))[2],
        lambda ts: torch.stack(ts).mul_(2).sum(0),
        lambda ts: torch.stack(ts)[1:].sum(0),
        lambda ts: torch.stack(ts).sum(1),
        lambda ts: torch.stack(ts).sum(0, keepdim=True),
        lambda ts: torch.stack([t.T for t in ts]).sum(0),
        lambda ts: torch.stack([ts[0]] * 3).sum(0),
    ],
)
@pytest.mark.parametrize("count", [3, 33])
def test_other_uses_of_a_stack(function, count, device):
    make = lambda: [[whole_numbers([(3, 3)] * count, device) for _ in range(3)]]
    for each in (row_by_row, fb.foreach_map) if count == 3 else (row_by_row,):
        check(
            "eager",
            lambda rows, each=each: each(function, rows),
            make,
            exact=WHOLE_NUMBERS,
            launches=None,
            unfused=None,
        )


def test_a_chain_on_one_large_tensor_gets_a_kernel(device):
    step = lambda x: x.mul_(2).add_(1)
    check("eager", step, lambda: tensors([(1 << 15,)], device))
    check("eager", step, lambda: tensors([(1 << 14,)], device), launches=0, unfused=2)
