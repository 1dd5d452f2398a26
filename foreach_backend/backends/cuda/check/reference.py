"""Runs a body with ATen's ops on the CPU. Values have the dimensions (member, outer, reduced, inner)."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from ....ir.body import Axes, Body, Instr
from ....ir.dtypes import is_integral
from ....ir.opcodes import Accumulator, Opcode
from . import philox
from .bounds import Bounded
from .instructions import cast, compute, in_register

_DIMS = {Axes.ALL: (1, 2, 3), Axes.KEPT: (1, 3), Axes.REDUCED: (2,)}
# Of the sum of the magnitudes. A kernel compensates its sums, so this does not grow with their length.
_SUM_EPSILONS = 16
# A deviation is not compensated, and a thread may add some hundred terms.
_DEVIATION_EPSILONS = 1024


def evaluate(
    body: Body, shape: tuple[int, ...], loads: Mapping[int, torch.Tensor], numbers: list[torch.Tensor]
) -> dict[int, Bounded]:
    """What each stored operand must hold. A list's items lie along a fifth dimension."""
    values: list[Bounded] = []
    for instr in body.instrs:
        args, kind = [values[arg] for arg in instr.args], in_register(instr.dtype)
        match instr.opcode:
            case Opcode.LOAD:
                value = Bounded(loads[instr.detail].to(kind))
            case Opcode.NUMBER:
                value = Bounded(numbers[instr.detail].view(-1, 1, 1, 1))
            case Opcode.CONSTANT:
                value = _constant(instr.detail, kind)
            case Opcode.COUNT:
                axes = Axes.KEPT if instr.detail == Axes.KEPT else Axes.REDUCED if body.has_slices else Axes.ALL
                value = _constant(math.prod(shape[dim] for dim in _DIMS[axes]), kind)
            case Opcode.REDUCE:
                value = _reduce(instr.detail.accumulator, args[0], shape, _DIMS[instr.detail.removes])
            case Opcode.ACCUMULATE:
                value = _accumulate(instr, *args)
            case Opcode.RANDOM:
                seed, offset, position = (arg.value for arg in args)
                value = philox.draw(instr.detail, seed, offset, position)
            case _:
                value = compute(instr, args, body.instrs[instr.args[0]].dtype)
        values.append(value)
    return {at: values[operand.result] for at, operand in enumerate(body.operands) if operand.result is not None}


def _constant(number: float, dtype: torch.dtype) -> Bounded:
    literal = torch.full((1, 1, 1, 1), number, dtype=torch.float64 if isinstance(number, float) else torch.int64)
    return Bounded(literal.to(dtype))


def _accumulate(instr: Instr, total: Bounded, items: Bounded) -> Bounded:
    step = instr._replace(opcode=instr.detail)
    for item in items.value.unbind(-1):
        total = cast(compute(step, [total, Bounded(item)], instr.dtype), instr.dtype)
    return total


def _reduce(accumulator: Accumulator, x: Bounded, shape: tuple[int, ...], dims: tuple[int, ...]) -> Bounded:
    dtype, terms, errors = x.value.dtype, x.value.expand(shape), x.bound.expand(shape)
    if accumulator in (Accumulator.MAX, Accumulator.MIN):
        best = terms.amax(dims, True) if accumulator is Accumulator.MAX else terms.amin(dims, True)
        # The order decides which of two zeros wins.
        has_two_zeros = (best == 0) & ((terms == 0) & terms.signbit()).any(dims, True)
        return Bounded(best).widened(errors.amax(dims, True)).unbounded_where(has_two_zeros)
    if is_integral(dtype):
        return Bounded(terms.sum(dims, True, dtype=dtype)).widened(errors.sum(dims, True))
    terms, epsilon = terms.double(), torch.finfo(dtype).eps
    if accumulator is Accumulator.DEVIATION:
        total = (terms - terms.mean(dims, True)).square().sum(dims, True)
        moved = errors.square().sum(dims, True)
        own = _DEVIATION_EPSILONS * epsilon * (total * terms.square().sum(dims, True)).sqrt()
        return Bounded(total.to(dtype)).widened(own + 2 * (total * moved).sqrt() + moved)
    total, magnitudes = terms.sum(dims, True) + 0.0, terms.nan_to_num(0, 0, 0).abs().sum(dims, True)
    result = Bounded(total.to(dtype)).widened(errors.sum(dims, True))
    result = result.widened(torch.where(total.isfinite(), _SUM_EPSILONS * epsilon * magnitudes, 0))
    return result.unbounded_where(magnitudes > torch.finfo(dtype).max)
