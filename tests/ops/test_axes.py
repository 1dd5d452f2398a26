"""Reductions over some dimensions, broadcasts, views of temporaries and blocks."""

import itertools
import math

import pytest
import torch
from support import assert_same, check, fused, lists, tensors, whole_numbers
from support.exactness import SAME_KERNELS, WHOLE_NUMBERS
from support.reduction_cases import ALONG_AXES, MATRICES

import foreach_backend as fb


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_reduction_is_as_close_to_the_truth_as_eager(any_device, dtype):
    def loop(xs):
        return [[reduce(x, dim=dim) for reduce in ALONG_AXES.values()] for x in xs for dim in (0, 1)]

    xs = [x + 1 for x in tensors(MATRICES[:8], any_device, dtype)]
    with fb.explain() as report:
        got = fb.fuse()(loop)(xs)
    assert report.unfused_ops == 0, str(report)
    flat = itertools.chain.from_iterable
    for ours, eager, truth in zip(flat(got), flat(loop(xs)), flat(loop([x.double() for x in xs])), strict=True):
        assert (ours.dtype, ours.shape, ours.stride()) == (eager.dtype, eager.shape, eager.stride())
        error, eager_error = ((x.double() - truth.double()).abs().max() for x in (ours, eager))
        assert error <= max(eager_error, 4 * torch.finfo(dtype).eps * truth.double().abs().max())


def test_float64_sums_are_within_an_ulp(any_device):
    xs = tensors([(40, 700), (3, 5000)], any_device, torch.float64)
    for dim in (0, 1):
        with fb.fuse():
            totals = [x.sum(dim) for x in xs]
        for x, total in zip(xs, totals):
            truth = x.new_tensor([math.fsum(line) for line in x.movedim(dim, 1).tolist()])
            torch.testing.assert_close(total, truth, rtol=2**-52, atol=0)


@pytest.mark.parametrize("keepdim", [False, True])
def test_any_dimensions_of_any_layout_share_a_launch(way, any_device, keepdim):
    choices = [dims for count in (1, 2, 3) for dims in itertools.combinations(range(4), count)]

    def make():
        xs = whole_numbers([(3, 18, 4, 17)] * 3, any_device)
        return [[xs[0], xs[1].contiguous(memory_format=torch.channels_last), xs[2][:, ::2].transpose(0, 3)]]

    check(
        way,
        lambda xs: [(x * 2).sum(dims, keepdim=keepdim) for x in xs for dims in choices[:7]],
        make,
        exact=WHOLE_NUMBERS,
    )
    check(
        way,
        lambda xs: [(x * 2).sum(dims, keepdim=keepdim) for x in xs for dims in choices[7:]],
        make,
        exact=WHOLE_NUMBERS,
    )


@pytest.mark.parametrize("dim", [0, -1])
def test_tall_wide_and_empty_shapes(way, any_device, dim):
    def make():
        shapes = [*MATRICES, (0, 4), (4, 0), (0, 0), (150_000, 2), (2, 150_000)]
        return [whole_numbers(own, any_device) for own in (shapes, [s[:1] if dim else s[1:] for s in shapes])]

    check(way, lambda xs, totals: [total.add_(x.sum(dim)) for x, total in zip(xs, totals)], make, exact=WHOLE_NUMBERS)


@pytest.mark.parametrize("dim", [0, 1])
def test_non_finite_values_reach_only_their_own_row(way, any_device, dim):
    def make():
        xs = whole_numbers([(6, 40), (6, 3)], any_device)
        for x in xs:
            x[0, 1], x[1, 2], x[2], x[3, -1] = math.nan, math.inf, -math.inf, -math.nan
        return [xs]

    check(way, lambda xs: [(x.amax(dim), x.amin(dim), x.sum(dim)) for x in xs], make, exact=WHOLE_NUMBERS)


def test_integers_and_bools(way, any_device):
    make = lambda: [whole_numbers([(5, 70), (33, 2, 3)], any_device, torch.int8)]
    check(way, lambda xs: [(x.sum(1), x.amax(1), (x > 0).sum(1), (x > 8).any(1)) for x in xs], make)


