"""What the planner takes and gives."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..ir.body import Body
from ..ops import ShapeRule
from ..ops.context import Kind, Slot
from .signature import Signature


class Arrangement(NamedTuple):
    """What the planner knows of a view's sizes and strides. It never learns their values."""

    ones: tuple[bool, ...] = ()  # for each dimension, whether its size is 1
    order: Hashable = None  # equal for equal sizes laid out alike with no gap. None if there may be gaps or repeats.
    contiguous: bool = False
    expanded: bool = False  # it has repeats, and no gaps


@dataclass
class View:
    """One view of memory. Two views overlap if they share a segment."""

    dtype: torch.dtype
    domain: Hashable  # equal for equal shapes on one device
    scalar: bool  # 0-dim
    segments: range
    fresh: int | None = None  # if a fusable op allocates its memory: that op's output
    live: bool = True  # needed after the program
    arrangement: Arrangement = Arrangement()
    alias: int | None = None  # the first view with the very same elements, which may be itself
    source: Source | None = None  # of a view that the planner has added
    temporary: bool = False  # the planner finds that it may never exist


class Source(NamedTuple):
    """How to bind an operand, in the given program's views."""

    memory: int
    like: int | None = None  # the sizes and strides are this view's


class Space(NamedTuple):
    """What an op needs of its kernel's axes."""

    domain: Hashable = None
    reduced: tuple[bool, ...] = ()  # for each dimension. None of them for an op that needs a kernel without slices.
    ones: tuple[bool, ...] = ()
    short: bool = False  # a slice can be visited several times in one kernel

    def fits(self, other: Space) -> bool:
        return self[:2] == other[:2]

    def is_crossed_by(self, other: Space) -> bool:
        """True if this one reduces short slices, and the other their columns."""
        in_slices = self.short and self.reduced == tuple(sorted(self.reduced)) and len(set(self.reduced)) == 2
        return in_slices and other[:2] == (self.domain, tuple(not reduced for reduced in self.reduced))

    def aligns(self, view: View) -> bool:
        """True if the view, broadcast to the domain, has one element for each slice."""
        ones = (True,) * (len(self.ones) - len(view.arrangement.ones)) + view.arrangement.ones
        expected = tuple(reduced or one for reduced, one in zip(self.reduced, self.ones))
        return bool(self.reduced) and view.arrangement.contiguous and not view.scalar and ones == expected


@dataclass
class Op:
    """A fusable call if it has a signature, and otherwise something that PyTorch runs."""

    signature: Signature | None = None
    operands: tuple[tuple[int, ...], ...] = ()  # views per operand: none for a number, several for a list
    output: int = -1
    domain: Hashable = None  # of the elements it visits
    scalar: bool = False  # 0-dim arithmetic
    reads: tuple[int, ...] = ()  # of a plain op
    writes: tuple[int, ...] = ()
    opaque: str | None = None  # the name of a plain op that runs like a launch, together with the others of its level
    after: tuple[int, ...] = ()  # plain ops whose Python results it takes
    covers: tuple[int, ...] | None = None  # the given ops that it stands for, if not just itself
    epoch: int = 0  # ops of different epochs have a barrier between them, which may touch any memory
    wave: int = 0  # all of a wave runs before any of the next
    detached: bool = False  # never shares a kernel with what feeds it
    short: bool = False  # of a reduction: see Space
    space: Space | None = None
    per_slice: bool = False  # it works on the results of its space's reductions
    given: Op | None = None  # as it was before its views were aligned

    @property
    def is_elementwise(self) -> bool:
        if self.signature is None:
            return False
        return self.signature.shape is ShapeRule.BROADCAST and not (self.in_memory or self.signature.is_random)

    @property
    def is_indexed(self) -> bool:
        return self.signature is not None and self.signature.shape.is_indexed

    @property
    def creates(self) -> bool:
        """It is fusable, and its result is new."""
        return self.signature is not None and self.signature.destination is None

    @property
    def reduces_scalar(self) -> bool:
        """A reduction of a 0-dim tensor loops over it as an array of one."""
        return self.signature is not None and self.signature.reduces and self.signature.args[0].kind is Kind.SCALAR

    @property
    def in_memory(self) -> Collection[int]:
        """The views that it does not reach element by element, so that no register can stand for them."""
        if self.signature is None:
            return ()
        if self.signature.shape.is_indexed:
            return self.operands[0] + self.operands[2]
        return self.operands[-1] if self.signature.args[-1].kind is Kind.LIST else ()

    def reduces_into(self, view: int) -> bool:
        return self.signature is not None and self.signature.reduces and view == self.output

    def slices_at(self, view: int) -> Space | None:
        """Its space, if it sees one element of the view for each slice."""
        has_results = self.space is not None and bool(self.space.reduced) and self.reduces_into(view)
        return self.space if self.per_slice or has_results else None

    def inputs(self) -> Iterator[int]:
        return itertools.chain(self.reads, *self.operands)

    def outputs(self) -> tuple[int, ...]:
        return self.writes if self.signature is None else (self.output,)


@dataclass
class Program:
    views: list[View] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)

    def call(self, signature: Signature, operands: tuple[tuple[int, ...], ...], output: int, short: bool = False) -> Op:
        position = _VISITED.get(signature.shape)
        visited = self.views[output if position is None else (operands[position] or operands[2])[0]]
        return Op(signature, operands, output, visited.domain, visited.scalar and not signature.reduces, short=short)


# The operand whose elements an op visits, if those are not its result's. A scatter of a number visits its index.
_VISITED = {ShapeRule.REDUCE: 0, ShapeRule.DOT: 0, ShapeRule.SCATTER: 3, ShapeRule.INDEX_COPY: 3}


class Time(NamedTuple):
    level: int
    piece: int  # -1 for plain ops that are not opaque, which open their level; above 0 where a long chain is cut


class NumberRef(NamedTuple):
    op: int
    slot: Slot


class Slices(NamedTuple):
    """How a tensor's dimensions fall on a body's axes."""

    like: int  # the view that has the sizes
    reduced: int  # a bit for each dimension, from the first


@dataclass
class Stage:
    """One tensor's part of a kernel call or, without a body, one plain op."""

    time: Time
    ops: list[int]  # the given ops that are done once it has run
    opaque: str | None = None  # as for an Op
    body: Body | None = None
    operands: list[tuple[Source, ...]] = field(default_factory=list)  # in the body's order
    slices: Slices | None = None
    stores: list[bool] = field(default_factory=list)
    numbers: list[NumberRef] = field(default_factory=list)
    device: torch.device = torch.device("cpu")
    spliced: list[Op] = field(default_factory=list)  # the given ops in the body, repeated ones included
    names: tuple[str, ...] = ()
    splats: frozenset[int] = frozenset()  # the operands that seem to have one value for each slice

    def uses(self, operand: int) -> bool:
        assert self.body is not None
        return self.stores[operand] or operand in self.body.loaded
