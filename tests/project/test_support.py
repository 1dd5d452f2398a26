"""The helpers that other tests rely on must fail when they should."""

import random

import torch
from support import fell_back, has_reason, tensors

import foreach_backend as fb
from foreach_backend import reasons

ALIKE = [(3,)] * 4


def mapped(function, rows=None):
    with fb.explain() as report:
        fb.foreach_map(function, rows or tensors(ALIKE))
    return report


def test_words_in_a_quoted_line_are_no_reason():
    with fb.explain() as report, fb.fuse():
        torch.ones(3).nonzero(), "it writes a shared tensor, and it ran row by row"
    assert reasons.WRITES_SHARED.text in str(report) and "row by row" in str(report)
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
