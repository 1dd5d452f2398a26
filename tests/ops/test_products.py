"""Matrix products of one shape run as one batched call."""

import pytest
import torch
from support import assert_same, check, lists, tensors, whole_numbers

import foreach_backend as fb

SHAPES = [(16, 40), (7, 7), (16, 40), (7, 7), (16, 40)]


def exact(count, shapes, device, dtype=torch.float32):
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
    check(way, lambda xs, ys: [product(x, y) for x, y in zip(xs, ys)], exact(2, SHAPES, device), launches=2)


def test_a_product_in_place(way, device):
    def loop(totals, xs):
        for total, x in zip(totals, xs):
            total.mul_(2).addmm_(x, x.T, alpha=3)

    check(
        way, loop, lambda: [whole_numbers(own, device) for own in ([(s[0],) * 2 for s in SHAPES], SHAPES)], launches=3
    )


@pytest.mark.parametrize("factor", ["alpha", "beta"])
def test_a_factor_of_zero_hides_nans(way, device, factor):
    def make():
        nans, numbers = [torch.full((5, 5), torch.nan, device=device)] * 3, whole_numbers([(5, 5)] * 3, device)
        return (numbers, nans) if factor == "alpha" else (nans, numbers)

    check(way, lambda cs, xs: [torch.addmm(c, x, x, **{factor: 0}) for c, x in zip(cs, xs)], make, launches=None)


def test_products_into_given_tensors_are_batched_in_a_block(device):
    def loop(xs, outs):
        for x, out in zip(xs, outs):
            torch.addmm(x, torch.mm(x, x, out=torch.empty_like(x)), x, beta=2, out=out)

    check("eager", loop, exact(2, [(6, 6)] * 4, device), launches=4)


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
    xs, outs = exact(2, [(6, 6)] * 4, device)()
    with fb.explain() as report:
        fb.foreach_map(lambda x, out: torch.mm(x, x, out=out), xs, outs)
    assert_same(outs, [x @ x for x in xs])
    assert (report.launches, report.unfused_ops) == (2, 0), str(report)


def test_a_large_or_lone_product_keeps_its_bits(way):
    check(way, lambda xs: [x @ x for x in xs], lists(1, [(200, 200)] * 2), launches=0, unfused=2)
    check(way, lambda xs: [x @ x for x in xs], lists(1, [(20, 20), (9, 9)]), launches=2)


def test_autocast_is_that_of_the_call(way, device):
    def loop(xs):
        with torch.autocast(device, torch.bfloat16):
            narrow = [x @ x.T for x in xs]
        return narrow, [x @ x.T for x in xs]

    check(way, loop, lambda: [[x.sign() for x in tensors(SHAPES, device)]], launches=None, unfused=None)


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_float32_matmul_precision(torch.get_float32_matmul_precision()),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", torch.backends.cuda.matmul.allow_tf32),
        lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", torch.backends.mkldnn.matmul.fp32_precision),
    ],
)
def test_pending_products_run_before_their_precision_changes(change):
    xs = tensors([(7, 7)] * 3)
    with fb.explain() as report, fb.fuse():
        products = [x @ x for x in xs]
        assert report.launches == 0
        change()
        assert report.launches == 1
    assert_same(products, [x @ x for x in xs], exact=False)


def test_sizes_that_do_not_match_raise_at_their_line():
    with fb.fuse(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.ones(2, 3) @ torch.ones(2, 3)
