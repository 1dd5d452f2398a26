"""Compiled graphs that need gradients: fused both ways, and like eager's under any use of autograd."""

import gc
import weakref

import pytest
import torch
from support import assert_same, fused, has_reason, lists, tensors
from support.exactness import Inexact
from torch.utils.checkpoint import checkpoint

import foreach_backend as fb
from foreach_backend import reasons


def penalty(ps, gs):
    return sum(p.square().sum() for p in ps)


def inner_step(ps, gs):
    return torch.stack([(p - 0.1 * g).tanh().sum() for p, g in zip(ps, gs)]).sum()


@pytest.mark.parametrize("loss", [penalty, inner_step])
def test_forward_and_backward_are_both_fused(loss, device):
    ps, gs = ([x.requires_grad_() for x in xs] for xs in lists(2, device=device, dtype=torch.float64)())
    with torch.enable_grad():
        want = torch.autograd.grad(loss(ps, gs), ps + gs, allow_unused=True)
        with fb.explain() as forward:
            value = fused("compile", loss)(ps, gs)
        with fb.explain() as backward:
            got = torch.autograd.grad(value, ps + gs, allow_unused=True)
    assert_same(got, want, exact=False)
    for report in (forward, backward):
        assert 1 <= report.launches <= 2 and report.unfused_ops == 0, str(report)


def test_a_graph_that_trains_and_steps_gives_right_gradients():
    def run(wrap):
        torch.manual_seed(0)
        ps, averages = [p.requires_grad_() for p in tensors()], tensors()

        def loop():
            with torch.no_grad():
                for p, average in zip(ps, averages):
                    average.mul_(0.5).add_(p)
            return sum((p * average).sum() for p, average in zip(ps, averages))

        with torch.enable_grad():
            return torch.autograd.grad(wrap(loop)(), ps), averages

    with fb.explain() as report:
        assert_same(run(lambda loop: fused("compile", loop)), run(lambda loop: loop))
    assert report.launches == 1 and has_reason(report, reasons.NEEDS_GRAD)


def _first_only(outputs, ps):
    return torch.autograd.grad(outputs[0], ps, allow_unused=True)


def _twice(outputs, ps):
    return [torch.autograd.grad(sum(outputs), ps, retain_graph=True) for _ in range(2)]


def _second_order(outputs, ps):
    return torch.autograd.grad(
        sum(g.square().sum() for g in torch.autograd.grad(sum(outputs), ps, create_graph=True)), ps
    )


def _one_after_another(outputs, ps):
    return [torch.autograd.grad(y, ps, allow_unused=True) for y in outputs]


def _input_by_input(outputs, ps):
    return [torch.autograd.grad(sum(outputs), p) for p in ps]


def _third_order(outputs, ps):
    for _ in range(3):
        outputs = [g.square().sum() for g in torch.autograd.grad(sum(outputs), ps, create_graph=True)]
    return outputs


def _after_a_data_update(outputs, ps):
    for p in ps:
        p.data.add_(1)
    return _first_only(outputs, ps), torch.autograd.grad(sum(outputs[1:]), ps[1:])


def _after_another_input_changed(outputs, ps):
    with torch.no_grad():
        ps[1].add_(1)
    return _first_only(outputs, ps)


def _under_autocast(outputs, ps):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.autograd.grad(sum(outputs), ps)


def _batched(outputs, ps):
    return torch.autograd.grad(sum(outputs), ps, torch.arange(3.0).double(), is_grads_batched=True)


USES = [_first_only, _twice, _second_order, _third_order, _one_after_another, _input_by_input, _batched]
USES += [_after_a_data_update, _after_another_input_changed, _under_autocast]


def mixed(ps, rate=0.5):
    return [((p * rate).tanh().mul(2).add_(1) * p + p.cumsum(0)).mean() for p in ps]


def leaves(shapes=((3,), (4, 5), (7,))):
    torch.manual_seed(0)
    return [p.requires_grad_() for p in tensors(shapes, dtype=torch.float64)]


@pytest.mark.parametrize("use", USES)
def test_any_use_of_fused_outputs_gives_eager_s_gradients(use):
    def run(loop):
        ps = leaves()
        return use(loop(ps), ps)

    with torch.enable_grad(), fb.explain() as report:
        assert_same(run(fused("compile", mixed)), run(mixed), exact=False)
    assert report.launches > 0


@pytest.mark.parametrize("use", [_twice, _second_order])
def test_sizes_and_numbers_that_change(use):
    step = fused("compile", mixed, dynamic=True)
    for shapes, rate in (([(5, 3), (7,)], 0.25), ([(8, 2), (40,)], 0.75)):
        ps = leaves(shapes)
        with torch.enable_grad(), fb.explain() as report:
            assert_same(use(step(ps, rate), ps), use(mixed(ps, rate), ps), exact=False)
        assert report.launches > 0


def test_autograd_s_errors_still_come():
    step, ps = fused("compile", mixed), leaves()
    with torch.enable_grad():
        (loss := sum(step(ps))).backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        loss = sum(step(ps))
        ps[0].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def test_a_graph_that_turns_gradients_on_for_itself():
    loop, ps = torch.enable_grad()(lambda ps: sum((p * p).sum() for p in ps)), leaves()
    with fb.explain() as report:
        gradients = torch.autograd.grad(fused("compile", loop)(ps), ps)
    assert_same(gradients, [2 * p for p in ps], exact=Inexact.SUMS)  # they do not depend on the value of the sum
    assert report.launches > 1


@pytest.mark.parametrize("checkpointed", [False, True])
def test_only_what_eager_saves_is_held_and_only_until_backward(checkpointed):
    step, watched = fused("compile", lambda xs: [(x * 0.5).tanh() for x in xs]), {"in": [], "out": []}

    def layer(*ps):
        activations = [p + 1 for p in ps]
        results = step(activations)
        for name, xs in (("in", activations), ("out", results)):
            watched[name] += [weakref.ref(x.untyped_storage()) for x in xs]
        return sum(y.sum() for y in results)

    def alive():
        gc.collect()
        return [any(ref() is not None for ref in refs) for refs in watched.values()]

    ps = leaves()
    with torch.enable_grad(), fb.explain() as report:
        loss = checkpoint(layer, *ps, use_reentrant=False) if checkpointed else layer(*ps)
        assert alive() == [False, not checkpointed]
        loss.backward()
    assert alive() == [False, False] and report.launches >= 2
    assert_same([p.grad for p in ps], [0.5 / ((p + 1) * 0.5).cosh() ** 2 for p in ps], exact=False)


def test_an_output_on_the_way_to_another_gets_its_gradient():
    def loop(ps):
        hidden = [p * 2 for p in ps]
        return sum(h.sum() for h in hidden), hidden

    with torch.enable_grad():
        gradients = torch.autograd.grad(*fused("compile", loop)([p.requires_grad_() for p in tensors()]))
    assert all((g == 1).all() for g in gradients)
