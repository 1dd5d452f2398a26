"""A row's `item()` is a lazy number in a speculation, and a branch on one is a guard."""

import json
import math
import warnings

import numpy
import pytest
import torch
from support import assert_same, fell_back, has_reason, row_by_row, tensors
from support.exactness import ROUNDED_ROOTS
from torch.utils._pytree import tree_map

import foreach_backend as fb
from foreach_backend import reasons

SHAPES = [(6, 4), (5,), ()] * 6


def peak(x):
    return x.max().item()


def count(x):
    return (x > 0).sum().item()


def outcome(each, function, xs):
    copies = {x: x.clone() for x in xs}
    xs = [copies[x] for x in xs]
    try:
        results = each(function, xs)
    except Exception as error:
        results = type(error).__name__
    return results, repr(tree_map(type, results)), xs


def compare(function, xs, falls_back=False, exact=True):
    want = outcome(row_by_row, function, xs)
    with fb.explain() as report:
        assert_same(outcome(fb.foreach_map, function, xs), want, exact)
    assert falls_back in (None, fell_back(report)) and (fell_back(report) or report.launches > 0), str(report)
    return report


EXACT = {
    "returned": lambda x: {"peak": peak(x), "count": count(x), "any": (x > 3).any().item(), "half": peak(x.half())},
    "arithmetic": lambda x: [(a := peak(x)) + 1, 2 - a, a * a, a / 7, 3 / a, -a, abs(a), +a, a**2, a * True],
    "whole numbers": lambda x: [(n := count(x)) + 1, 3 * n - 40, n / 49, n + 0.5, -n, float(n), n * peak(x)],
    "float": lambda x: float(x.max()) * float(peak(x)),
    "roots": lambda x: (math.sqrt(abs(peak(x))), math.sqrt(x.abs().max()), math.fabs(peak(x))),
    "extremes": lambda x: (max(1.0, peak(x)), min(peak(x), 0.5, x.min().item()), max(1, peak(x)), max(2.0, x.max())),
    "a factor": lambda x: x.mul_(peak(x)) + peak(x) * x - x / (1 + abs(peak(x))),
    "alpha": lambda x: x.add_(x.sign(), alpha=-0.5 * peak(x)),
    "a tensor for alpha": lambda x: x.add_(x.sign(), alpha=x.max() * 0.25),
    "weak types": lambda x: (x.bfloat16() * peak(x), x.int() + count(x), x.int() * peak(x), x.max().half() + peak(x)),
    "bounds": lambda x: (x.clamp(max=peak(x) - 1), x.masked_fill(x > 0, peak(x)), torch.full_like(x, peak(x))),
    "a list": lambda x: torch._foreach_mul([x, x + 1], [peak(x), 2.0]),
    "a snapshot": lambda x: ((top := x.max()).item(), top.add_(1).item(), x.zero_()),
    "a branch": lambda x: x.mul_(2) if peak(x) > 3 else x.neg(),
    "a branch on a tensor": lambda x: x.max() > 3 and x.min() < -3 and "wide",
    "a tie": lambda x: (a := peak(x.clamp(max=2.5))) >= 2.5 and not a > 2.5 and a == 2.5,
    "three branches": lambda x: [peak(x) > 4, count(x) != 3, math.isfinite(peak(x)), not x.isfinite().all()],
    "a loop": lambda x: next(k for k in range(9) if peak(x) < 4 * k),
    "closeness": lambda x: (x.allclose(x.round(), atol=0.4), torch.equal(x, x.abs()), torch.equal(x, x.new_ones(7))),
    "isinstance": lambda x: (isinstance(peak(x), float), isinstance(count(x), int), torch.is_tensor(peak(x)), -x),
    "attributes": lambda x: (hasattr(peak(x), "item"), peak(x) is None, peak(x) == "a", (x > 0).any().item() is True),
}


@pytest.mark.parametrize("name", EXACT)
def test_lazy_numbers_give_pythons_bits(name, device):
    compare(EXACT[name], tensors(SHAPES, device), exact=ROUNDED_ROOTS if name == "roots" else "alpha" not in name)


def test_functions(device):
    functions = (math.exp, math.log, math.log10, lambda a: a**0.5, lambda a: a**-1.5 + a**3)
    compare(lambda x: [f(abs(peak(x)) + 0.5) for f in functions], tensors(SHAPES, device), exact=False)


NEED_THE_VALUE = {
    "text": lambda x: f"{peak(x):.2f} {count(x)}",
    "int": lambda x: int(peak(x)) + round(peak(x)),
    "a size": lambda x: torch.ones(count(x)),
    "a key": lambda x: {3: "three"}.get(count(x)),
    "a remainder": lambda x: count(x) % 2,
    "a tensor": lambda x: torch.tensor(peak(x)),
    "an opaque op": lambda x: x.quantile(min(1.0, abs(peak(x)))) + torch.xlogy(x, abs(peak(x))),
    "NumPy": lambda x: float(numpy.float64(2) * peak(x) + numpy.abs(peak(x))),
    "a method": lambda x: peak(x).is_integer(),
    "json": lambda x: json.dumps(peak(x)),
    "type": lambda x: type(peak(x)) is float,
    "a huge int": lambda x: str(count(x) * 2**62),
    "a power of an int": lambda x: str(count(x) ** 40),
}


