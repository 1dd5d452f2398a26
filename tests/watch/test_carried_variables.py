"""The bytecode of a loop shows whether one turn can leave a variable for another."""

import sys
import textwrap

import pytest

from foreach_backend.watch.loops import inputs_of_loop


class Asking:
    def __iter__(self):
        frame = sys._getframe(1)
        self.inputs = inputs_of_loop(frame.f_code, frame.f_lasti)
        return iter([1, 2])


def inputs_of(body):
    scope, items = {}, Asking()
    exec("def f(items, given):\n" + textwrap.indent(body, " "), scope)
    list(scope["f"](items, 1) or ())
    return items.inputs


@pytest.mark.parametrize(
    "body",
    [
        "for x in items:\n y = x + given\n y += 1",
        "for x in items:\n ys = [x * y for y in range(given)]\n z = {y: x for y in ys}",
        "for x in items:\n try:\n  y = given / x\n except ValueError:\n  y = 0\n str(y)",
        "for x in items:\n if x > given:\n  continue\n for y in (1, 2):\n  str(y)\nfor x in (1, 2):\n str(x)",
        "with memoryview(b''):\n for x in items:\n  str(given)\ngiven = str(given)",
        "for x in items:\n" + " y = x + given\n" * 200,
    ],
    ids=["a temporary", "comprehensions", "a handler", "other loops", "a context", "a long body"],
)
def test_a_loop_that_carries_nothing(body):
    assert inputs_of(body) == {"given"}


@pytest.mark.parametrize(
    "body",
    [
        "for x in items:\n given += 1",
        "y = 0\nfor x in items:\n if x > 1:\n  y = x\n str(y)",
        "for x in items:\n pass\nstr(x)",
        "for x in items:\n try:\n  y += 1\n except NameError:\n  y = 0",
        "y = 0\nfor x in items:\n try:\n  y = 1 / x\n except ValueError:\n  str(y)",
        "y = 0\nfor x in items:\n [y for y in (1, 2)]\n y += 1",
        "y = 0\nfor x in items:\n def g():\n  nonlocal y\n  y += 1\n g()",
        "g = lambda: x\nfor x in items:\n pass\ng()",
        "for x in items:\n locals()",
        "for x in items:\n yield x",
        "for x in enumerate(items):\n pass",
        "[x for x in items]",
        "try:\n [x for y in (1, 2) for (x,) in items]\nexcept TypeError:\n pass",
        "[x for y in (1, 2) for x in items]",
    ],
)
def test_a_loop_that_may_carry_something(body):
    assert inputs_of(body) is None
