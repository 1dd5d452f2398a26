"""The sizes and layouts that reach each path of a kernel. csrc/runtime/launch/cuda/grid.cpp chooses among the paths."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from ....ir.body import Axes, Body, Map
from ....ir.opcodes import Opcode
from ..codegen import depth, lanes

_THREADS = 256  # of a block
# More than a block has threads, and than a table holds of one list.
_MANY = 300


class Layout(Enum):
    ALIGNED = auto()
    OFFSET = auto()  # all arrays are misaligned alike
    SHIFTED = auto()  # each array is misaligned in its own way
    SHIFTED_STORES = auto()  # only the written ones are
    STRIDED = auto()  # rows have gaps, and every other array is transposed


class Case(NamedTuple):
    name: str
    sizes: tuple[int, int, int]  # outer, reduced and inner
    layout: Layout = Layout.ALIGNED
    members: int = 1
    # Other cases have small positive values, since one NaN would hide all else that a reduction does.
    has_special_values: bool = False
    items: int = 5  # of an accumulation

    @property
    def indexed_dim(self) -> int:
        return 1 if self.sizes[1] > 1 else 2


_SCALARS = [
    Case("0-dim tensors", (1, 1, 1), members=3, items=_MANY),
    Case("special values", (1, 1, 1), members=_MANY, has_special_values=True),
]
_MATRICES = [
    Case("strided rows of whole words", (1, 24, 56), Layout.STRIDED),
    Case("strided tensors", (3, 13, 37), Layout.STRIDED),
]
_INDEXED = [Case("aligned rows", (1, 24, 56))]
_SLICES = [
    Case("long rows", (3, 1_032, 1)),
    Case("short rows", (270, 40, 1)),
    Case("misaligned rows", (37, 45, 1), Layout.SHIFTED),
    Case("aligned columns", (2, 150, 40)),
    Case("misaligned columns", (2, 67, 21), Layout.SHIFTED),
    Case("strided slices", (5, 23, 9), Layout.STRIDED),
    Case("slices of one element", (5, 1, 1)),
    Case("special values", (32, 4, 1), members=3, has_special_values=True),
]


def cases_for(body: Body) -> list[Case]:
    maps = {operand.map for operand in body.operands if operand.axes == Axes.ALL}
    if not body.has_loop:
        return _SCALARS
    if not body.has_slices:
        return _vectors(body) + _MATRICES * (Map.LISTED not in maps) + _INDEXED * (Map.INDEXED in maps)
    return _SLICES + _in_segments(body)


def _vectors(body: Body) -> list[Case]:
    step = _THREADS * lanes(body)  # also a block's whole chunk, in a small batch
    return [
        Case("aligned tensors", (1, 1, (depth(body) + 1) * step + 77)),
        Case("misaligned tensors", (1, 1, step + 43), Layout.OFFSET, items=_MANY),
        Case("shifted tensors", (1, 1, step + 563), Layout.SHIFTED),
        Case("shifted stores", (1, 1, 563), Layout.SHIFTED_STORES),
        Case("single elements", (1, 1, 1), members=2),
        # One NaN decides a whole reduction, so its tensors are short.
        Case("special values", (1, 1, 3 if body.indices(Opcode.REDUCE) else 83), members=8, has_special_values=True),
    ]


def _in_segments(body: Body) -> list[Case]:
    """Only a kernel with one pass cuts slices, once they give a block twice 65,536 elements."""
    passes_again = any(rounds and axes == Axes.ALL for rounds, axes in zip(body.rounds, body.axes))
    if body.crosses or passes_again or not body.indices(Opcode.REDUCE):
        return []
    columns = (1, 16_400 // lanes(body), 5 * lanes(body))
    return [Case("a row in segments", (1, 131_080, 1)), Case("columns in segments", columns)]
