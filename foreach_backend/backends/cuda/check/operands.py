"""Lays out the operands of all cases in one buffer, which takes one copy to the device and one back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ....ir.body import Axes, Body, Map, Operand
from ....ir.dtypes import is_integral
from ....ir.opcodes import Opcode
from .cases import Case, Layout

# In elements. It keeps any dtype aligned, and lies between any two written tensors to show a stray store.
_MARGIN = 16
_SPECIAL_VALUES = (0.0, -0.0, 1.0, -1.0, 2.0, 0.5, math.inf, -math.inf, math.nan)
# Definitions choose a formula by such numbers.
_SPECIAL_NUMBERS = (0.0, 1.0, -1.0, 2.0, -2.0, 3.0, 0.5, -0.5, 0.3, -1.7)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Argument(NamedTuple):
    """One operand of one member."""

    address: int
    sizes: Sequence[int] = ()
    strides: Sequence[int] = ()
    items: Sequence[int] = ()  # the addresses of a list


class Member(NamedTuple):
    """Read by csrc/runtime/launch/trial.cpp."""

    operands: list[Argument]
    numbers: list[int]  # their bits
    sizes: Sequence[int]
    reduced: int = 1 << 1  # a bit for each dimension


class Placement(NamedTuple):
    """Of one operand for all members of a case. It counts in elements from the start of the buffer."""

    dtype: torch.dtype
    places: torch.Tensor  # of each element that the body sees, in the dimensions of the reference
    starts: list[int]
    sizes: Sequence[int] = ()
    strides: Sequence[int] = ()

    def read(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.view(_BITS[self.dtype.itemsize]).take(self.places).view(self.dtype)

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        bits = _BITS[self.dtype.itemsize]
        target.view(bits).put_(self.places, source.view(bits).take(self.places))


class Operands(NamedTuple):
    case: Case
    placements: list[Placement]
    numbers: list[torch.Tensor]  # each with one value for each member

    def members(self, body: Body, on_device: int, on_host: int) -> list[Member]:
        """Takes the addresses of the two buffers."""
        columns = [_arguments(*pair, on_device, on_host) for pair in zip(body.operands, self.placements)]
        words = [number.view(torch.int64).tolist() for number in self.numbers]
        return [
            Member([column[member] for column in columns], [word[member] for word in words], self.case.sizes)
            for member in range(self.case.members)
        ]


def _arguments(operand: Operand, placement: Placement, on_device: int, on_host: int) -> list[Argument]:
    base, size = on_host if operand.map is Map.HOST else on_device, operand.dtype.itemsize
    if operand.map is Map.LISTED:
        return [Argument(0, items=items) for items in (base + placement.places.flatten(1) * size).tolist()]
    addresses = (0 if operand.map is Map.POSITION else base + start * size for start in placement.starts)
    return [Argument(address, placement.sizes, placement.strides) for address in addresses]


class Buffer:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._generator = torch.Generator().manual_seed(0)
        self._parts: list[torch.Tensor] = []
        self._bytes = 0
        self._shared: dict[tuple[torch.dtype, int, bool], int] = {}

    def contents(self) -> torch.Tensor:
        return torch.cat(self._parts)

    def add(self, case: Case) -> Operands:
        operands = self._body.operands
        placements = {x.indices: self._place_index(x, case) for x in operands if x.indices is not None}
        arrays = [at for at, operand in enumerate(operands) if operand.axes == Axes.ALL]
        placed = []
        for at, operand in enumerate(operands):
            if at in placements:
                placed.append(placements[at][0])
                continue
            positions = None if operand.indices is None else placements[operand.indices][1]
            placed.append(self._place(at, case, arrays.index(at) if at in arrays else None, positions))
        return Operands(case, placed, self._numbers(case))

    def _place(self, at: int, case: Case, rank: int | None, positions: torch.Tensor | None) -> Placement:
        """`rank` counts the arrays. `positions` are those of an indexed one."""
        operand, (outer, reduced, inner) = self._body.operands[at], case.sizes
        by_axes = {Axes.NONE: [1, 1, 1], Axes.KEPT: [outer, 1, inner], Axes.REDUCED: [1, reduced, 1]}
        sizes = by_axes.get(operand.axes, list(case.sizes))
        if operand.map is Map.POSITION:
            places = torch.arange(math.prod(sizes)).view(1, *sizes)
            return Placement(operand.dtype, places, [0] * case.members, sizes, _contiguous(sizes))
        if operand.map is Map.LISTED and not operand.axes:
            sizes.append(case.items)
        if positions is not None:
            sizes[case.indexed_dim] = _indexed_size(case)
        is_stored = operand.result is not None
        offset, strides = (0, _contiguous(sizes)) if rank is None else _lay_out(case.layout, sizes, rank, is_stored)
        pitch = _rounded_up(1 + offset + sum((size - 1) * stride for size, stride in zip(sizes, strides))) + _MARGIN
        first = offset + self._reserve(at, pitch * case.members, case.has_special_values)
        places = torch.arange(first, first + pitch * case.members).as_strided((case.members, *sizes), (pitch, *strides))
        starts = [first + member * pitch for member in range(case.members)]
        if positions is not None:
            places = places.gather(1 + case.indexed_dim, positions.expand(case.members, *case.sizes))
        if operand.map is Map.LISTED:
            places = places.flip(-1)
        return Placement(operand.dtype, places, starts, *((sizes, strides) if operand.axes else ()))

    def _place_index(self, indexed: Operand, case: Case) -> tuple[Placement, torch.Tensor]:
        """Also gives the positions. None repeats, since two stores to one element would race."""
        assert indexed.indices is not None
        dim, dtype = case.indexed_dim, self._body.operands[indexed.indices].dtype
        sizes = [size if at == dim or not indexed.by_vector else 1 for at, size in enumerate(case.sizes)]
        whole = [_indexed_size(case) if at == dim else size for at, size in enumerate(sizes)]
        positions = self._uniform(case.members, *whole).argsort(1 + dim).narrow(1 + dim, 0, sizes[dim])
        given = torch.where(positions % 2 == 1, positions - whole[dim], positions) if indexed.wraps else positions
        stored = torch.empty(given.numel(), dtype=dtype).copy_(given.flatten())
        places = self._append(stored) + torch.arange(given.numel()).view(given.shape)
        own = [sizes[dim]] if indexed.by_vector else sizes
        return Placement(dtype, places, places.flatten(1)[:, 0].tolist(), own, _contiguous(own)), positions

    def _reserve(self, at: int, count: int, is_special: bool) -> int:
        """Operands that are only read overlap, each from its own start, so that many take no more room than one."""
        operand = self._body.operands[at]
        if operand.result is not None:
            return self._append(self._values(operand.dtype, _MARGIN + count, is_special)) + _MARGIN
        key = operand.dtype, count, is_special
        if key not in self._shared:
            room = count + _MARGIN * len(self._body.operands)
            self._shared[key] = self._append(self._values(operand.dtype, room, is_special))
        return self._shared[key] + _MARGIN * at

    def _append(self, values: torch.Tensor) -> int:
        start, given = self._bytes // values.itemsize, values.view(torch.uint8)
        self._parts += [given, given.new_zeros(-len(given) % _MARGIN)]
        self._bytes += _rounded_up(len(given))
        return start

    def _uniform(self, *sizes: int) -> torch.Tensor:
        return torch.rand(sizes, dtype=torch.float64, generator=self._generator)

    def _choose(self, choices: Sequence[float], count: int) -> torch.Tensor:
        return torch.tensor(choices, dtype=torch.float64)[(self._uniform(count) * len(choices)).long()]

    def _values(self, dtype: torch.dtype, count: int, is_special: bool) -> torch.Tensor:
        if dtype.is_complex:
            return self._values(dtype.to_real(), 2 * count, is_special).view(dtype)
        unit = self._uniform(count)
        if dtype == torch.bool:
            return unit < 0.5
        if is_integral(dtype):
            return ((unit * 19).long() + (-9 if is_special else 1)).to(dtype)
        if is_special:
            chosen = self._uniform(count) < 0.2
            return torch.where(chosen, self._choose(_SPECIAL_VALUES, count), unit * 16 - 8).to(dtype)
        # Below 1, most functions are finite. Without a reduction, larger values tell more of a rounding.
        return (0.05 + unit * (0.9 if self._body.indices(Opcode.REDUCE) else 4)).to(dtype)

    def _numbers(self, case: Case) -> list[torch.Tensor]:
        dims = {operand.dim for operand in self._body.operands}
        instrs = (self._body.instrs[index] for index in self._body.indices(Opcode.NUMBER))
        numbers = []
        for instr in sorted(instrs, key=lambda instr: instr.detail):
            if instr.detail in dims:
                number = torch.full((case.members,), case.indexed_dim)
            elif case.has_special_values:
                number = self._choose(_SPECIAL_NUMBERS, case.members)
            else:
                unit = self._uniform(case.members)
                number = 1 + 6 * unit if is_integral(instr.dtype) else 0.1 + 0.8 * unit
            numbers.append(number.to(instr.dtype))
        return numbers


def _lay_out(layout: Layout, sizes: list[int], rank: int, is_stored: bool) -> tuple[int, list[int]]:
    """An array's offset and strides."""
    if layout is not Layout.STRIDED:
        offsets = {Layout.OFFSET: 1, Layout.SHIFTED: 1 + 3 * rank, Layout.SHIFTED_STORES: (1 + 2 * rank) * is_stored}
        return offsets.get(layout, 0) % _MARGIN, _contiguous(sizes)
    order = -1 if rank % 2 else 1
    padded = sizes[::order]
    padded[max(dim for dim, size in enumerate(padded) if size > 1)] += 8
    return 0, _contiguous(padded)[::order]


def _indexed_size(case: Case) -> int:
    return case.sizes[case.indexed_dim] + 3


def _contiguous(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def _rounded_up(count: int) -> int:
    return count + -count % _MARGIN
