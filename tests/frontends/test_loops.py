"""Loops that both ways in must fuse alike: layouts, aliasing, odd members and changing values."""

import math

import pytest
import torch
from support import RAGGED, adamw, adamw_inputs, assert_same, check, fused, has_reason, lists, tensors
from support.exactness import Inexact

import foreach_backend as fb
from foreach_backend import reasons


def axpy(ps, gs):
    for p, g in zip(ps, gs):
        p.mul_(0.5).sub_(g)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adamw_is_one_launch(way, any_device, dtype):
    shapes = [(64,), (128, 5), (9024,)]  # whole vectors: in a tail, ATen itself rounds bfloat16 differently
    assert check(way, adamw, adamw_inputs(shapes, any_device, dtype), exact=False).fused_ops == 8 * len(shapes)


def test_changing_scalars_shapes_and_counts_build_nothing(way, device):
    step = fused(way, adamw)
    for t, shapes in enumerate([RAGGED, RAGGED, [(7,), (3, 5), (2,), (2, 2, 2, 2), (11,), (6,)], RAGGED[:3]], 1):
        got = adamw_inputs(shapes, device)()
        want = [[x.clone() for x in xs] for xs in got]
        with fb.explain() as report:
            step(*got, 0.1 / t, t)
        adamw(*want, 0.1 / t, t)
        assert_same(got, want, exact=False)
        assert (report.launches, report.unfused_ops) == (1, 0)
        assert t == 1 or report.kernels_built == 0


@pytest.mark.parametrize("function", [math.sqrt, math.cos, math.log2, round, torch.tensor])
def test_python_arithmetic_on_step_counts_does_not_split_the_loop(way, function):
    def loop(ps, steps):
        for p, step in zip(ps, steps):
            p.mul_(0.5).add_(function(1 - 0.9**step))

    run, got = fused(way, loop), tensors(RAGGED)
    want = [p.clone() for p in got]
    for first in (2, 20, 30):
        steps = list(range(first, first + len(got)))
        with fb.explain() as report:
            run(got, steps)
        loop(want, steps)
        assert_same(got, want)
        assert (report.launches, report.unfused_ops) == (1, 0)


def test_a_module_constructed_in_the_loop_does_not_split_it(way, device):
    def loop(ps, gs):
        for p, g in zip(ps, gs):
            p.mul_(0.5).add_(torch.nn.ReLU()(g))

    check(way, loop, lists(2, device=device))


def test_groups_with_their_own_hyperparameters_share_a_kernel(way, any_device):
    def loop(ps, gs):
        for p, g, decay in zip(ps, gs, [0, 0.25, 1, 0.5, 3, 0.125]):
            p.mul_(decay).sub_(g)

    check(way, loop, lists(2, device=any_device))


def test_phases_of_a_loop_fuse_as_if_interleaved(way, device):
    def loop(ps, gs):
        scaled = [g * 0.25 for g in gs]
        torch._foreach_mul_(ps, [0.5 + i for i in range(len(ps))])
        torch._foreach_sub_(ps, scaled)
        return [p.abs() for p in reversed(ps)]

    check(way, loop, lists(2, device=device))


def test_a_tensor_scalar_is_read_when_the_loop_reaches_it(way, any_device):
    def loop(ps, scale):
        for index, p in enumerate(ps):
            if index == 3:
                scale.mul_(2)
            p.mul_(scale)

    report = check(way, loop, lambda: (tensors(device=any_device), torch.tensor(3.0)), launches=None, unfused=None)
    assert report.fused_ops >= len(RAGGED)


def test_per_tensor_step_counts_fuse_with_their_tensors(way, any_device):
    def loop(ps, steps):
        for p, step in zip(ps, steps):
            step += 1
            p.div_(1 - 0.5 / step)

    check(
        way,
        loop,
        lambda: (tensors(device=any_device), [torch.tensor(float(i)) for i in range(6)]),
        exact=False,
        launches=2,
    )


