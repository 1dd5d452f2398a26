"""Knows whether a test has fused work whose bits docs/numerics.md does not promise.

Such work equals the plain run on one processor and not on the next, so an exact comparison of it must fail on all.
Two kinds look like additions in a plan, and so go unnoticed: an `alpha` in half precision, and the sum of a stack.
"""

import enum
from contextlib import contextmanager
from unittest import mock

from foreach_backend.backends import kernels
from foreach_backend.ir.dtypes import HALVES
from foreach_backend.ir.opcodes import Accumulator, Opcode
from foreach_backend.jit import runtime
from foreach_backend.ops.opaque import BATCHED, SORTS
from foreach_backend.plan.groups import Group


class Inexact(enum.Flag):
    """The kinds of work that may round otherwise than the plain run."""

    ROOTS = enum.auto()
    POWERS = enum.auto()  # with a number for the exponent, which a kernel gets only at its launch
    FUNCTIONS = enum.auto()
    SUMS = enum.auto()
    DEVIATIONS = enum.auto()
    PRODUCTS = enum.auto()  # and factorisations
    COMPLEX = enum.auto()
    SCALED_HALVES = enum.auto()  # `addcmul`, `lerp` and their kin in half precision


# A test passes one of these as `exact`, or several joined by `|`, to say why the bits are promised all the same.
# For a rarer promise it passes the kind itself, with a comment.
SAME_KERNELS = ~Inexact(0)  # both sides ran ours, or both ran PyTorch's
WHOLE_NUMBERS = Inexact.SUMS | Inexact.PRODUCTS  # all terms are small whole numbers, so no order rounds
ROUNDED_ROOTS = Inexact.ROOTS  # the other side rounds its roots correctly too, as `math.sqrt` does
CUDA_RULES = Inexact.ROOTS | Inexact.POWERS | Inexact.SCALED_HALVES  # on a card, the calls that our kernels follow

_SCALED = ("addcmul", "addcdiv", "lerp", "tanh_backward", "sigmoid_backward")
_planned = {}  # each kind since the test began, with an op of that kind


def _kinds_of(signature):
    name = signature.op_def.name
    if name == "sqrt":  # the root of a norm is part of its reduction
        yield Inexact.ROOTS
    if name in _SCALED and signature.dtype in HALVES:
        yield Inexact.SCALED_HALVES
    for opcode, dtype, _, detail in signature.instrs:
        if opcode in (Opcode.MATH, Opcode.RSQRT):
            yield Inexact.POWERS if detail == "pow_number" else Inexact.FUNCTIONS
        elif opcode is Opcode.REDUCE and dtype.is_floating_point:
            if detail.accumulator not in (Accumulator.MAX, Accumulator.MIN):
                yield Inexact.DEVIATIONS if detail.accumulator is Accumulator.DEVIATION else Inexact.SUMS
        elif dtype.is_complex and (opcode in (Opcode.MUL, Opcode.DIV) or name in _SCALED):
            yield Inexact.COMPLEX


@contextmanager
def watching():
    """Looks at what is planned inside. An open report would show the launches, but it changes the paths taken."""
    from foreach_backend.passes.emit import fused_call  # it imports Dynamo, which other users of `support` do without

    make_request, label_for = Group.request, kernels.label_for

    def noting_request(group):
        for signature in {op.signature for _, stage in group.members for op in stage.spliced if op.signature}:
            _planned.update(dict.fromkeys(_kinds_of(signature), signature.op_def.name))
        return make_request(group)

    def noting_label(op):
        if op in BATCHED - SORTS:
            _planned[Inexact.PRODUCTS] = op
        return label_for(op)

    # A schedule that is kept would let this test run that work without planning it.
    if _planned and runtime.loaded():
        runtime.loaded().forget_schedules()
    _planned.clear()
    with (
        mock.patch.object(Group, "request", noting_request),
        mock.patch.object(kernels, "label_for", noting_label),
        mock.patch.object(fused_call, "label_for", noting_label),
    ):
        yield


def assert_promised(exact):
    """`exact` is True, or the kinds of work that the test vouches for."""
    vouched = Inexact(0) if exact is True else exact
    unpromised = [f"`{op}` ({kind.name})" for kind, op in _planned.items() if kind not in vouched]
    assert not unpromised, (
        f"docs/numerics.md does not promise the bits of {', '.join(unpromised)}. Use exact ops, or pass "
        "`exact=False`, or pass as `exact` the name in support/exactness.py that says why they are promised here."
    )
