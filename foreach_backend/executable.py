"""The form in which every way in hands work to the runtime. Read by csrc/runtime/launch/executable.h."""

from __future__ import annotations

from typing import Any, NamedTuple

from .ops.context import Part


class Task(NamedTuple):
    """One stage of a plan, to be done for every row that has the plan."""

    plan: int
    ops: list[int]
    operands: list[tuple[tuple[int, ...], bool]]  # the places, none if unwanted, and whether they are written
    numbers: list[tuple[int, int, Part]]  # the op, the operand's position and the part
    frees: list[int]  # temporaries that no later step needs


class Step(NamedTuple):
    kernel: Any  # None for ops that PyTorch runs
    tasks: list[Task]
