"""CUDA's rounding rules, without a card: calls are lowered as for CUDA tensors, and run by the driver's double."""

import re
from unittest import mock

import pytest
import torch
from support import FLOATS, ROOT, assert_same, cuda_double, has_reason, tensors
from support.cuda_rules import RULES, fma, lerp, number, wide
from support.exactness import ROUNDED_ROOTS

import foreach_backend as fb
from foreach_backend import reasons
from foreach_backend.frontends.eager import operators
from foreach_backend.ops.context import Context, Kind
from foreach_backend.plan import signature

RECORDING = ROOT.parent / "shared/card/recording.pt"
# A card has its own library of these, which the double cannot run.
LIBRARY = re.compile(r"rsqrt|exp|log|sin|cos|tan|erf|sigmoid|lgamma|hypot|softplus|pow|\*\* (?!(2|3|-1|-2|0|1|0.5)$)")


def as_on_cuda(function, *inputs, host_scalars):
    """CPU tensors stand for the card's. With `host_scalars`, 0-dim ones stand for the host's."""

    class OnCuda(Context):
        def on_host(self, arg):
            return arg.type.is_number or (host_scalars and arg.type.kind is Kind.SCALAR)

    torch.compiler.reset()
    with mock.patch.object(signature, "Context", OnCuda), cuda_double.rounding_as_on_cuda(), fb.explain() as report:
        return torch.compile(function, backend="foreach", fullgraph=True)(*inputs), report


def evaluate(calls, operands):
    results = {}
    for on_host in (False, True):
        chosen = [call for call in calls if bool(re.search(r"\bh\b", call)) == on_host]
        names = {"torch": torch}
        # The clones link the calls into one kernel.
        lines = "".join(f"    a = a.clone(); results.append({call})\n" for call in chosen)
        exec(f"def function({', '.join(operands)}):\n    results = []\n{lines}    return results", names)
        values, report = as_on_cuda(names["function"], *operands.values(), host_scalars=on_host)
        assert report.launches and not report.unfused_ops, str(report)
        results.update(zip(chosen, values, strict=True))
    return results


def differing(got, want):
    return [call for call, x in got.items() if ((x != want[call]) & ~(x.isnan() & want[call].isnan())).any()]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_against_references_from_aten_s_source(dtype, double):
    operands = dict(zip("abc", tensors([(256,)] * 3, dtype=dtype)))
    operands |= {"s": torch.tensor(0.7, dtype=dtype), "h": torch.tensor(0.7)}
    want = {call: rule(**operands).to(dtype) for call, rule in RULES.items()}
    assert differing(evaluate(RULES, operands), want) == []


@pytest.mark.skipif(not RECORDING.exists(), reason="no card has left a recording beside this checkout")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_against_a_card_s_recording(dtype, double):
    recorded = torch.load(RECORDING)[str(dtype)]
    calls = [call for call in recorded["results"] if not LIBRARY.search(call)]
    assert differing(evaluate(calls, recorded["operands"]), recorded["results"]) == []


def test_the_step_of_adamw_with_foreach(double):
    def step(p, g, m, v):
        torch._foreach_mul_([p], 0.999)
        torch._foreach_lerp_([m], [g], 0.1)
        torch._foreach_addcmul_([v], [g], [g], 0.001)
        root = torch._foreach_sqrt([v])
        torch._foreach_div_(root, [0.3])
        torch._foreach_addcdiv_([p], [m], root, [-0.01])
        return p

    p, g, m, v = (x.abs() for x in tensors([(256,)] * 4))
    root = fma(number(0.001, p), g * g, v).double().sqrt().float() / number(0.3, p)
    want = fma(number(-0.01, p), lerp(m, g, number(0.1, p)) / root, wide(p) * number(0.999, p))
    got, report = as_on_cuda(step, p, g, m, v, host_scalars=False)
    assert_same(got, want, exact=ROUNDED_ROOTS)
    assert report.launches == 1


@pytest.mark.parametrize("odd", [lambda x: x[::2], torch.Tensor.double], ids=["gaps", "dtype"])
def test_a_list_that_aten_divides_item_by_item_is_left_to_it(odd):
    a, b = tensors([(8,)] * 2)
    _, report = as_on_cuda(lambda *xs: torch._foreach_div(xs, [0.3, 0.7]), a, odd(b), host_scalars=False)
    assert report.launches == 0 and has_reason(report, reasons.UNEVEN_LIST)


def test_ops_that_wait_for_the_stream_are_known():
    waits = lambda name, overload="": operators.classify(f"aten::{name}", overload).waits
    assert all(map(waits, "_local_scalar_dense equal nonzero masked_select _to_copy copy_ linalg_cholesky".split()))
    assert waits("index", "Tensor") and waits("where") and waits("index_put_")
    assert not any(map(waits, "mm linear cumsum sqrt".split())) and not waits("where", "self")
