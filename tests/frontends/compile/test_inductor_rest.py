"""`options={"rest": "inductor"}`: the loops are ours, and the rest is Inductor's."""

from functools import partial

import pytest
import torch
from support import assert_same, tensors
from torch._inductor import metrics

import foreach_backend as fb
from foreach_backend.compat.inductor import compile_piece
from foreach_backend.passes.partition import seams

with_inductor = partial(torch.compile, backend="foreach", options={"rest": "inductor"})


def around_a_loop(ps, x, rate=0.5):
    """Tensors and views of them cross both seams, and are written on both sides."""
    hidden = (x @ ps[0]).softmax(0)
    corner = ps[1][:2]
    for p in ps:
        p.mul_(rate).add_(1)
    corner.add_(hidden.cumsum(0)[:2])
    return (x @ ps[0]).relu() + corner.sum(), corner


def with_gradients(ps, x, rate=0.5):
    def loss(ps):
        return sum((x @ p).tanh().sum() for p in ps)

    gs = torch.func.grad(loss)(ps)
    with torch.autocast("cpu"):
        extra = (x @ x).float() + sum(p.abs().sum() for p in ps)
    return [p.sub_(g * rate) for p, g in zip(ps, gs)], extra


def training(ps, x, rate=0.5):
    with torch.no_grad():
        for p in ps:
            p.mul_(rate)
    with torch.enable_grad():
        return sum((x @ p).square().sum() for p in ps)


def inputs(device="cpu"):
    torch.manual_seed(0)
    return tensors([(4, 4)] * 3, device), torch.randn(4, 4, device=device)


def test_one_function_runs_both_our_launch_and_inductor_s_kernels(device):
    got, want = inputs(device), inputs(device)
    step = with_inductor(around_a_loop, fullgraph=True)
    metrics.reset()
    with fb.explain() as report, torch._inductor.config.patch(force_disable_caches=True):
        assert_same((step(*got), got), (around_a_loop(*want), want), exact=False)
    assert (report.launches, report.fused_ops, report.unfused_ops) == (1, 6, 0) and metrics.generated_kernel_count > 0


@pytest.mark.parametrize("function", [around_a_loop, with_gradients, training])
def test_order_aliasing_and_modes_hold_across_the_seams(function):
    pieces = []

    def backend(module, example_inputs):
        ours = lambda piece: pieces.append("ours") or fb.passes.fuse_graph(piece)
        return seams.stitch(module, ours, lambda piece: pieces.append("rest") or compile_piece(piece, "aot_eager"))

    def run(step):
        ps, x = inputs()
        for p in ps:
            p.requires_grad_(function is training)
        results = [step(ps, x, rate) for rate in (0.5, 0.25, 0.75)]
        return results, ps, function is training and torch.autograd.grad(results[-1], ps)

    with fb.explain() as report:
        assert_same(run(torch.compile(function, backend=backend)), run(function), exact=False)
    assert report.launches == 3 and {"ours", "rest"} == set(pieces), str(report)


def test_a_graph_that_is_all_loop_needs_no_inductor():
    metrics.reset()
    with fb.explain() as report:
        with_inductor(lambda ps: [p.mul_(2) for p in ps])(tensors())
    assert (report.launches, metrics.generated_kernel_count) == (1, 0)


def test_an_unknown_value_lists_the_valid_ones():
    with pytest.raises(Exception, match=r"'eager', 'inductor'.*'tvm'"):
        torch.compile(lambda x: x + 1, backend="foreach", options={"rest": "tvm"})(torch.ones(2))


def test_random_numbers_are_the_plain_ones_on_both_sides(device):
    def noisy(ps, x):
        hidden = torch.nn.functional.dropout(x).cumsum(0)
        for p in ps:
            p.add_(torch.randn_like(p)).mul_(torch.rand_like(p))
        torch.rand(3, device=x.device)
        return hidden, torch.rand_like(x).sort().values, torch.randn_like(x)

    def run(step):
        return step(*(given := inputs(device))), given, torch.rand(2, device=device)

    with fb.explain() as report:
        assert_same(run(with_inductor(noisy)), run(noisy))
    assert report.launches > 0
