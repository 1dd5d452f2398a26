"""Matrix products of one shape run as one batched call."""

import warnings

import pytest
import torch
from support import assert_same, check, fell_back, has_reason, lists, row_by_row, tensors, whole_numbers
from support.exactness import WHOLE_NUMBERS, Inexact

import foreach_backend as fb
from foreach_backend import reasons
from foreach_backend.compat import registrations

SHAPES = [(16, 40), (7, 7), (16, 40), (7, 7), (16, 40)]


def whole_lists(count, shapes, device, dtype=torch.float32):
    return lambda: [whole_numbers(shapes, device, dtype) for _ in range(count)]


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a @ b.T,
        lambda a, b: torch.mm(a.t(), b),
        lambda a, b: torch.matmul(a[:, ::2], b[:, ::2].mT),
        lambda a, b: torch.addmm(a[0, :1], a, b.T, beta=2, alpha=0.5),
        lambda a, b: torch.bmm(a.expand(2, -1, -1), b.T.expand(2, -1, -1)),
        lambda a, b: a[None] @ b.T[None],
        lambda a, b: torch.baddbmm(a[:, :1], a[None], b.T[None], beta=0),
    ],
)
def test_one_call_for_each_shape(way, device, product):
    check(
        way,
        lambda xs, ys: [product(x, y) for x, y in zip(xs, ys)],
        whole_lists(2, SHAPES, device),
        exact=WHOLE_NUMBERS,
        launches=2,
    )


def test_a_product_in_place(way, device):
    def loop(totals, xs):
        for total, x in zip(totals, xs):
            total.mul_(2).addmm_(x, x.T, alpha=3)

    check(
        way,
        loop,
        lambda: [whole_numbers(own, device) for own in ([(s[0],) * 2 for s in SHAPES], SHAPES)],
        exact=WHOLE_NUMBERS,
        launches=3,
    )


@pytest.mark.parametrize("factor", ["alpha", "beta"])
def test_a_factor_of_zero_hides_nans(way, device, factor):
    def make():
        nans, numbers = [torch.full((5, 5), torch.nan, device=device)] * 3, whole_numbers([(5, 5)] * 3, device)
        return (numbers, nans) if factor == "alpha" else (nans, numbers)

    check(
        way,
        lambda cs, xs: [torch.addmm(c, x, x, **{factor: 0}) for c, x in zip(cs, xs)],
        make,
        exact=WHOLE_NUMBERS,
        launches=None,
    )


def test_products_into_given_tensors_are_batched_in_a_block(device):
    def loop(xs, outs):
        for x, out in zip(xs, outs):
            torch.addmm(x, torch.mm(x, x, out=torch.empty_like(x)), x, beta=2, out=out)

    check("eager", loop, whole_lists(2, [(6, 6)] * 4, device), exact=WHOLE_NUMBERS, launches=2)


def with_buffers(x):
    square, other = x.new_empty(len(x), len(x)).fill_(torch.nan), torch.empty_like(x)
    for _ in range(2):
        torch.addmm(square, x, x.T, beta=0, alpha=2, out=square)
        square.addmm_(x, x.T)
        x, other = torch.addmm(x, square.sign(), x, out=other), x
    return x, square


@pytest.mark.parametrize("each", [fb.fuse()(row_by_row), fb.foreach_map], ids=["block", "map"])
def test_buffers_that_are_used_again(device, each):
    def run(each, copies):
        torch.manual_seed(0)
        with fb.explain() as report:
            results = each(lambda x: with_buffers(x.sign()), whole_numbers([(6, 9), (4, 4)] * copies, device))
        return results, [[x._version for x in row] for row in results], report

    *got, report = run(each, 9)
    assert_same(got, list(run(row_by_row, 9)[:2]), WHOLE_NUMBERS)
    assert report.launches == run(each, 3)[2].launches and not report.unfused_ops, str(report)


@pytest.mark.parametrize("each", [fb.fuse()(row_by_row), fb.foreach_map], ids=["block", "map"])
def test_a_buffer_that_others_can_see_keeps_its_memory(each):
    def square(x, kept):
        own = torch.empty_like(x)
        view = own.view(-1)
        torch.mm(x, x, out=own)
        torch.addmm(kept, x, x, out=kept)
        return view

    xs, kept = whole_lists(2, [(5, 5)] * 6, "cpu")()
    want, addresses = [(x @ x, y + x @ x) for x, y in zip(xs, kept)], [y.data_ptr() for y in kept]
    got = [(view.view(5, 5), y) for view, y in zip(each(square, xs, kept), kept)]
    assert_same(got, want, WHOLE_NUMBERS)
    assert [y.data_ptr() for y in kept] == addresses


OUTER_PRODUCTS = {
    "matrices": lambda x: x[:, :1] @ x[:1],
    "transposes": lambda x: torch.mm(x[:1].T, x[:, :1].T),
    "batches": lambda x: x.view(len(x), -1, 1) @ x.view(len(x), 1, -1),
}


