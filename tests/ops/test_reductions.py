"""Reductions of each tensor, and across the list."""

import math

import pytest
import torch
from support import RAGGED, assert_same, check, fused, lists, tensors
from support.exactness import SAME_KERNELS, Inexact
from support.reduction_cases import REDUCTIONS, reduce_all

import foreach_backend as fb
from foreach_backend.backends import kernels
from foreach_backend.ops import OPS, ShapeRule

SHAPES = [(3,), (85,), (20001,), (2,)]


def test_every_reduction_has_a_case():
    assert {name for name, op_def in OPS.items() if op_def.shape in (ShapeRule.REDUCE, ShapeRule.DOT)} == set(
        REDUCTIONS
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_reductions_are_as_close_to_the_truth_as_the_dtype_allows(any_device, dtype):
    xs = [x + 1 for x in tensors(SHAPES, any_device, dtype)]
    with fb.explain() as report:
        got = torch.utils._pytree.tree_leaves(fb.fuse()(reduce_all)(xs))
    eager, truth = (torch.utils._pytree.tree_leaves(reduce_all(inputs)) for inputs in (xs, [x.double() for x in xs]))
    for ours, theirs, exact in zip(got, eager, truth, strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(ours.double(), exact.double(), rtol=max(2 * torch.finfo(dtype).eps, 1e-14), atol=0)
    assert report.unfused_ops == 0 and report.launches <= 5, str(report)


def test_reductions_when_compiled(device):
    check(
        "compile",
        reduce_all,
        lambda: [[x + 1 for x in tensors(SHAPES, device, torch.float64)]],
        exact=False,
        launches=None,
    )


def test_non_finite_values_and_empty_tensors(way, any_device):
    def make():
        xs = tensors([(9001,)] * 4 + [(0,)], any_device)
        xs[0].fill_(-math.inf)
        xs[1][0], xs[2][-1], xs[3][5000] = math.nan, math.nan, math.inf
        return [xs]

    exact = Inexact.SUMS | Inexact.DEVIATIONS  # each of them is zero, infinite or NaN
    check(
        way,
        lambda xs: [(x.sum(), x.norm(), x.mean(), x.isnan().any(), x.isfinite().all()) for x in xs],
        make,
        exact=exact,
    )
    check(way, lambda xs: [(x.max(), x.min(), x.var(), x.norm(math.inf)) for x in xs[:4]], make, exact=exact)


def test_integers_and_bools(way, any_device):
    make = lambda: [[torch.randint(-128, 128, shape, dtype=torch.int8, device=any_device) for shape in SHAPES]]
    check(way, lambda xs: [(x.sum(), x.max(), x.min(), (x > 0).sum(), (x > 126).max()) for x in xs], make)


def test_the_bits_do_not_depend_on_the_thread_count():
    xs, before = tensors([(300001,), (77,), (50000,)]), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 3, 7):
            torch.set_num_threads(threads)
            with fb.explain() as report, fb.fuse():
                results.append([(x.double().sum(), x.var()) for x in xs])
            assert report.launches == 1
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        assert_same(result, results[0], exact=SAME_KERNELS)


def test_a_trust_ratio_takes_two_passes(way, any_device):
    def lamb(ps, gs, ms):
        for p, g, m in zip(ps, gs, ms):
            m.lerp_(g, 0.1)
            update = m + 0.01 * p
            a, b = p.norm(), update.norm()
            p.sub_(update * torch.where(b > 0, a / b, 1.0), alpha=0.01)

    check(way, lamb, lists(3, device=any_device), exact=False, launches=2)


def clip_by_stack(gs):
    return torch.stack([g.norm() for g in gs]).norm()


def clip_by_running_sum(gs):
    total = torch.zeros((), device=gs[0].device)
    for g in gs:
        total += g.pow(2).sum()
    return total.sqrt()


def clip_by_builtin_sum(gs):
    return sum(g.norm() ** 2 for g in gs) ** 0.5


@pytest.mark.parametrize("total_norm", [clip_by_stack, clip_by_running_sum, clip_by_builtin_sum])
def test_clipping_fuses_into_the_step(way, any_device, total_norm):
    def loop(ps, gs):
        scale = (1.0 / (total_norm(gs) + 1e-6)).clamp(max=1.0)
        for p, g in zip(ps, gs):
            p.sub_(g.mul_(scale), alpha=0.5)

    check(way, loop, lists(2, RAGGED * 2, any_device), exact=False, launches=3)


@pytest.mark.parametrize("foreach", [False, True])
def test_clip_grad_norm(way, device, foreach):
    def make():
        ps = [torch.nn.Parameter(p) for p in tensors(RAGGED * 2, device)]
        for p in ps:
            p.grad = torch.randn_like(p)
        return ps, [p.grad for p in ps]

    check(way, lambda ps, _: torch.nn.utils.clip_grad_norm_(ps, 1.0, foreach=foreach), make, exact=False, launches=3)


def test_clipping_builds_nothing_for_another_count(device):
    fb.fuse()(clip_by_running_sum)(tensors([(4,)] * 10, device))
    gs = tensors([(4,)] * 700, device, torch.float32)
    with fb.explain() as report:
        assert_same(fused("eager", clip_by_running_sum)(gs), clip_by_running_sum(gs), exact=False)
    assert (report.launches, report.kernels_built) == (2, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64], ids=str)
def test_the_norm_of_one_element_is_its_magnitude(way, dtype, any_device):
    huge = torch.finfo(dtype).max / 4

    def make():
        return [[torch.tensor(x, dtype=dtype, device=any_device) for x in ([1 / huge], [[-huge]], huge, [3, -4])]]

    check(way, lambda gs: [g.norm() for g in gs], make, exact=Inexact.SUMS | Inexact.FUNCTIONS, launches=None)


@pytest.mark.parametrize("shape", [(), (0,), (70_000,)], ids=str)
def test_a_0_dim_write_beside_a_reduction_that_nothing_uses(way, any_device, shape):
    def loop(xs, counts):
        for x, count in zip(xs, counts):
            x.mul_(count).sum() * count
            count.add_(1)

    check(
        way,
        loop,
        lambda: [tensors([shape] * 3, any_device), tensors([()] * 3, any_device)],
        exact=Inexact.SUMS,
        launches=None,
    )


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x, number: x.norm(number),
        lambda x, number: torch.linalg.vector_norm(x, -number, dim=0),
        lambda x, number: torch._foreach_norm([x], number)[0],
        lambda x, number: x.var(correction=number),
        lambda x, number: torch.std(x, 0, correction=2 * number),
    ],
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_a_changing_number_needs_no_new_kernel(way, any_device, reduce, monkeypatch):
    asked = []
    monkeypatch.setattr(
        kernels, "_find", lambda request, find=kernels._find: asked.append(request.body) or find(request)
    )
    for number in (1.25, 2.5, 3):
        torch.compiler.reset()
        loop = lambda xs, number=number: [reduce(x, number) for x in xs]
        check(way, loop, lists(1, [(5, 3), (6, 4), (7, 2)], any_device), exact=False)
    assert len(set(asked)) <= 1
