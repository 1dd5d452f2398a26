"""The node that replaces a group. Its tables are read by csrc/runtime/graph/fused_call.cpp."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch.fx import has_side_effect

from ..jit import runtime
from ..kernels import Kernel, Request
from ..ops import Layout, Shape
from ..ops.context import Slot
from ..signature import LayoutInput


class Source(IntEnum):
    ARGUMENT = 0
    RESULT = 1  # a new tensor, with the sizes and strides of a step
    UNWANTED = 2
    ARGUMENTS = 3  # a list


class Operand(NamedTuple):
    source: Source
    indices: tuple[int, ...] = ()
    stored: bool = False


class Step(NamedTuple):
    """One op of a member, as far as the sizes and strides of its result go."""

    shape: Shape
    layout: Layout
    operands: list[int | None]  # an argument, `~n` for step n, or None for a number
    layout_inputs: tuple[LayoutInput, ...] = ()


class Number(NamedTuple):
    slot: Slot
    constant: complex
    argument: int | None = None  # that gives its value instead
    judge: Callable[[int, complex], None] | None = None


class Member(NamedTuple):
    operands: list[Operand]
    steps: list[Step]
    numbers: list[Number]


@dataclass(eq=False, repr=False)
class FusedCall:
    request: Request
    members: list[Member]
    bumps: list[int]  # arguments whose version goes up, once per mention
    ops: int
    arity: int
    native: Any = field(default=None, init=False)

    def bind(self, kernel: Kernel) -> None:
        members = [
            member._replace(operands=[member.operands[at]._replace(stored=kernel.stores[at]) for at in kernel.kept])
            for member in self.members
        ]
        self.native = runtime.load().FusedCall(kernel.native, members, self.bumps, self.ops, self.arity)

    def __deepcopy__(self, memo: object) -> FusedCall:
        return self

    def __repr__(self) -> str:
        return f"FusedCall({len(self.members)} x [{', '.join(self.request.ops)}])"


@has_side_effect
def launch(call: FusedCall, *arguments: object) -> list[torch.Tensor]:
    """Returns the new tensors."""
    return call.native(arguments)
