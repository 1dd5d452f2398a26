"""What is particular to torch.compile: spellings, dynamic values, gradients and fallbacks."""

import pytest
import torch
from support import RAGGED, adamw, adamw_inputs, assert_same, check, fused, has_reason, lists, python, tensors
from support.exactness import Inexact

import foreach_backend as fb
from foreach_backend import reasons


def test_the_backend_needs_no_import():
    code = "import torch; print(torch.compile(lambda xs: [x + 1 for x in xs], backend='foreach')([torch.ones(1)] * 2))"
    assert python(code).stdout.strip() == "[tensor([2.]), tensor([2.])]"


def test_the_callable_is_a_backend_too():
    with fb.explain() as report:
        assert_same(torch.compile(lambda x: x + 1, backend=fb.backend)(torch.ones(2)), torch.full((2,), 2.0))
    assert report.launches == 1


@pytest.mark.filterwarnings("ignore:This overload")
def test_spellings():
    def loop(ps, gs):
        results = []
        for p, g in zip(ps, gs):
            p *= 2
            p -= torch.mul(input=g, other=0.5)
            p.add_(-0.5, g).addcmul_(0.25, g, g)
            torch.div(p, 4, out=p)
            x = (1 - abs(-p)).where(0 < g, 3 / g).double().type_as(p).to(p.device).contiguous()
            results.append(torch.max(x.float(), p.detach()).clip(min=-1))
        return results

    check("compile", loop, lists(2))


def test_dynamo_does_not_change_the_rounding():
    def loop(ps, gs):
        torch._foreach_lerp_(ps, gs, 0.3)
        for p, g in zip(ps, gs):
            p.add_(g, alpha=0.3).addcmul_(g, g, value=0.3).addcdiv_(g, g + 1, value=0.3)
        return [torch.addcdiv(p, g, g + 2, value=0.3) for p, g in zip(ps, gs)]

    # At these sizes ATen runs only its vectorised code.
    check("compile", loop, lists(2, [(64,), (128,)], dtype=torch.bfloat16), exact=Inexact.SCALED_HALVES)


@pytest.mark.parametrize("whole", [False, True])
def test_tensors_given_as_scalars(whole, device):
    def loop(ps, gs, rate):
        # On CUDA, ATen forgets to bump the version here, so it writes to results and not to the inputs.
        moved = [p.clone() for p in ps]
        torch._foreach_lerp_(moved, gs, rate)
        for p, g, x in zip(ps, gs, moved):
            p.copy_(x).add_(g, alpha=-rate).addcdiv_(g, g.abs() + 1, value=rate)
            p.sub_(torch.add(g, g, alpha=rate), alpha=rate)

    make = lambda: (*lists(2, device=device)(), torch.tensor(0.3))
    launches = 1 if device == "cpu" else 2  # the rate is negated on the CPU
    check("compile", loop, make, exact=False, launches=launches, fullgraph=whole)


def test_dynamic_shapes_compile_once(device):
    def loop(ps):
        return [x / x.numel() + x.shape[0] for x in [p * 2 for p in ps]]

    step = fused("compile", loop, dynamic=True)
    for index, shapes in enumerate([[(5, 3), (7,)], [(8, 2), (40,)], [(3, 9), (6,)]]):
        ps = tensors(shapes, device)
        with fb.explain() as report, torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_same(step(ps), loop(ps))
        assert (report.launches, report.unfused_ops) == (1, 0)


def test_a_changing_number_that_leaves_its_range_raises():
    step, ps = fused("compile", lambda ps, n: [p.fill_(n) for p in ps], dynamic=True), tensors(dtype=torch.int8)
    step(ps, 5)
    with pytest.raises(RuntimeError, match="overflow"):
        step(ps, 5000)
    assert all((p == 5).all() for p in ps)


def test_a_graph_that_reshapes_in_place_is_fused_by_eager_mode():
    check("compile", lambda ps: [(p * 2).unsqueeze_(0).add_(1) for p in ps], lists(1), launches=None)


def test_a_custom_op_is_a_barrier():
    state = torch.ones(3)

    @torch.library.custom_op("foreach_tests::double_state", mutates_args=["x"])
    def double_state(x: torch.Tensor) -> None:
        state.mul_(2)

    def loop(ps):
        before = [state * p for p in ps]
        double_state(ps[0])
        return [x + state for x in before]

    def make():
        state.fill_(1)
        return [tensors([(3,)] * 2)]

    check("compile", loop, make, launches=2, unfused=1)


def test_the_switch_turns_fusion_off(way, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_DISABLE", "1")
    report = check(way, adamw, adamw_inputs(), launches=0, unfused=None)
    assert has_reason(report, reasons.DISABLED)


def test_the_report_names_the_line_and_the_reason(way):
    def loop(ps):
        return [p.cumsum(0).mul_(2) for p in ps]

    text = str(check(way, loop, lists(1), unfused=len(RAGGED)))
    assert "cumsum x6: it has no fused form" in text
    assert f"{__file__}:{loop.__code__.co_firstlineno + 1}: return [p.cumsum(0)" in text


def test_reports_nest_and_stop_counting(way):
    step, ps = fused(way, lambda ps: [p.mul_(2) for p in ps]), tensors()
    with fb.explain() as outer:
        step(ps)
        assert outer.launches == 1
        with fb.explain() as inner:
            step(ps)
    step(ps)
    assert (outer.launches, inner.launches, outer.fused_ops) == (2, 1, 2 * len(ps))


@pytest.mark.parametrize(
    "maybe_copy",
    [
        lambda p: (t := p * 2, torch.nn.functional.dropout(t, 0.5, training=False)),
        lambda p: (t := torch.pow(2, p.T), t.contiguous()),
        lambda p: (t := p.T.copysign(p.T.contiguous()), t.contiguous()),
    ],
)
def test_an_op_that_may_return_its_operand(maybe_copy):
    def loop(ps):
        return [(t.add_(1), other * 2) for t, other in map(maybe_copy, ps)]

    assert check("compile", loop, lists(1, [(3, 4)] * 2), exact=False, launches=None, unfused=None).launches > 0


def test_an_assertion_stops_the_writes_after_it():
    def loop(ps, gs):
        for p, g in zip(ps, gs):
            assert g.isfinite().all()
            p.add_(g)

    ps, gs = [torch.ones(2), torch.ones(2)], [torch.ones(2), torch.full((2,), torch.nan)]
    with pytest.raises((AssertionError, RuntimeError)):
        fused("compile", loop)(ps, gs)
    assert [p.tolist() for p in ps] == [[2, 2], [1, 1]]


def test_a_tensor_that_gives_a_size_is_current():
    def loop(x, size):
        size.add_(1)
        return x.narrow(0, 0, size) * 2, torch.zeros(size)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check("compile", loop, lambda: (torch.randn(5), torch.tensor(1)), launches=None, unfused=None)


def test_assignments_and_functional_spellings():
    def loop(ps, gs):
        for p, g in zip(ps, gs):
            p[:] = p * 0.5 + torch.nn.functional.relu(+g)
            g.data[...] = 0

    check("compile", loop, lists(2))


def test_rebinding_data_fuses(way):
    def loop(ps, gs):
        for p, g in zip(ps, gs):
            p.data = p.data * 0.5 + g

    check(way, loop, lists(2))


def test_settings_of_other_backends_are_ignored_with_a_warning():
    with pytest.warns(UserWarning, match="ignores torch.compile's mode"):
        check("compile", adamw, adamw_inputs(), exact=False, mode="reduce-overhead")
