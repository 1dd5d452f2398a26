"""The pass handles symbolic sizes and the recorder must be quick, so some rules exist in both. They must agree."""

import pytest
import torch
from support import check, lists, tensors, whole_numbers
from support.exactness import WHOLE_NUMBERS

from foreach_backend import policy

SHORT, RUN = policy.MAX_SHORT_SLICE, policy.MIN_ACCUMULATION


def running_total(xs):
    total = torch.zeros(())
    for x in xs:
        total = total + x.amax()
    return total


def views(*ranges):
    return lambda: [[flat[start:stop] for flat in tensors([(24,)] * 3) for start, stop in ranges]]


def each(function):
    return lambda xs: [function(x) for x in xs]


def in_turn(*functions):
    return each(lambda x: [function(x) for function in functions])


def double(x):
    return x.mul_(2)


def of_shape(*shape, count=3):
    return lists(1, [shape] * count)


def whole_matrices(size):
    return lambda: [whole_numbers([(size, size)] * 3, "cpu")]


def transposed():
    return [[x.t() for x in tensors([(4, 6)] * 3)]]


INDEX = torch.tensor([2, 0])
# For each rule, calls on both sides of where it draws the line.
CASES = {
    "shapes: a short slice": (each(lambda x: x / x.amax(1, keepdim=True)), of_shape(2, SHORT)),
    "shapes: a long slice": (each(lambda x: x / x.amax(1, keepdim=True)), of_shape(2, SHORT + 1)),
    "shapes: a small product": (each(lambda x: (x @ x).sign()), whole_matrices(64)),
    "shapes: a large product": (each(lambda x: (x @ x).sign()), whole_matrices(65)),
    "shapes: a large outer product": (each(lambda x: (x @ x.T).sign()), of_shape(600, 1)),
    "shapes: an empty reduction": (each(lambda x: x.sum(0)), of_shape(0, 3)),
    "legality: a subscript": (each(lambda x: x[INDEX] * 2), of_shape(4, 6)),
    "legality: a strided subscript": (each(lambda x: x[INDEX] * 2), transposed),
    "legality: a list": (lambda xs: torch._foreach_mul(xs, 2), lists(1)),
    "legality: many dimensions": (each(torch.neg), of_shape(*[1] * 30)),
    "aliasing: views that touch": (each(double), views((0, 12), (12, 24))),
    "aliasing: views that overlap": (each(double), views((0, 13), (12, 24))),
    "dependencies: a read before a write": (each(lambda x: (x + 1, x.neg_())), lists(1)),
    "dependencies: a total that all read": (
        lambda xs: [(total := running_total(xs)), *(x * total for x in xs)],
        lists(1),
    ),
    "totals: a run": (running_total, of_shape(5, count=RUN)),
    "totals: a long run": (running_total, of_shape(5, count=8 * RUN)),
    "joins: contiguous parts": (each(lambda x: torch.cat([x * 2, x + 1])), of_shape(4, 6)),
    "joins: interleaved parts": (in_turn(double, lambda x: torch.cat([x, x], 1)), of_shape(4, 6)),
    "joins: a stack": (each(lambda x: torch.stack([x * 2, x + 1])), of_shape(4, 6)),
    "joins: a summed stack": (each(lambda x: torch.stack([x.sign(), x.floor()]).sum(0)), of_shape(4, 6)),
    "compositions: an index": (each(lambda x: x.max(0).indices + 1), of_shape(4, 6)),
    "compositions: no index": (each(lambda x: x.max(0).values + 1), of_shape(4, 6)),
    "random: on the CPU": (each(lambda x: x * 2 + torch.rand_like(x)), lists(1)),
    "effects: an op that only reads": (in_turn(double, lambda x: x.cumsum(0), double), lists(1)),
    "effects: an op that writes": (in_turn(double, lambda x: x.cumsum_(0), double), lists(1)),
}


@pytest.mark.parametrize("name", CASES)
def test_both_ways_fuse_the_same_ops(name):
    compiled, eager = (
        check(way, *CASES[name], exact=WHOLE_NUMBERS, launches=None, unfused=None) for way in ("compile", "eager")
    )
    assert (compiled.unfused_ops, compiled.launches > 0) == (eager.unfused_ops, eager.launches > 0), (
        f"{compiled}\n{eager}"
    )