def test_empty_and_zero_dim_members_stay_in_the_group(way, any_device):
    check(way, axpy, lists(2, [(0,), (5,), (), (3, 0), (9,), (), (0,)], any_device))


def test_odd_layouts_stay_in_the_group(way, any_device):
    def make():
        shape = (6, 3, 40, 10)
        ps = [p.contiguous(memory_format=torch.channels_last) for p in tensors([shape] * 6, any_device)]
        gs = tensors([shape, shape[::-1], (6, 3, 40, 20), (1, 3, 1, 1), (40, 1), (7201,)], any_device)
        return ps, [
            gs[0],
            gs[1].permute(3, 2, 1, 0),
            gs[2][..., ::2],
            gs[3].expand(shape),
            gs[4],
            gs[5][1:].view(shape),
        ]

    check(way, axpy, make)
    check(way, lambda ps, gs: [g * p for p, g in zip(ps, gs)], make)


def test_results_have_the_strides_that_eager_gives(way):
    def make():
        def scrambled(shape, dtype):
            order = torch.randperm(len(shape)).tolist()
            base = torch.randn([2 * shape[dim] for dim in order]).to(dtype)
            base = base[tuple(slice(0, shape[dim]) if torch.rand(()) < 0.7 else slice(0, None, 2) for dim in order)]
            base = base.clone(memory_format=torch.contiguous_format) if torch.rand(()) < 0.6 else base
            return base.permute([order.index(dim) for dim in range(len(shape))])

        shapes = [torch.randint(1, 4, (rank,)).tolist() for rank in (2, 3, 4, 4) * (25 if way == "eager" else 4)]
        narrow = [[size if torch.rand(()) < 0.8 else 1 for size in shape] for shape in shapes]
        return [scrambled(shape, torch.float32) for shape in shapes], [
            scrambled(shape, torch.int32) for shape in narrow
        ]

    def loop(xs, ys):
        return [
            (y + x, 2 - x, 2**x > 1, x.clone(), y.float(), torch.where(y > 0, x, 0), x.clamp(max=1))
            for x, y in zip(xs, ys)
        ]

    # The power is only compared with 1, which its rounding does not decide.
    check(way, loop, make, exact=Inexact.FUNCTIONS, launches=None, unfused=None if way == "eager" else 0)


def test_slices_of_one_buffer_are_independent(way, any_device):
    def make():
        flat = torch.randn(4000, device=any_device)
        return [flat[1 + 101 * i : 98 + 101 * i] for i in range(19)], [flat[2000 + 97 * i :][:97] for i in range(19)]

    check(way, axpy, make)


def test_a_duplicate_is_stepped_twice(way, device):
    def make():
        ps, gs = lists(2, [(50,)] * 6, device)()
        return [*ps, ps[0], ps[1].detach()], [*gs, gs[2], ps[3]]

    assert check(way, axpy, make, launches=None, unfused=None).launches > 0


def test_a_transposed_copy_is_taken_before_the_write(way, device):
    check(way, lambda ps: [p.add_(p.t().clone()) for p in ps], lists(1, [(300, 300)] * 3, device), launches=2)


def test_inputs_that_overlap_only_on_a_later_call(way, device):
    def run(step):
        torch.manual_seed(0)
        flat = torch.randn(8, 5000, device=device).flatten()
        for starts in ([0, 5000, 10000, 15000], [0, 20000, 20007, 3], [0, 5000, 5000, 0], [0, 5000, 10000, 15000]):
            views = [flat[start : start + 5000] for start in starts]
            step(views[:2], views[2:])
        return flat

    with fb.explain() as report:
        assert_same(run(fused(way, axpy)), run(axpy))
    assert report.launches >= 2


