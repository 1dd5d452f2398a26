"""Row and column reductions of one value, which share one read, and broadcasts that are read in place."""

import random

import pytest
import torch
from support import assert_same, check, cuda_double, fused, tensors, whole_numbers
from support.exactness import SAME_KERNELS, WHOLE_NUMBERS
from support.reduction_cases import ALONG_AXES, MATRICES

import foreach_backend as fb

SHAPES = [*MATRICES, (700, 384), (33, 260)]


def test_row_and_column_sums_are_one_kernel(way, any_device):
    loop = lambda xs: [(y.sum(0), y.sum(1)) for y in [x * 2 for x in xs]]
    check(way, loop, lambda: [whole_numbers(SHAPES, any_device)], exact=WHOLE_NUMBERS)


def test_their_epilogues_and_a_write_join_them(way, any_device):
    def loop(xs, rows, columns):
        for x, row, column in zip(xs, rows, columns):
            row.add_(x.amax(1, keepdim=True) * 2)
            column.sub_(x.sum(0).abs())
            x.add_(1)

    def make():
        shapes = [(96, 32), (300, 7), (5, 2500)]
        vectors = [(rows, 1) for rows, _ in shapes], [(columns,) for _, columns in shapes]
        return [whole_numbers(each, any_device) for each in (shapes, *vectors)]

    check(way, loop, make, exact=WHOLE_NUMBERS)


@pytest.mark.parametrize("name", ["mean", "norm", "var", "amin", "any"])
def test_each_counts_its_own_axis(any_device, name):
    loop = lambda xs: [[ALONG_AXES[name](x, dim=dim) for dim in (0, 1)] for x in xs]
    check("eager", loop, lambda: [tensors(MATRICES[:6] * 2, any_device)], exact=False)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (6, 4, 3, 4)])
def test_empty_axes_and_several_dimensions(way, any_device, shape):
    loop = lambda xs: [(x.sum(0), x.sum(tuple(range(1, x.dim())))) for x in xs]
    check(way, loop, lambda: [whole_numbers([shape] * 2, any_device)], exact=WHOLE_NUMBERS, launches=None)


def test_a_total_that_is_spread_again_or_odd_memory_keeps_them_apart(way, any_device):
    def loop(xs):
        return [(x - x.sum(1, keepdim=True), x.sum(0), x * x.amax(0), x.t().sum(0), x[:, ::2].sum(0)) for x in xs]

    check(way, loop, lambda: [whole_numbers([(40, 40), (9, 64)] * 2, any_device)], exact=WHOLE_NUMBERS, launches=None)


def test_the_bits_do_not_depend_on_the_thread_count():
    xs, threads = tensors([(3000, 300), (900, 2500)]), torch.get_num_threads()

    def sums(count):
        torch.set_num_threads(count)
        return fb.fuse(lambda: [(x.sum(0), x.sum(1), (x * x[:, :1]).norm()) for x in xs])()

    try:
        assert_same(sums(1), sums(3), exact=SAME_KERNELS)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dims", [(0,), (0, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cuda_reads_columns_once_and_16_bytes_at_a_time(double, dims, dtype):
    xs = [torch.randint(2, (96, 256)).to(dtype) for _ in range(2)]
    check("eager", lambda xs: [x.sum(dim) for x in xs for dim in dims], lambda: [xs], exact=WHOLE_NUMBERS)
    assert double.wide_bytes == sum(x.nbytes for x in xs)


@pytest.mark.parametrize("shape", [(600, 72), (9000, 3), (70, 1100)])
def test_all_blocks_of_a_matrix_merge_its_columns(double, shape):
    """A second launch of the same grid does so. With many bands, several threads share a column."""
    make = lambda: [whole_numbers([shape, (5, 8)], "cpu")]
    check("eager", lambda xs: [(x.sum(0), x.sum(1)) for x in xs], make, exact=WHOLE_NUMBERS)
    assert double.launches == 2 < double.last_grid


def test_a_matrix_of_one_row_shares_the_kernels_of_factored_moments(way):
    """It has the shape of its column totals, but the work on it is not work on those."""

    def loop(ps, xs, row_moments, column_moments):
        for p, x, rows, columns in zip(ps, xs, row_moments, column_moments):
            squares = x * x
            rows.lerp_(squares.mean(-1), 0.2), columns.lerp_(squares.mean(-2), 0.2)
            update = x * (rows / rows.mean(-1, keepdim=True)).rsqrt().unsqueeze(-1) * columns.unsqueeze(-2).rsqrt()
            p.sub_(update / update.norm())

    def make():
        ps, xs = (tensors([(6, 8), (1, 8)] * 2) for _ in range(2))
        return ps, xs, [torch.ones(len(x)) for x in xs], [torch.ones(8) for _ in xs]

    check(way, loop, make, exact=False, launches=4)


@pytest.mark.parametrize("reduces", [False, True])
def test_broadcasts_along_long_rows(way, reduces):
    def loop(xs, rows, columns):
        scaled = [x.mul_(row).add_(column) for x, row, column in zip(xs, rows, columns)]
        return [x.sum() for x in scaled] * reduces

    def make():
        xs = whole_numbers([(70, 384), (9, 5000), (40, 129), (5, 20), (2, 3, 200)], "cpu")
        xs += [x.t() for x in whole_numbers([(300, 150)], "cpu")] + [
            x[:, ::2] for x in whole_numbers([(9, 600)], "cpu")
        ]
        return xs, *(
            whole_numbers(map(shape, xs), "cpu") for shape in (lambda x: (*x.shape[:-1], 1), lambda x: x.shape[-1:])
        )

    check(way, loop, make, exact=WHOLE_NUMBERS)


def test_a_large_mean_costs_a_gpu_s_variance_no_digits(double):
    xs = [x + 1e5 for x in tensors([(300, 200), (7, 9000)])]
    loop = lambda xs: [(x.var(), x.std(0), x.var(1)) for x in xs]
    with cuda_double.rounding_as_on_cuda(), fb.explain() as report:
        got = fused("compile", loop)(xs)
    torch.testing.assert_close(got, loop([x.double() for x in xs]), check_dtype=False, rtol=2e-6, atol=0)
    assert report.unfused_ops == 0


LINES = """
    r.add_(x.sum(1)); c.sub_(y.amax(0)); r.copy_(y.amin(1)); c.add_(x.sum(0)); c.mul_(-1); r.abs_(); y = x + y
    y = x - c; y = y.clamp(max=r[:, None]); x.add_(1); x.sub_(x.amax(1, keepdim=True)); x.copy_(y); c.add_(r.amax())
    r.sub_(y.amax()); out.append(y.sum(0) + c); out.append(x.sum(1) * 2); out.append(x.sum(0, keepdim=True))
    out.append(y.sum(1)[:, None] + x)
"""


@pytest.mark.parametrize("seed", range(6))
def test_drawn_programs_of_rows_and_columns(any_device, seed):
    lines = [line.strip() for line in LINES.strip().replace("\n", ";").split(";")]
    program = "\n".join(random.Random(seed).choices(lines, k=7))

    def loop(*columns):
        scopes = [{"x": x, "y": x * 2, "r": r, "c": c, "out": []} for x, r, c in zip(*columns)]
        return [exec(program, {}, scope) or scope["out"] for scope in scopes]

    def make():
        shapes = [(12, 12), (12, 12), (70, 132), (70, 132)]
        return [
            whole_numbers([shape[part] for shape in shapes], any_device) for part in (slice(2), slice(1), slice(1, 2))
        ]

    assert check("eager", loop, make, exact=WHOLE_NUMBERS, launches=None).launches > 0
