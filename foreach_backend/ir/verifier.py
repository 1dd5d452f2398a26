"""Checks a body before it becomes a kernel, so that a fault in planning or lowering cannot become a wrong value."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ..errors import BuildError
from .body import Axes, Body, Instr, Map, Operand
from .dtypes import C_TYPES
from .opcodes import ARITHMETIC, ARITIES, COMPARISONS, MATH_FUNCTIONS, Opcode


def verify(body: Body) -> None:
    if fault := next(_faults(body), None):
        raise BuildError(f"a kernel's body is malformed, which is a fault of foreach_backend: {fault}")


def _faults(body: Body) -> Iterator[str]:
    for index, instr in enumerate(body.instrs):
        if not all(0 <= arg < index for arg in instr.args):
            yield f"v{index} uses a value that is not defined before it"
        elif fault := _arity_fault(instr) or _type_fault(body, instr):
            yield f"v{index} ({instr.opcode.name.lower()}) {fault}"
    for at, operand in enumerate(body.operands):
        if fault := _operand_fault(body, operand):
            yield f"x{at} {fault}"
    for index, (axes, rounds) in enumerate(zip(body.axes, body.rounds)):
        if rounds and (axes == Axes.NONE) == body.has_slices:
            yield f"v{index} uses a reduction of the whole tensor inside a loop"
        args = {body.axes[arg] for arg in body.instrs[index].args}
        if body.crosses and axes == Axes.ALL and args & {Axes.KEPT, Axes.REDUCED}:
            yield f"v{index} spreads a value over a slice or a column, in a body with crossing reductions"


def _arity_fault(instr: Instr) -> str | None:
    if instr.opcode is Opcode.MATH and instr.detail not in MATH_FUNCTIONS:
        return f"calls `{instr.detail}`, which is not in MATH_FUNCTIONS"
    arity = MATH_FUNCTIONS[instr.detail] if instr.opcode is Opcode.MATH else ARITIES[instr.opcode]
    return None if len(instr.args) == arity else f"takes {arity} arguments"


def _type_fault(body: Body, instr: Instr) -> str | None:
    """Types are those in registers, where the narrow floats are floats."""
    own, given = C_TYPES[instr.dtype].value, [C_TYPES[body.instrs[arg].dtype].value for arg in instr.args]
    if instr.opcode is Opcode.LOAD:
        right = 0 <= instr.detail < len(body.operands) and body.operands[instr.detail].dtype == instr.dtype
    elif instr.opcode in ARITHMETIC or instr.opcode in (Opcode.REDUCE, Opcode.ACCUMULATE):
        right = set(given) == {own}
    elif instr.opcode in COMPARISONS:
        right = given[0] == given[1] and instr.dtype == torch.bool
    elif instr.opcode is Opcode.BITCAST:
        right = body.instrs[instr.args[0]].dtype.itemsize == instr.dtype.itemsize
    else:
        right = instr.opcode is not Opcode.SELECT or given == ["bool", own, own]
    return None if right else f"cannot give {own} from ({', '.join(given)})"


def _operand_fault(body: Body, operand: Operand) -> str | None:
    if (operand.map is Map.INDEXED) != (operand.indices is not None and operand.dim is not None):
        return "has an index only if it is indexed"
    if body.has_slices and operand.axes and operand.map is not Map.STRIDED:
        return "is not strided, in a body with slices"
    if operand.result is None:
        return None
    if operand.map not in (Map.STRIDED, Map.INDEXED) or (body.has_slices and not operand.axes):
        return "cannot be written"
    if body.instrs[operand.result].dtype != operand.dtype:
        return f"is given a {body.instrs[operand.result].dtype}"
    return "is given a value that has more axes" if body.axes[operand.result] | operand.axes != operand.axes else None