@pytest.mark.parametrize("name", OUTER_PRODUCTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_outer_product_is_part_of_a_kernel(way, device, name, dtype):
    check(way, lambda xs: [OUTER_PRODUCTS[name](x).abs() for x in xs], lists(1, SHAPES, device, dtype))


def test_products_with_other_sizes_of_one_keep_their_strides(way, device):
    def loop(xs):
        vectors = [(x[:1].T @ x[:1, :1], x[:1, :1] @ x[:, :1].T) for x in xs]
        return vectors, [x.T[:, :, None] @ x.T[:, None] for x in xs]

    check(way, loop, whole_lists(1, SHAPES, device), exact=WHOLE_NUMBERS, launches=None)


def newton_schulz(x):
    x = x / (x.norm() + 1e-7)
    for _ in range(3):
        x = 1.5 * x - 0.5 * (x @ x.T) @ x
    return x


def test_the_work_between_products_fuses(way, any_device):
    loop = lambda ps, gs: [p.sub_(newton_schulz(g)) for p, g in zip(ps, gs)]
    assert check(way, loop, lists(2, SHAPES * 3, any_device), exact=False, launches=None).launches <= 20


def test_products_under_foreach_map(device):
    xs = tensors(SHAPES, device)
    with fb.explain() as report:
        assert_same(fb.foreach_map(newton_schulz, xs), [newton_schulz(x) for x in xs], exact=False)
    assert report.unfused_ops == 0 < report.launches <= 20, str(report)


def test_a_product_into_a_given_tensor_under_foreach_map(device):
    xs, outs = whole_lists(2, [(6, 6)] * 4, device)()
    with fb.explain() as report:
        fb.foreach_map(lambda x, out: torch.mm(x, x, out=out), xs, outs)
    assert_same(outs, [x @ x for x in xs], exact=WHOLE_NUMBERS)
    assert (report.launches, report.unfused_ops) == (1, 0), str(report)


def test_a_large_or_lone_product_keeps_its_bits(way):
    check(way, lambda xs: [x @ x for x in xs], lists(1, [(200, 200)] * 2), launches=0, unfused=2)
    check(way, lambda xs: [x @ x for x in xs], lists(1, [(20, 20), (9, 9)]), exact=Inexact.PRODUCTS, launches=2)


def test_autocast_is_that_of_the_call(way, device):
    def loop(xs):
        with torch.autocast(device, torch.bfloat16):
            narrow = [x @ x.T for x in xs]
        return narrow, [x @ x.T for x in xs]

    check(
        way,
        loop,
        lambda: [[x.sign() for x in tensors(SHAPES, device)]],
        exact=WHOLE_NUMBERS,
        launches=None,
        unfused=None,
    )


@pytest.mark.parametrize("each", [fb.fuse()(row_by_row), fb.foreach_map], ids=["block", "map"])
@pytest.mark.parametrize("size", [32, 128])
def test_a_product_keeps_the_precision_of_its_call(each, size, monkeypatch):
    matmul, seen = torch.backends.mkldnn.matmul, []

    def function(x):
        matmul.fp32_precision = "bf16"
        coarse = x @ x
        matmul.fp32_precision = "none"
        return coarse, x.T @ x

    def observe(op):
        """The settings are the process's, so a kernel that stands in for torch's can see them."""
        return lambda a, b, out=None: seen.append(matmul.fp32_precision) or op(a, b, out)

    monkeypatch.setattr(registrations, "overridden_operators", tuple)  # or no product would be recorded
    xs = whole_numbers([(size, size)] * 4, "cpu")
    want = row_by_row(function, xs)
    product = lambda a, b, out: (
        (a[..., None] * b[..., None, :, :]).sum(-2) if out is None else out.copy_(product(a, b, None))
    )
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(), fb.explain() as report:
        warnings.simplefilter("ignore")
        for name in ("mm", "bmm.out"):
            library.impl(name, observe(product), "CPU")
        got = each(function, xs)
    assert_same(got, want, exact=WHOLE_NUMBERS)
    assert seen.count("bf16") == seen.count("none") == (1 if size == 32 else 4) and matmul.fp32_precision == "none"
    assert not has_reason(report, reasons.EARLY) and not fell_back(report), str(report)


def test_a_precision_that_is_left_changed_drops_the_record():
    def function(x):
        square = x @ x
        torch.set_float32_matmul_precision("high")
        return square

    xs, before = whole_numbers([(4, 4)] * 4, "cpu"), torch.get_float32_matmul_precision()
    try:
        with fb.explain() as report:
            assert_same(fb.foreach_map(function, xs), [x @ x for x in xs], exact=WHOLE_NUMBERS)
        assert fell_back(report) and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision(before)


def test_sizes_that_do_not_match_raise_at_their_line():
    with fb.fuse(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(2, 3) @ torch.ones(2, 3)
