"""The body: a typed SSA program for one tensor, free of shapes, addresses and scalar values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, IntEnum
from functools import cached_property
from typing import NamedTuple

import torch


class Role(IntEnum):
    """How a kernel reaches an operand."""

    ARRAY = 0  # one value per element
    UNIFORM = 1  # a 0-dim tensor
    HOST = 2  # a 0-dim CPU tensor beside CUDA operands, passed by value
    STACK = 3  # 0-dim tensors read as the elements of one array
    LIST = 4  # 0-dim tensors read in order by a fold


class Code(Enum):
    """What an instruction does, and so what its `detail` holds."""

    LOAD = "load"  # operand index
    NUMBER = "number"  # index of a Python number passed at launch
    EXPR = "expr"  # C++ expression over {0}, {1}, ...
    MATH = "math"  # function of the C math library, which the CPU applies to whole tiles
    REDUCE = "reduce"  # accumulator of csrc/kernel/reduce.h
    COUNT = "count"  # nothing: the value is the number of elements
    FOLD = "fold"  # C++ expression over the running value {0} and the next item {1}
    NONZERO = "nonzero"  # nothing: passes a divisor on, and fails the launch if it is zero


class Phase(IntEnum):
    """When a value is computed."""

    BEFORE = 0  # once per tensor
    ELEMENT = 1
    AFTER = 2  # once per tensor, from its reductions


class Instr(NamedTuple):
    code: Code
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    detail: str | int = ""


class Operand(NamedTuple):
    dtype: torch.dtype
    role: Role
    result: int | None = None  # the value to store there, if any


@dataclass(frozen=True)
class Body:
    operands: tuple[Operand, ...]
    instrs: tuple[Instr, ...]

    @property
    def has_loop(self) -> bool:
        return any(operand.role in (Role.ARRAY, Role.STACK) for operand in self.operands)

    def indices(self, code: Code) -> list[int]:
        return [index for index, instr in enumerate(self.instrs) if instr.code is code]

    @cached_property
    def loaded(self) -> set[int]:
        return {int(self.instrs[index].detail) for index in self.indices(Code.LOAD)}

    def phases(self) -> list[Phase]:
        phases: list[Phase] = []
        for instr in self.instrs:
            if instr.code is Code.LOAD:
                varies = self.operands[int(instr.detail)].role in (Role.ARRAY, Role.STACK)
                phases.append(Phase.ELEMENT if varies else Phase.BEFORE)
            elif instr.code is Code.REDUCE:
                phases.append(Phase.AFTER)
            else:
                inputs = {phases[arg] for arg in instr.args}
                assert not {Phase.ELEMENT, Phase.AFTER} <= inputs, "a reduction feeds its own loop"
                phases.append(max(inputs, default=Phase.BEFORE))
        return phases

    def outline(self) -> Body:
        """This body as it looks when every operand is 0-dim."""
        flat = (o._replace(role=Role.UNIFORM) if o.role is Role.ARRAY else o for o in self.operands)
        return replace(self, operands=tuple(flat))

    def storing(self, stores: tuple[bool, ...]) -> tuple[Body, list[int]]:
        """Keep only the chosen stores. Also returns the indices of the operands that remain."""
        loaded = self.loaded
        kept = [index for index, stored in enumerate(stores) if stored or index in loaded]
        operands = (self.operands[i] if stores[i] else self.operands[i]._replace(result=None) for i in kept)
        instrs = (
            instr._replace(detail=kept.index(int(instr.detail))) if instr.code is Code.LOAD else instr
            for instr in self.instrs
        )
        return Body(tuple(operands), tuple(instrs)), kept


class Request(NamedTuple):
    """For a kernel."""

    body: Body
    stores: tuple[bool, ...]
    device: torch.device
    ops: tuple[str, ...]  # their names, for people
