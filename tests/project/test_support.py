"""The helpers that other tests rely on must fail when they should."""

import random

import pytest
import torch
from support import (
    Each,
    assert_same,
    check,
    exactness,
    fell_back,
    fused,
    has_reason,
    independent,
    lists,
    tensors,
    whole_numbers,
    with_gradients,
)
from support.exactness import ROUNDED_ROOTS, SAME_KERNELS, WHOLE_NUMBERS, Inexact

import foreach_backend as fb
from foreach_backend import reasons

ALIKE = [(3,)] * 4


def mapped(function, rows=None):
    with fb.explain() as report:
        fb.foreach_map(function, rows or tensors(ALIKE))
    return report


def test_words_in_a_quoted_line_are_no_reason():
    with fb.explain() as report, fb.fuse():
        torch.ones(3).nonzero(), "it writes a shared tensor, and it ran for every tensor"
    assert reasons.WRITES_SHARED.text in str(report) and "for every tensor" in str(report)
    assert not has_reason(report, reasons.WRITES_SHARED) and not fell_back(report)
    assert has_reason(report, reasons.NO_FUSED_FORM) and not has_reason(report, reasons.OPAQUE)


def test_a_reason_behind_a_consequence():
    report = mapped(lambda x: x * random.random())
    assert fell_back(report) and has_reason(report, reasons.RANDOM)
    assert not has_reason(report, reasons.MAKES_GENERATOR)  # it has the same remedy


def test_a_reason_with_details():
    report = mapped(lambda row: 1, [iter(()) for _ in ALIKE])
    assert has_reason(report, reasons.HOLDS_OBJECT) and has_reason(report, reasons.HOLDS_OBJECT, "tuple_iterator")
    assert has_reason(report, reasons.HOLDS_OBJECT.format("tuple_iterator"))
    assert not any(has_reason(report, reasons.HOLDS_OBJECT, wrong) for wrong in ("list", "row"))
    assert not has_reason(report, reasons.GIVES_OBJECT)


def test_the_reason_of_an_op_that_cannot_be_recorded():
    report = mapped(lambda x: x.nonzero())
    assert has_reason(report, reasons.NO_FUSED_FORM, "nonzero") and not has_reason(report, reasons.NO_FUSED_FORM, "mul")


@pytest.mark.falls_back
def test_a_reason_with_evidence_behind_it():
    def update(self, p):
        self.tally += 1

    optimizer = Each(with_gradients(), update)
    optimizer.tally = 0
    with fb.explain() as report:
        independent(optimizer).step()
    assert has_reason(report, reasons.BROKEN_PROMISE, "`tally`") and not has_reason(report, reasons.USES_POSITION)


MUST_FAIL = pytest.mark.xfail(strict=True, raises=AssertionError)


@pytest.mark.parametrize(
    "rate",
    [
        pytest.param(float, id="neither"),
        pytest.param(random.random, marks=pytest.mark.falls_back, id="both"),
        pytest.param(float, marks=[pytest.mark.falls_back, MUST_FAIL], id="only the marker"),
        pytest.param(random.random, marks=MUST_FAIL, id="only a fallback"),
    ],
)
def test_the_marker_and_a_fallback_go_together(rate):
    independent(Each(with_gradients(), lambda self, p: p.mul_(rate()))).step()


def refusal(kind):
    return pytest.raises(AssertionError, match=rf"does not promise the bits of `\w+` \({kind.name}\)\.")


def on_ones(way, function, dtype=torch.float32):
    """No report is open. Ones give the plain run's bits on any machine."""
    xs = [torch.ones(2, 2, dtype=dtype) for _ in range(2)]
    return fused(way, lambda: [function(x) for x in xs])(), [function(x) for x in xs]


INEXACT = {
    Inexact.ROOTS: (torch.sqrt,),
    Inexact.POWERS: (lambda x: x**3,),
    Inexact.FUNCTIONS: (torch.log,),
    Inexact.SUMS: (torch.norm,),
    Inexact.DEVIATIONS: (torch.var,),
    Inexact.PRODUCTS: (lambda x: x @ x,),
    Inexact.COMPLEX: (lambda x: x * x, torch.complex64),
    Inexact.SCALED_HALVES: (lambda x: x.lerp(x, 0.3), torch.bfloat16),
}


@pytest.mark.parametrize("kind", Inexact, ids=lambda kind: kind.name)
def test_inexact_work_is_refused_even_where_its_bits_agree(kind, way):
    got, want = on_ones(way, *INEXACT[kind])
    for exact in (True, ~kind):
        with refusal(kind):
            assert_same(got, want, exact)
    for exact in (False, kind, SAME_KERNELS):
        assert_same(got, want, exact)


def test_exact_work_is_not_refused():
    function = lambda x: (x.lerp(x, 0.3) / 3, x.max(), x.norm(torch.inf), x.int().sum(), x.cumsum(0))
    assert_same(*on_ones("eager", function))


def test_a_promise_loosens_no_comparison():
    got, want = on_ones("eager", torch.sqrt)
    with pytest.raises(AssertionError, match="not equal"):
        assert_same(got, [x.nextafter(x + 1) for x in want], ROUNDED_ROOTS)


def test_a_schedule_of_an_earlier_test_hides_nothing():
    for _ in range(2):
        with exactness.watching(), refusal(Inexact.ROOTS):
            assert_same(*on_ones("eager", torch.sqrt))
    with exactness.watching():
        assert_same(*on_ones("eager", torch.neg))


def test_check_refuses_only_what_was_launched(monkeypatch):
    loop, make = lambda xs: [x.sum() for x in xs], lambda: [whole_numbers(ALIKE, "cpu")]
    with refusal(Inexact.SUMS):
        check("eager", loop, make)
    check("eager", loop, make, exact=WHOLE_NUMBERS)
    monkeypatch.setenv("FOREACH_BACKEND_DISABLE", "1")
    check("compile", loop, lists(1), launches=0, unfused=None)