def test_the_bits_do_not_depend_on_the_thread_count():
    xs, before = tensors([(300, 1001), (3, 200_001), (200_001, 3), (50, 7, 300)]), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            with fb.explain() as report, fb.fuse():
                results.append([(x.sum(dim), x.var(dim)) for x in xs for dim in (-1, -2)])
            assert report.launches == 2  # short rows of matrices are reduced together with their columns
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_same(result, results[0], exact=SAME_KERNELS)


@pytest.mark.parametrize(
    "centre",
    [
        lambda x: x.amax(1, keepdim=True),
        lambda x: x.amax(1).unsqueeze(1),
        lambda x: (x.amax(1) + 1)[:, None],
        lambda x: x.amax(0),
    ],
    ids=["keepdim", "unsqueeze", "index", "columns"],
)
def test_a_short_row_is_reduced_and_used_again_in_one_kernel(way, any_device, centre):
    def loop(xs):
        for x in xs:
            x.sub_(centre(x))
            x.mul_(centre(x.abs()))

    check(way, loop, lambda: [whole_numbers([(5, 9), (40, 700), (300, 32), (2, 5000)], any_device)])


def test_a_long_row_takes_a_second_launch(way, any_device):
    make = lambda: [whole_numbers([(2, 40_000)] * 2, any_device)]
    check(way, lambda xs: [x.sub_(x.amax(1, keepdim=True)) for x in xs], make, launches=2)


def test_a_result_that_is_broadcast_across_the_rows_is_not_taken_for_their_own(way, any_device):
    make = lambda: [whole_numbers([(6, 6), (40, 40)], any_device)]
    check(way, lambda xs: [x.sub_(x.sum(1)) for x in xs], make, exact=WHOLE_NUMBERS, launches=2)
    check(way, lambda xs: [x.sub_(x.sum(0)[:, None]) for x in xs], make, exact=WHOLE_NUMBERS, launches=2)
    check(way, lambda xs: [x.sum(0) * x.sum(1) for x in xs], make, exact=WHOLE_NUMBERS, launches=None)
    check(way, lambda xs: [x - x.sum(0) - x.sum(1, keepdim=True) for x in xs], make, exact=WHOLE_NUMBERS, launches=None)