def test_other_ops_keep_their_place_and_random_numbers_their_order(way, device):
    def loop(ps, ws, means, variances):
        seen = []
        for p, w, mean, variance in zip(ps, ws, means, variances):
            mean.mul_(0.5)
            p.mul_(2)
            seen.append(torch.batch_norm(p.cumsum(0) + w.t(), None, None, mean, variance, True, 0.1, 1e-5, False))
            p.add_(torch.rand_like(p)).mul_(mean)
            w.add_(torch.nn.functional.dropout(w))
        return seen

    make = lambda: [*lists(2, [(4, 4)] * 3, device)(), *lists(2, [(4,)] * 3, device)()]
    assert check(way, loop, make, launches=None, unfused=None).launches > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_assigning_a_number_through_a_mask(way, device, dtype):
    def loop(ps, gs):
        for p, g in zip(ps, gs):
            p[g > 0] = 1.7
            p[p < -1] = g.max()

    check(way, loop, lists(2, device=device, dtype=dtype), launches=None, unfused=0 if device == "cpu" else None)


def test_other_indexed_assignments_run_plainly(way):
    def loop(ps):
        for p in ps:
            p.mul_(2)
            p[p[:, 0] > 0] = 3.0
            p[p > 4] = torch.tensor([5.0])
            p[p < -4] = torch.tensor(0.1, dtype=torch.float64)
            p.index_put_((p > 0,), torch.tensor(1.0), accumulate=True)

    check(way, loop, lists(1, [(4, 4), (5, 5), (3, 2)]), launches=None, unfused=None)


def test_one_odd_item_of_a_foreach_call_runs_alone(way, device):
    def make():
        ps = tensors([(5,)] * 4, device)
        return [[*ps[:2], ps[2].to(torch.complex64), ps[3]]]

    report = check(way, lambda ps: torch._foreach_exp(ps), make, exact=False, unfused=1)
    assert has_reason(report, reasons.unsupported("{} is not supported for this op"), "complex64")


def test_subclasses_run_unfused_with_a_reason(way):
    from torch.testing._internal.two_tensor import TwoTensor

    ps = [TwoTensor(p, p * 2) for p in tensors()]
    want = [p.b * 3 for p in ps]
    with fb.explain() as report:
        fused(way, lambda ps: [p.mul_(3) for p in ps])(ps)
    assert_same([p.b for p in ps], want)
    assert report.launches == 0 and has_reason(report, reasons.INTERCEPTED)


def test_sparse_gradients_give_right_values(way):
    def make():
        ps, gs = lists(2, [(6, 4)] * 4)()
        return ps, [gs[0], gs[1].relu().to_sparse(), *gs[2:]]

    report = check(way, axpy, make, launches=None, unfused=None)
    assert way == "compile" or report.launches == 1  # Dynamo does not trace sparse tensors


def test_autograd_notices_a_fused_write(way):
    ps = [p.requires_grad_() for p in tensors()]
    with torch.enable_grad():
        losses = [(p * p).sum() for p in ps]
    fused(way, lambda ps: [p.data.mul_(2) for p in ps[:3]] + [p.mul_(2) for p in ps[3:]])(ps)
    losses[0].backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        losses[3].backward()


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_under_other_modes(way, mode):
    with mode():
        check(way, adamw, adamw_inputs(), exact=False)


def test_more_than_two_billion_elements(any_device):
    big, small = (torch.zeros(count, dtype=torch.int8, device=any_device) for count in (2**31 + 77, 5))
    big[-1] = 40
    with fb.explain() as report, fb.fuse():
        for x in (big, small):
            x.add_(1)
    assert report.launches == 1
    assert (big[:-1].min(), big[:-1].max(), big[-1], small.sum()) == (1, 1, 41, 5)


def test_fused_calls_show_in_the_profiler(way):
    step, inputs = fused(way, axpy), lists(2)()
    step(*inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(*inputs)
    assert [event.name for event in profile.events()].count("foreach_backend::fused_mul_sub") == 1
