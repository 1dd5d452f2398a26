"""The recorder on long lists: foreach calls as one record, plans that ignore the count, and blocks that rest."""

import random
from unittest import mock

import pytest
import torch
from support import assert_same, check, lists, tensors

import foreach_backend as fb
from foreach_backend.frontends.eager import planner


def _then_item_by_item(ps, gs):
    scaled = torch._foreach_mul(gs, 2)
    torch._foreach_add_(ps, scaled)
    return [p.mul_(s) for p, s in zip(ps, scaled)]


def _other_order(ps, gs):
    torch._foreach_add_(ps, gs, alpha=0.5)
    torch._foreach_mul_(ps[::-1], gs[::-1])
    torch._foreach_neg_(ps[1:4])


def _listed_twice(ps, gs):
    torch._foreach_add_(ps + ps, gs + gs)


def _numbers_and_a_tensor(ps, gs):
    torch._foreach_addcdiv_(ps, gs, torch._foreach_add(torch._foreach_abs(gs), 1), [0.1 * at for at in range(len(ps))])
    torch._foreach_mul_(ps, torch.tensor(0.5))


def _one_is_read_midway(ps, gs):
    torch._foreach_sub_(ps, gs)
    seen = ps[2].tolist()
    return seen, torch._foreach_maximum(ps, gs)


@pytest.mark.parametrize(
    "loop", [_then_item_by_item, _other_order, _listed_twice, _numbers_and_a_tensor, _one_is_read_midway]
)
def test_foreach_calls(loop, any_device):
    if loop is _listed_twice and any_device == "cuda":
        pytest.skip("ATen's own kernel races")
    assert check("eager", loop, lists(2, device=any_device), launches=None).launches > 0


@pytest.mark.parametrize("total", [lambda norms: torch.stack(norms).amax(), sum], ids=["stack", "sum"])
def test_a_changing_subset_is_planned_once(total):
    def clip(gs):
        scale = 1 / (1 + total([g.abs().max() for g in gs]))
        for g in gs:
            g.mul_(scale)

    gs, choose = tensors([(3,), (4, 2)] * 60), random.Random(0)
    want = [g.clone() for g in gs]
    with mock.patch.object(planner, "plan_component", wraps=planner.plan_component) as plan:
        for step in range(8):
            chosen = choose.sample(range(len(gs)), 40 + 9 * step)
            plan.reset_mock()
            with fb.explain() as report, fb.fuse():
                clip([gs[at] for at in chosen])
            clip([want[at] for at in chosen])
            assert step < 2 or (plan.call_count == 0 and 1 <= report.launches <= 5), str(report)
    assert_same(gs, want)


def test_views_of_one_buffer_fuse_if_they_are_apart_and_keep_their_order_if_not():
    def loop(matrix):
        for row in matrix:
            row.mul_(2)
        for at, column in enumerate(matrix.T):
            column.add_(matrix[at])

    assert check("eager", loop, lambda: tensors([(100, 100)]), launches=None, unfused=None).fused_ops >= 100


def test_a_mix_with_numpy_s_memory():
    def inputs():
        return tensors([(3,)] * 50), [torch.from_numpy(x.numpy()) for x in tensors([(3,)] * 50)]

    check("eager", lambda ps, xs: [(p.neg_(), x.neg_()) for p, x in zip(ps, xs)], inputs, unfused=50)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.add(other=2, alpha=3),
        lambda x: x.add_(x, alpha=True),
        lambda x: 2 * x + True,
        lambda x: x.div(2, rounding_mode="floor"),
        lambda x: torch.add(x, 2**70),
        lambda x: x.addcmul_(x, x, value=torch.tensor(2.0)),
        lambda x: x.sum(0),
        lambda x: x.lerp(x * 2, weight=0.25),
        lambda x: x.mul_(),
        lambda x: x.sqrt(1),
    ],
)
def test_the_quick_path_reads_arguments_as_torch_does(call):
    def loop(xs):
        try:
            return [call(x) * 2 for x in xs]
        except (TypeError, RuntimeError, OverflowError) as error:
            return [type(error), [x * 2 for x in xs]]

    assert check("eager", loop, lists(1, [(3,), (5,)]), exact=False, launches=None, unfused=None).launches > 0
