"""Random numbers at a given place in a generator's stream, as ATen's CUDA kernels turn bits into them.

These are the ops of foreach_backend/backends/random_ops.py. `self` gives only the size and the dtype.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import torch

from ..ir.builder import Value
from ..ir.opcodes import Distribution, Opcode
from .context import Arg, Context
from .table import Promotion, StrideRule, op

_TRAITS: dict[str, Any] = {"promotion": Promotion.SELF, "stride_rule": StrideRule.CONTIGUOUS}


class RandomOp(IntEnum):
    UNIFORM = 0
    NORMAL = 1
    BERNOULLI = 2
    INTEGERS = 3

    @property
    def op(self) -> Any:
        return getattr(torch.ops.foreach_backend, f"random_{self.name.lower()}").default

    def fill(self, tensor: torch.Tensor, a: Any, b: Any, generator: torch.Generator) -> torch.Tensor:
        if self is RandomOp.BERNOULLI:
            return tensor.bernoulli_(a, generator=generator)
        method = {RandomOp.UNIFORM: "uniform_", RandomOp.NORMAL: "normal_", RandomOp.INTEGERS: "random_"}[self]
        return getattr(tensor, method)(a, b, generator=generator)


def _draw(c: Context, distribution: Distribution, seed: Arg, offset: Arg) -> Value:
    stream = c.read(seed, torch.int64), c.read(offset, torch.int64), c.emit(Opcode.LOAD, torch.int64)
    dtype = torch.int32 if distribution is Distribution.BITS else torch.float32
    return c.emit(Opcode.RANDOM, dtype, *stream, detail=distribution)


@op("random_uniform", **_TRAITS)
def uniform(c: Context, self: Arg, low: Arg, high: Arg, seed: Arg, offset: Arg) -> Value:
    start, stop = c(low), c(high)
    value = c.round(c.apply(Opcode.FMA, _draw(c, Distribution.UNIFORM, seed, offset), c.round(stop - start), start))
    return c.where(value.equals(stop), start, value)


@op("random_normal", **_TRAITS)
def normal(c: Context, self: Arg, mean: Arg, std: Arg, seed: Arg, offset: Arg) -> Value:
    return c.apply(Opcode.FMA, _draw(c, Distribution.NORMAL, seed, offset), c.wide(std), c.wide(mean))


@op("random_bernoulli", **_TRAITS)
def bernoulli(c: Context, self: Arg, p: Arg, unused: Arg, seed: Arg, offset: Arg) -> Value:
    return _draw(c, Distribution.UNIFORM, seed, offset) < c.read(p, torch.float32)


@op("random_integers", **_TRAITS)
def integers(c: Context, self: Arg, low: Arg, high: Arg, seed: Arg, offset: Arg) -> Value:
    start = c.read(low, torch.int64)
    bits, span = _draw(c, Distribution.BITS, seed, offset), (c.read(high, torch.int64) - start).to(torch.int32)
    # The unsigned remainder, from that of the upper 31 bits: a 64-bit division would take a subroutine and spill.
    upper = c.apply(Opcode.RIGHT_SHIFT, bits, 1) & 0x7FFFFFFF
    rest = c.apply(Opcode.FMOD, upper, span) * 2 + (bits & 1)
    return c.where(rest < span, rest, rest - span).to(torch.int64) + start
