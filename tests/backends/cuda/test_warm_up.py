"""A step that is captured into a graph takes the path of its warm-up steps, on the typed device."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support import Each, assert_same, has_reason, independent, row_by_row, tensors, with_gradients
from support.cuda_double import device
from torch.optim import SGD, AdamW

import foreach_backend as fb
from foreach_backend import reasons
from foreach_backend.diagnostics.report import has_fallen_back
from foreach_backend.frontends import vote
from foreach_backend.frontends.eager import planner

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not device.IS_ON, reason="the typed device is off")]


@contextmanager
def capture():
    """The work still runs, but the host may not wait for it. As on a card, it has a stream of its own."""
    with torch.Stream("cuda"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(device.settings(), "capturing", 1)
        yield


@contextmanager
def nothing_is_probed_or_planned():
    questions = {name: mock.Mock(wraps=getattr(planner, name)) for name in ("describe_call", "schedule")}
    with mock.patch.multiple(planner, **questions):
        yield
    assert [name for name, question in questions.items() if question.called] == []


def with_a_tensor_rate(ps, **options):
    return AdamW(ps, lr=torch.tensor(0.01, device="cuda"), capturable=True, **options)


OPTIMIZERS = {
    "a tensor rate": (fb.fuse, lambda ps: with_a_tensor_rate(ps, foreach=False)),
    "a tensor rate, foreach": (fb.fuse, lambda ps: with_a_tensor_rate(ps, foreach=True)),
    "a kept record": (fb.fuse, lambda ps: SGD(ps, lr=0.1, momentum=0.9)),
    "a promise": (independent, Each),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_captured_step_is_fused_as_its_warm_up_was(name):
    wrap, make = OPTIMIZERS[name]
    ours, plain = wrap(make(ps := with_gradients(device="cuda"))), make(want := with_gradients(device="cuda"))
    for _ in range(3):
        with fb.explain() as warm_up:
            ours.step()
    with fb.explain() as report, nothing_is_probed_or_planned(), capture():
        ours.step()
    for _ in range(4):
        plain.step()
    assert_same(ps, want, exact=False)
    assert (report.launches, report.unfused_ops) == (warm_up.launches, warm_up.unfused_ops)
    assert report.launches > 0 and not has_fallen_back(report)


def test_a_captured_map_is_fused_as_its_warm_up_was():
    function = lambda x: (x / x.amax()).cumsum(0) * 2
    fb.foreach_map(function, xs := tensors([(4, 3), (5,)] * 4, "cuda"))
    with fb.explain() as report, nothing_is_probed_or_planned(), capture():
        got = fb.foreach_map(function, xs)
    assert_same(got, row_by_row(function, xs))
    assert report.launches > 0 and not has_fallen_back(report)


@pytest.mark.parametrize(
    "function", [lambda x: x * x.amax().item(), lambda x: x * 2 if x.amax() > 0 else x], ids=["a number", "a branch"]
)
def test_a_captured_read_raises_as_the_plain_one_does(function):
    """The number needs no wait once per shape, but a graph would freeze whatever else the host works out."""
    fb.foreach_map(function, xs := tensors([(5,)] * 4, "cuda"))
    with fb.explain() as report, capture(), pytest.raises(RuntimeError, match="cannot wait"):
        fb.foreach_map(function, xs)
    assert has_reason(report, reasons.CAPTURING)


def test_captured_draws_are_aten_s():
    def run(each):
        torch.manual_seed(0)
        with capture():
            return each(noisy, xs)

    noisy = lambda x: x + torch.rand_like(x)
    fb.foreach_map(noisy, xs := tensors([(5,)] * 4, "cuda"))
    with fb.explain() as report:
        assert_same(run(fb.foreach_map), run(row_by_row))
    assert report.unfused_ops >= len(xs)


def test_ranks_do_not_vote_during_a_capture():
    record, ballot = mock.Mock(), mock.Mock()
    with capture(), pytest.raises(vote.CannotSpeculate) as refusal:
        vote.agree_on(record, ballot)
    assert refusal.value.failure.reason is reasons.CAPTURING
    assert not ballot.cast_for.called
