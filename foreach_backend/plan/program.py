"""What the planner takes and gives."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..ir import Body
from ..ops.context import Slot
from ..signature import Signature


@dataclass
class Place:
    """One view of memory. Two places overlap if they share a segment."""

    dtype: torch.dtype
    domain: Hashable  # equal for equal shapes on one device
    scalar: bool  # 0-dim
    segments: range
    temporary: bool = False  # made by a fusable op and overlapping nothing, so it may never exist
    live: bool = True  # needed after the program


@dataclass
class Op:
    """A fusable call if it has a signature, and otherwise something that PyTorch runs."""

    signature: Signature | None = None
    operands: tuple[tuple[int, ...], ...] = ()  # places per operand: none for a number, several for a list
    output: int = -1
    domain: Hashable = None  # of the elements it visits
    scalar: bool = False  # 0-dim arithmetic
    reads: tuple[int, ...] = ()  # of a plain op
    writes: tuple[int, ...] = ()
    after: tuple[int, ...] = ()  # plain ops whose Python results it takes
    covers: tuple[int, ...] | None = None  # the given ops that it stands for, if not just itself
    epoch: int = 0  # ops of different epochs have a barrier between them, which may touch any memory
    detached: bool = False  # never shares a kernel with what feeds it

    def inputs(self) -> Iterator[int]:
        yield from self.reads
        for places in self.operands:
            yield from places

    def outputs(self) -> tuple[int, ...]:
        return self.writes if self.signature is None else (self.output,)


@dataclass
class Program:
    places: list[Place] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    def call(self, signature: Signature, operands: tuple[tuple[int, ...], ...], output: int) -> Op:
        visited = self.places[operands[0][0] if signature.reduces else output]
        return Op(signature, operands, output, visited.domain, visited.scalar and not signature.reduces)


class Time(NamedTuple):
    level: int
    piece: int  # -1 for plain ops, which open their level; above 0 where a long chain is cut


class NumberRef(NamedTuple):
    op: int
    slot: Slot


@dataclass
class Stage:
    """One tensor's share of a kernel call or, without a body, one plain op."""

    time: Time
    ops: list[int]  # the given ops that are done once it has run
    body: Body | None = None
    operands: list[tuple[int, ...]] = field(default_factory=list)  # places, in the body's order
    stores: list[bool] = field(default_factory=list)
    numbers: list[NumberRef] = field(default_factory=list)
    device: torch.device = torch.device("cpu")
    spliced: list[Op] = field(default_factory=list)  # the ops in the body, repeated ones included
    names: tuple[str, ...] = ()

    def uses(self, operand: int) -> bool:
        assert self.body is not None
        return self.stores[operand] or operand in self.body.loaded
