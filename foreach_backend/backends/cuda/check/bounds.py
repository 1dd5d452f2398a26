"""Values with a bound on their error, so that a check tells rounding from a fault.

Most instructions are correctly rounded, and a kernel must give their bits. A math function or a sum may be off by a few
ulp, and a later instruction may magnify that without limit. So each element has its own bound.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ....ir.dtypes import is_integral

# An error above this share of its value counts as unbounded, so no bounded value can change its sign or reach 0.
_WIDEST = 1 / 8


class Bounded(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor | None = None  # in float64. It is None if all elements are exact, and infinite for any value.

    @property
    def bound(self) -> torch.Tensor:
        return torch.zeros((), dtype=torch.float64) if self.error is None else self.error

    def widened(self, more: torch.Tensor) -> Bounded:
        error = self.bound + more
        if not error.any():
            return Bounded(self.value)
        limit = 0 if is_integral(self.value.dtype) else _WIDEST * self.value.abs().nan_to_num(0, 0)
        return Bounded(self.value, torch.where(error <= limit, error, math.inf).expand(self.value.shape))

    def unbounded_where(self, mask: torch.Tensor) -> Bounded:
        return self.widened(_infinite_where(mask))

    def rounded_within(self, epsilons: int, beside: torch.Tensor | float = 0) -> Bounded:
        """Adds an op's own error, which is relative to the result's magnitude plus `beside`."""
        limits = torch.finfo(self.value.dtype)
        error = epsilons * limits.eps * (self.value.abs().double() + beside) + limits.tiny
        return self.widened(torch.where(self.value.isfinite(), error, 0))

    def excludes(self, given: torch.Tensor) -> torch.Tensor:
        return _distance(given, self.value) > self.bound


def apply(function: Callable[..., torch.Tensor], *args: Bounded) -> Bounded:
    """`function` must be monotonic within each argument's error, so that its extremes lie at the corners."""
    value = function(*(arg.value for arg in args))
    inexact = {id(arg): arg for arg in args if arg.error is not None}
    if not inexact:
        return Bounded(value)
    ends = {key: _ends(arg) for key, arg in inexact.items() if not is_integral(arg.value.dtype)}
    errors = [_infinite_where(arg.bound.isinf()) for arg in inexact.values()]
    for corner in itertools.product(*ends.values()) if ends else ():
        moved = dict(zip(ends, corner))
        errors.append(_distance(function(*(moved.get(id(arg), arg.value) for arg in args)), value))
    return Bounded(value).widened(functools.reduce(torch.maximum, errors))


def _ends(arg: Bounded) -> tuple[torch.Tensor, torch.Tensor]:
    step = arg.bound.nan_to_num(posinf=0) * (1 + 1j if arg.value.is_complex() else 1)
    return (arg.value - step).to(arg.value.dtype), (arg.value + step).to(arg.value.dtype)


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Two NaNs are equal, and a NaN is infinitely far from any number."""
    if is_integral(a.dtype):
        return _infinite_where(a != b)
    distance = (a - b).abs().double().nan_to_num(math.inf, math.inf)
    return distance.masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _infinite_where(mask: torch.Tensor) -> torch.Tensor:
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(mask, math.inf)