VIEWS = {
    "view": lambda t: t.view(-1, 4).mul(3).view(t.shape),
    "reshape": lambda t: t.reshape(2, -1).add(1).reshape_as(t),
    "flatten": lambda t: t.flatten().neg().view_as(t),
    "unsqueeze": lambda t: t.unsqueeze(1).abs().squeeze(1),
    "transpose": lambda t: t.t().mul(3).t(),
    "dtype": lambda t: (t.view(torch.int32).flatten() & -65536).view_as(t).view(torch.float32),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_a_temporary_forces_no_store(way, any_device, name):
    def loop(ps, gs):
        for p, g in zip(ps, gs):
            p.add_(VIEWS[name](g * 2))

    check(way, loop, lists(2, [(6, 4), (3, 8), (100, 52)], any_device))


def test_a_transposed_or_expanded_temporary_meets_another_layout(way, any_device):
    def transposed(ps, gs):
        for p, g in zip(ps, gs):
            p.add_((g * 2).t())

    def expanded(ps, scales):
        for p, scale in zip(ps, scales):
            p.copy_((scale + 1).unsqueeze(1).expand_as(p))

    check(way, transposed, lambda: [tensors([(3, 5), (9, 9)], any_device), tensors([(5, 3), (9, 9)], any_device)])
    check(way, expanded, lambda: [tensors([(3, 5), (9, 9)], any_device), tensors([(3,), (9,)], any_device)])
    check(way, lambda ps: [p.add_((p * 2).t()) for p in ps], lists(1, [(9, 9), (70, 70)], any_device), launches=2)


@pytest.mark.parametrize(
    "use",
    [
        lambda t, x: t.expand(3, 4, 6).index_select(0, x[:2, 0].long() * 0),
        lambda t, x: t.expand(3, 4, 6).flip(0),
        lambda t, x: torch.bmm(t.expand(3, 4, 6), x.t().expand(3, 6, 4)),
        lambda t, x: torch.addmm(t.expand(3, 4, 6)[0], x[:, :4], x),
        lambda t, x: (wide := t.expand(3, 4, 6) * (x / 3).sign(), t.expand(3, 4, 6) * wide.amax()),
    ],
    ids=["index_select", "flip", "bmm", "addmm", "two passes"],
)
def test_an_expanded_temporary_that_is_needed_in_memory(way, any_device, use):
    make = lambda: [whole_numbers([(4, 6)] * 3, any_device)]
    check(way, lambda xs: [use(x * 2, x) for x in xs], make, exact=WHOLE_NUMBERS, launches=None, unfused=None)


def test_views_that_are_kept_share_their_temporary(way, device):
    def loop(gs):
        return [(t := g * 2, t.view(-1).add_(1), t.t(), t[1:]) for g in gs]

    check(way, loop, lists(1, [(3, 4), (5, 2)], device), launches=None)
    whole, flat, *_ = fused(way, loop)(tensors([(3, 4), (5, 2)], device))[0]
    assert whole.data_ptr() == flat.data_ptr()


def test_an_outer_product_is_one_launch(way, any_device):
    def loop(ps, rows, columns):
        for p, row, column in zip(ps, rows, columns):
            p.sub_((row + 1)[:, None] * (column * 2)[None, :])

    shapes = [(3, 5), (64, 200), (9, 4100)]
    check(way, loop, lambda: [tensors(own, any_device) for own in (shapes, *zip(*[(s[:1], s[1:]) for s in shapes]))])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_blocks_are_dequantised_stepped_and_quantised_in_one_launch(way, any_device, dtype):
    def loop(ps, gs, codes, scales):
        for p, g, code, scale in zip(ps, gs, codes, scales):
            m = (code.float() * scale).view_as(p).mul_(0.5).add_(g)
            p.sub_(m, alpha=0.25)
            blocks = m.view(-1, 32)
            scale.copy_(blocks.abs().amax(1, keepdim=True) * 0.0078125)
            code.copy_(blocks / scale)

    def make():
        shapes = [(3, 320), (4, 24), (8, 4, 3, 8), (6400,)]
        counts = [math.prod(shape) // 32 for shape in shapes]
        codes = whole_numbers([(n, 32) for n in counts], any_device, dtype)
        return *lists(2, shapes, any_device)(), codes, tensors([(n, 1) for n in counts], any_device)

    check(way, loop, make)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_casts_give_torch_s_bits(any_device, dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    values = [
        x.to(any_device) for x in (halves, halves.nextafter(halves * 2), halves.nextafter(halves / 2), halves * 1e9)
    ]
    codes = [torch.arange(256, dtype=torch.uint8, device=any_device).view(dtype) for _ in range(2)]
    loop = lambda: ([x.to(dtype) for x in values], [x.float() for x in codes])
    with fb.explain() as report:
        narrow, wide = fb.fuse()(loop)()
    assert report.unfused_ops == 0
    want_narrow, want_wide = loop()
    assert_same([x.view(torch.uint8) for x in narrow], [x.view(torch.uint8) for x in want_narrow])
    assert_same(wide, want_wide)


def adafactor(p, g, row, column):
    squares = g * g + 1e-30
    row.mul_(0.8).add_(squares.mean(-1), alpha=0.2)
    column.lerp_(squares.mean(-2), 0.2)
    update = g * (row / row.mean(-1, keepdim=True)).rsqrt().unsqueeze(-1) * column.unsqueeze(-2).rsqrt()
    p.sub_(update / update.norm().clamp(min=1), alpha=0.01)


def adafactor_inputs(device, shapes=((9, 32), (3, 4, 5), (2, 3, 7, 6), (70, 3)) * 2):
    factors = ([s[:-1] for s in shapes], [s[:-2] + s[-1:] for s in shapes])
    return lambda: [*lists(2, shapes, device)(), *([x.abs() for x in tensors(own, device)] for own in factors)]


def test_tensors_of_different_ranks_share_launches(way, any_device):
    loop = lambda *columns: [adafactor(*row) for row in zip(*columns)]
    check(
        way, loop, adafactor_inputs(any_device), exact=False, launches=8
    )  # 4 for the matrices, and 4 more for the other ranks


def test_rows_under_foreach_map(any_device):
    torch.manual_seed(0)
    want = adafactor_inputs(any_device)()
    for row in zip(*want):
        adafactor(*row)
    torch.manual_seed(0)
    got = adafactor_inputs(any_device)()
    with fb.explain() as report:
        fb.foreach_map(adafactor, *got)
    assert_same(got, want, exact=False)
    assert (report.launches, report.unfused_ops) == (8, 0), str(report)


def test_sizes_that_vary_when_compiled(device):
    loop = lambda *columns: [(adafactor(*row), (row[1] * 2).view(-1), row[1].sum(0)) for row in zip(*columns)]
    compiled = fused("compile", loop, dynamic=True)
    for shapes in ([(9, 32), (5, 4)], [(11, 3), (6, 70)]):
        torch.manual_seed(0)
        want = loop(*(expected := adafactor_inputs(device, shapes)()))
        torch.manual_seed(0)
        with fb.explain() as report:
            got = compiled(*(inputs := adafactor_inputs(device, shapes)()))
        assert_same((got, inputs), (want, expected), exact=False)
        assert report.unfused_ops == 0 < report.launches, str(report)


def test_row_state_that_a_later_stage_spreads_when_sizes_vary(device):
    def loop(ps, states):
        for p, state in zip(ps, states):
            state.add_((p * p).sum(1, keepdim=True))
            p.sub_(state * state.amax())

    make = lambda: [whole_numbers(own, device) for own in ([(5, 7), (9, 3)], [(5, 1), (9, 1)])]
    check("compile", loop, make, exact=WHOLE_NUMBERS, launches=None, dynamic=True)


def test_more_dimensions_than_aten_s_kernels_take(way):
    check(way, lambda xs: [x.sum(-1) for x in xs], lists(1, [(1,) * 34 + (2,)] * 2), launches=0, unfused=2)


def test_new_sizes_need_no_new_plan(device):
    step = fb.fuse()(lambda *columns: [adafactor(*row) for row in zip(*columns)])
    step(*adafactor_inputs(device, [(9, 32), (5, 4)])())
    with fb.explain() as report:
        step(*adafactor_inputs(device, [(11, 3), (6, 70), (2, 8)])())
    assert report.launches == 4 and "planning 0.0 ms" in str(report), str(report)


@pytest.mark.parametrize("call", [lambda x: x.sum(2), lambda x: x.sum((0, -2)), lambda x: x[:, :0].amax(1)])
def test_torch_s_own_errors_come_at_their_line(call):
    x = torch.ones(3, 4)
    with pytest.raises((IndexError, RuntimeError)) as plain:
        call(x)
    with fb.fuse(), pytest.raises(plain.type) as ours:
        call(x)
    assert str(ours.value) == str(plain.value)


def test_whole_rows_move_16_bytes_at_a_time_on_cuda(double):
    make = lambda: [whole_numbers([(64, 384), (512, 32)], "cpu")]
    check("eager", lambda xs: [x.sub_(x.sum(1, keepdim=True)) for x in xs], make, exact=WHOLE_NUMBERS, launches=None)
    assert double.narrow_bytes == 0 < double.wide_bytes


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(4, 1, 3).permute(2, 1, 0),
        lambda: torch.randn(1, 4).t(),
        lambda: torch.randn(4, 1).t(),
        lambda: torch.randn(2, 3, 4, 1).permute(0, 3, 1, 2),
    ],
)
def test_strides_of_size_one_dimensions_after_a_view(way, make):
    views = (lambda t: t.view(t.shape), lambda t: t.reshape_as(t), lambda t: t.reshape(-1).view(t.shape))
    loop = lambda xs: [(view(x) * 3, view(x * 2).clone(), view(x * 2) + x) for x in xs for view in views]
    assert check(way, loop, lambda: [[make(), make()]], launches=None, unfused=None).launches > 0


def test_a_returned_temporary_counts_its_writes(way):
    def loop(xs):
        made = [(x * 2).add_(1).mul_(3) for x in xs]
        return made, [(x + 1).view(-1).neg_() for x in xs], [y.div_(y.amax()) for y in made]

    check(way, loop, lists(1, [(3, 2), (5, 4)]), launches=None)
