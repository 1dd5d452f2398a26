"""The form in which every way in hands work to the runtime. Read by csrc/runtime/launch/executable.h."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..ops.context import Part
from .program import Slices


class Binding(NamedTuple):
    """Of one operand of a kernel."""

    views: tuple[int, ...]  # none if it is an unwanted result
    stored: bool
    like: int | None = None  # the view that gives the sizes and strides instead
    scratch: int | None = None  # which of the plan's temporaries it lies in


class Task(NamedTuple):
    """One stage of a plan, to be done for every row that has the plan."""

    plan: int
    ops: list[int]
    operands: list[Binding]
    numbers: list[tuple[int, int, Part]]  # the op, the operand's position and the part
    slices: Slices | None
    frees: tuple[int, ...] = ()  # the temporaries that no later step needs


class Step(NamedTuple):
    kernel: Any  # None for an opaque op, whose tasks bind what it reads and then what it writes
    tasks: list[Task]
    label: int = -1  # of an opaque op, for reports
