"""CUDA's rounding rules, without a card: calls are lowered as for CUDA tensors, and run by the driver's double."""

import re

import pytest
import torch
from support import FLOATS, ROOT, assert_same, has_reason, tensors
from support.cuda_lowering import as_on_cuda, broken_rules, differing, evaluate
from support.cuda_rules import fma, lerp, number, wide
from support.exactness import ROUNDED_ROOTS

from foreach_backend import reasons
from foreach_backend.frontends.eager import operators

RECORDING = ROOT.parent / "shared/card/recording.pt"
# A card has its own library of these, which the double cannot run.
LIBRARY = re.compile(r"rsqrt|exp|log|sin|cos|tan|erf|sigmoid|lgamma|hypot|softplus|pow|\*\* (?!(2|3|-1|-2|0|1|0.5)$)")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_against_references_from_aten_s_source(dtype, double):
    assert broken_rules(dtype) == []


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
