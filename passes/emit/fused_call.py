"""The nodes that replace groups. A kernel's tables are read by csrc/runtime/graph/graph_call.cpp."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import has_side_effect

from ...backends.kernels import Kernel, label_for
from ...ir.body import Request
from ...jit import runtime
from ...ops import StrideRule
from ...ops.context import Slot
from ...plan.executable import Binding, Step, Task
from ...plan.program import Slices
from ...plan.signature import StrideInput


class Derivation(NamedTuple):
    """The sizes and strides of a result or a view: spelled out, or else as an elementwise op gives them."""

    sizes: list[tuple[int | None, int]] | None  # each a view and one of its dimensions, or None and the size
    strides: tuple[int, ...] | None = None  # contiguous, if there are sizes and no strides
    stride_rule: StrideRule = StrideRule.CONTIGUOUS
    operands: tuple[int | None, ...] = ()  # views, or None for a number
    stride_inputs: tuple[StrideInput, ...] = ()


class Number(NamedTuple):
    slot: Slot
    constant: complex
    argument: int | None = None  # that gives its value instead
    judge: Callable[[int, complex], None] | None = None


class Member(NamedTuple):
    """A view is the index of an argument, or `~n` for the new tensor that derivation n describes."""

    operands: list[Binding]
    slices: Slices | None
    derivations: list[Derivation]
    numbers: list[Number]


class Shared:
    """Copies of a graph hold the same one."""

    def __deepcopy__(self, memo: object) -> Shared:
        return self


@dataclass(eq=False, repr=False)
class FusedCall(Shared):
    request: Request
    members: list[Member]
    bumps: list[int]  # the arguments, or `~n` for result n, whose version goes up, once per mention
    ops: int
    arity: int
    native: Any = field(default=None, init=False)

    def bind(self, kernel: Kernel) -> None:
        tasks = [
            Task(
                plan=index,
                ops=[],
                operands=[member.operands[at]._replace(stored=kernel.stores[at]) for at in kernel.kept],
                numbers=[(at, number.slot.position, number.slot.part) for at, number in enumerate(member.numbers)],
                slices=member.slices,
            )
            for index, member in enumerate(self.members)
        ]
        steps = [Step(kernel.native, tasks)]
        self.native = runtime.load().GraphCall(steps, self.members, self.bumps, self.ops, self.arity)

    def __repr__(self) -> str:
        return f"FusedCall({len(self.members)} x [{', '.join(self.request.ops)}])"


@has_side_effect
def launch(call: FusedCall, *arguments: object) -> list[torch.Tensor]:
    """Returns the new tensors."""
    return call.native(arguments)


@dataclass(eq=False)
class ProductCalls(Shared):
    name: str
    ops: int
    native: Any = field(default=None, init=False, repr=False)

    def bind(self) -> None:
        self.native = runtime.load().ProductCalls(self.name, label_for(self.name))


@has_side_effect
def multiply(calls: ProductCalls, *arguments: object) -> list[torch.Tensor]:
    """Takes the arguments of each call in turn, and returns their results."""
    return calls.native(arguments)
