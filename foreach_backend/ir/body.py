"""The body: a typed SSA program for one tensor, free of shapes, addresses and scalar values.

A body runs over two logical axes, each of which stands for any number of a tensor's dimensions and gets its extent at
launch. A reduction removes the REDUCED axis, or both. Beside the first kind, a *crossing* one may remove the KEPT axis.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntEnum, IntFlag
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch

from .opcodes import Accumulator, Opcode


class Axes(IntFlag):
    """Those along which an operand or a value varies."""

    NONE = 0
    KEPT = 1
    REDUCED = 2
    ALL = 3


class Map(IntEnum):
    """How a position on an operand's axes leads to its value."""

    STRIDED = 0  # by strides given at launch, which covers broadcasts and views. Along one axis it is contiguous.
    HOST = 1  # a 0-dim CPU tensor beside CUDA operands, passed by value
    LISTED = 2  # by a table of 0-dim tensors: one for each element or, with no axes, the items of an accumulation
    INDEXED = 3  # by strides, except along one dimension, where another operand gives the position
    POSITION = 4  # the value says where the element lies in the grid of ATen's random kernels


class Reduction(NamedTuple):
    accumulator: Accumulator
    removes: Axes = Axes.ALL


class Instr(NamedTuple):
    opcode: Opcode
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    detail: Any = None


class Operand(NamedTuple):
    dtype: torch.dtype
    axes: Axes
    map: Map = Map.STRIDED
    result: int | None = None  # the value to store there, if any
    indices: int | None = None  # of an INDEXED one: the operand that holds the positions,
    dim: int | None = None  # the number that names the dimension,
    by_vector: bool = False  # whether there is one position for each slice,
    wraps: bool = False  # and whether negative ones count from the end
    splat: bool = False  # it is likely to hold one value for each slice, which a CPU kernel then keeps in a register


@dataclass(frozen=True)
class Body:
    operands: tuple[Operand, ...]
    instrs: tuple[Instr, ...]

    @property
    def has_loop(self) -> bool:
        return any(operand.axes for operand in self.operands)

    @cached_property
    def has_slices(self) -> bool:
        """False if nothing tells the axes apart, so that the elements may be visited in any order."""
        return self.crosses or self._has(Axes.KEPT)

    @cached_property
    def crosses(self) -> bool:
        """It has results for the columns as well as for the slices."""
        return self._has(Axes.REDUCED)

    def _has(self, axes: Axes) -> bool:
        return axes in self.axes or any(operand.axes == axes for operand in self.operands)

    def indices(self, opcode: Opcode) -> list[int]:
        return [index for index, instr in enumerate(self.instrs) if instr.opcode is opcode]

    @cached_property
    def loaded(self) -> set[int]:
        loads = {self.instrs[index].detail for index in self.indices(Opcode.LOAD)}
        return loads | {operand.indices for operand in self.operands if operand.indices is not None}

    @cached_property
    def axes(self) -> list[Axes]:
        """Of each value."""
        found: list[Axes] = []
        for instr in self.instrs:
            if instr.opcode is Opcode.LOAD:
                found.append(self.operands[instr.detail].axes)
            elif instr.opcode is Opcode.REDUCE:
                found.append(Axes.ALL ^ instr.detail.removes)
            else:
                found.append(reduce(operator.or_, (found[arg] for arg in instr.args), Axes.NONE))
        return found

    @cached_property
    def rounds(self) -> list[int]:
        """For each value, how many passes over the elements must have ended before it is known."""
        found: list[int] = []
        for instr in self.instrs:
            found.append(max((found[arg] for arg in instr.args), default=0) + (instr.opcode is Opcode.REDUCE))
        return found

    def on_scalars(self) -> Body:
        """This body as it looks when every operand is 0-dim."""
        flat = (o._replace(axes=Axes.NONE) if o.map is Map.STRIDED and o.axes == Axes.ALL else o for o in self.operands)
        return replace(self, operands=tuple(flat))

    def splatting(self, chosen: Collection[int]) -> Body:
        return replace(self, operands=tuple(x._replace(splat=at in chosen) for at, x in enumerate(self.operands)))

    def storing(self, stores: tuple[bool, ...]) -> tuple[Body, list[int]]:
        """Keep only the chosen stores. Also returns the indices of the operands that remain."""
        kept = [index for index, stored in enumerate(stores) if stored or index in self.loaded]
        operands = (
            operand._replace(
                result=operand.result if stores[at] else None,
                indices=None if operand.indices is None else kept.index(operand.indices),
            )
            for at, operand in enumerate(self.operands)
            if at in kept
        )
        instrs = (x._replace(detail=kept.index(x.detail)) if x.opcode is Opcode.LOAD else x for x in self.instrs)
        return Body(tuple(operands), tuple(instrs)), kept

    def __str__(self) -> str:
        def typed(dtype: torch.dtype, axes: Axes) -> str:
            names = (name for name in ("kept", "reduced") if axes & Axes[name.upper()])
            return f"{str(dtype).removeprefix('torch.')}[{', '.join(names)}]"

        lines = []
        for at, operand in enumerate(self.operands):
            by = "" if operand.indices is None else f" by x{operand.indices} along number {operand.dim}"
            lines.append(f"x{at}: {typed(operand.dtype, operand.axes)} {operand.map.name.lower()}{by}")
        for index, (opcode, dtype, args, detail) in enumerate(self.instrs):
            words = [opcode.name.lower(), *_describe(opcode, detail), *(f"v{arg}" for arg in args)]
            lines.append(f"v{index}: {typed(dtype, self.axes[index])} = {' '.join(words)}")
        stores = (
            f"x{at} <- v{operand.result}" for at, operand in enumerate(self.operands) if operand.result is not None
        )
        return "\n".join([*lines, *stores])


def _describe(opcode: Opcode, detail: Any) -> list[str]:
    if isinstance(detail, Reduction):
        return [detail.accumulator.name.lower(), f"over {str(detail.removes.name).lower()}"]
    if opcode is Opcode.LOAD:
        return [f"x{detail}"]
    return [] if detail is None else [str(getattr(detail, "name", detail)).lower()]


class Request(NamedTuple):
    """For a kernel."""

    body: Body
    stores: tuple[bool, ...]
    device: torch.device
    ops: tuple[str, ...]  # their names, for people