@pytest.mark.parametrize("name", NEED_THE_VALUE)
def test_what_needs_the_value_runs_row_by_row(name):
    compare(NEED_THE_VALUE[name], tensors(SHAPES), falls_back=True)


@pytest.mark.parametrize("odd", [0.0, -0.0, -2.0, math.inf, -math.inf, math.nan, 1e200, 1e30])
def test_where_python_raises(odd):
    functions = [lambda a: 1 / a, lambda a: a**0.5, lambda a: a**-2, lambda a: a**2, math.sqrt, math.log, math.exp]
    functions += [lambda a: max(a, 1.0), lambda a: min(1.0, a), lambda a: 1 / max(a, 0.0), lambda a: math.sqrt(9 - a)]
    xs = [torch.tensor(value, dtype=torch.float64) for value in (1.0, 4.0, odd, 0.25)]
    compare(lambda x: torch.ones(2, dtype=torch.float16).mul_(x).add_(1, alpha=x.item()), xs, None)
    for function in functions:
        compare(lambda x, function=function: (x.add_(0), function(x.item()))[1], xs, None, exact=False)


def test_nothing_is_written_before_the_guards_hold(device):
    def function(x):
        if x.mul_(2).transpose(0, -1).add_(1).max() > 9:
            return x.sub_(x.max())
        return x.max() > 3 or x.neg_()

    compare(function, tensors(SHAPES, device))


def test_a_wrong_guess_neither_raises_nor_prints(capsys):
    def checked(x):
        if not x.isfinite().all():
            print("not finite")
            warnings.warn("not finite", stacklevel=1)
            raise ValueError
        return x * 2

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compare(checked, tensors(SHAPES))
    assert not capsys.readouterr().out


def test_a_number_that_is_kept_is_a_real_one():
    kept = []
    fb.foreach_map(lambda x: kept.append(peak(x)), xs := tensors(SHAPES))
    assert kept == list(map(peak, xs)) and set(map(type, kept)) == {float}


def test_guards_on_overlapping_rows_or_on_draws():
    xs = tensors([(5,)] * 12)
    xs[7] = xs[0]
    compare(lambda x: x.mul_(3) if peak(x) < 9 else x.neg_(), xs, falls_back=True)
    compare(lambda x: peak(x.mul_(3)), xs)
    for function, falls_back in (
        (lambda x: x + 1 if peak(x + torch.rand_like(x)) > 3 else x, True),
        (lambda x: x + torch.rand_like(x) if peak(x) > 3 else x, False),
    ):
        want = outcome(lambda *given: (torch.manual_seed(0), row_by_row(*given))[1], function, xs[1:])
        with fb.explain() as report:
            assert_same(
                outcome(lambda *given: (torch.manual_seed(0), fb.foreach_map(*given))[1], function, xs[1:]), want
            )
        assert fell_back(report) == falls_back


@pytest.mark.parametrize("odd", [math.inf, -math.inf, math.nan, 1e30, 7.0])
@pytest.mark.parametrize("bound", [lambda x: x, lambda x: min(max(x, -9.0), 9.0)], ids=["as it is", "clamped"])
@pytest.mark.parametrize(
    "fill", [torch.Tensor.fill_, torch.full_like, lambda x, number: x.masked_fill_(x == 0, number)]
)
def test_a_number_that_does_not_fit_an_integer(fill, bound, odd):
    def outcome(each):
        values, counts = [torch.tensor(x) for x in (1.0, odd, 1.0, 1.0)], [torch.zeros(2).long() for _ in range(4)]
        try:
            return each(lambda value, count: fill(count, bound(value.item())), values, counts), counts
        except RuntimeError as error:
            return str(error), counts

    with fb.explain() as report:
        got = outcome(fb.foreach_map)
    assert_same(got, outcome(row_by_row))
    assert has_reason(report, reasons.NUMBER_WOULD_RAISE) == isinstance(got[0], str), str(report)


USES_OF_AN_INT = {
    "fill": lambda x, n: x.to(torch.int8).fill_(n),
    "full_like": lambda x, n: torch.full_like(x, n),
    "alpha": lambda x, n: x.add(x, alpha=n),
    "exponent": lambda x, n: x.pow(n),
    "clamp": lambda x, n: x.clamp(max=n),
    "size": lambda x, n: torch.zeros(n),
    "slice": lambda x, n: x[:n] * 2,
    "index": lambda x, n: x[n] * 2,
    "narrow": lambda x, n: x.narrow(0, n, 1) * 2,
    "expand": lambda x, n: x[:1].expand(n) * 2,
    "roll": lambda x, n: x.roll(n),
    "top": lambda x, n: x.topk(n).values,
}


@pytest.mark.parametrize("last", [2, 300])
@pytest.mark.parametrize("use", USES_OF_AN_INT)
def test_a_lazy_int_that_is_given_to_an_op(use, last):
    def outcome(each):
        xs, counts = [torch.arange(4) + k for k in range(4)], list(torch.tensor([1, 3, 0, last]))
        try:
            return each(lambda x, count: USES_OF_AN_INT[use](x, count.item()), xs, counts)
        except (RuntimeError, IndexError) as error:
            return str(error)

    assert_same(outcome(fb.foreach_map), outcome(row_by_row))
