"""A speculation in which the user's code has raised leaves nothing behind, in a map or in a step."""

import contextlib
import dataclasses
import gc
import weakref

import pytest
import torch
from support import Each, assert_same, fell_back, independent, with_gradients

import foreach_backend as fb


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


def raises(kind):
    def function(p):
        raise kind

    return function


def raises_from_another(p):
    try:
        raise KeyError
    except KeyError as cause:
        raise ValueError from cause


def raises_around_another(p):
    try:
        raise KeyError
    except KeyError as inner:
        raise ValueError(inner) from None


def raises_a_tensor(p):
    raise ValueError(p.detach() * 2)


def in_a_map(function, ps):
    fb.foreach_map(function, ps)


def in_a_step(function, ps):
    independent(Each(ps, lambda self, p: function(p))).step()


def assert_raises_and_holds_no_tensor(run, function, kind):
    run(lambda p: None, with_gradients())  # torch's first optimizer imports modules, and those hold their importer
    ps = with_gradients()
    references = list(map(weakref.ref, ps))
    with pytest.raises(kind):
        run(function, ps)
    del ps
    gc.collect()
    assert not any(reference() is not None for reference in references)


@pytest.mark.parametrize("run", [in_a_map, pytest.param(in_a_step, marks=pytest.mark.falls_back)])
@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (raises(ValueError), ValueError),
        (raises(Frozen), Frozen),
        (raises_from_another, ValueError),
        (raises_around_another, ValueError),
        (raises_a_tensor, ValueError),
    ],
    ids=["an error", "a frozen one", "a chained one", "a nested one", "one with a tensor"],
)
def test_an_error_holds_no_tensor(run, function, kind):
    assert_raises_and_holds_no_tensor(run, function, kind)


@pytest.mark.parametrize("run", [in_a_map, in_a_step])
def test_an_interrupt_is_raised_after_the_undo_and_holds_no_tensor(run):
    seen = []

    def interrupted(p):
        seen.append(0)
        raise KeyboardInterrupt

    assert_raises_and_holds_no_tensor(run, interrupted, KeyboardInterrupt)
    assert seen == []


def goes_on_without_memory(x):
    with contextlib.suppress(RuntimeError):
        x[:1].expand(2**48) * 2
    return x.add_(1)


def lacks_memory_on_the_wrong_guess(x):
    return x + 1 if x.amax() > 0 else x[:1].expand(2**48) * 2


@pytest.mark.parametrize("function", [goes_on_without_memory, lacks_memory_on_the_wrong_guess])
def test_an_op_whose_result_cannot_be_allocated_leaves_the_record_whole(function):
    with fb.explain() as report:
        got = fb.foreach_map(function, [torch.ones(3) for _ in range(4)])
    assert_same(got, [function(torch.ones(3)) for _ in range(4)])
    assert report.launches and not fell_back(report)
