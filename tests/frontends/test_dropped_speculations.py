"""A speculation in which the user's code has raised leaves nothing behind, in a map or in a step."""

import dataclasses
import gc
import weakref

import pytest
from support import Each, independent, with_gradients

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
    [(raises(ValueError), ValueError), (raises(Frozen), Frozen), (raises_from_another, ValueError)],
    ids=["an error", "a frozen one", "a chained one"],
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
