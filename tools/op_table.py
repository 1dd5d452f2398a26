"""Writes docs/ops.md from the op table."""

from __future__ import annotations

import textwrap
from pathlib import Path

from tabulate import tabulate

from foreach_backend.ops import OPS, OpDef, ShapeRule, opaque

PAGE = Path(__file__).parent.parent / "docs/ops.md"
INTRODUCTION = """# Supported ops

`python tools/op_table.py` writes this page from the op table.

Each op fuses in its functional, in-place and `out=` forms, as a method or an operator, and in its `torch._foreach_*`
form where torch has one. Operands may be tensors of any layout, 0-dim tensors and Python numbers, and they broadcast.
Dtypes are float64, float32, float16, bfloat16, the signed integers, uint8 and bool, and complex64 and complex128 where
marked. `_to_copy` stands for casts such as `.to(dtype)` and `.float()`.

float8 (e4m3fn and e5m2) can be copied and cast.

Views of an input are free. So are these views of a whole temporary: `.data`, `detach`, `view`, `reshape`, `flatten`,
`squeeze`, `unsqueeze`, transposes, `expand`, and same-size `view(dtype)` (not to or from float16, float8, bool or
complex). A slice of a temporary makes the kernel store it. In a compiled graph whose sizes vary, so does any change of
shape.
"""


def _listed(names: frozenset[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 120)


OPAQUE = f"""## Opaque ops

These have no kernel, but are recorded all the same. PyTorch runs them between launches, the work before and after
them batches, and Python can stay at once per shape. The same goes for their in-place and `out=` forms, and for the
dtypes and options of the ops above that no kernel takes. The first call with new sizes or options is made twice: once
on blank memory, to learn its results' layouts. An op whose result's size depends on values, or that can raise because
of them, runs at its line instead. So does one under autocast, and a large one in place.
In a compiled graph the work around any op batches.

Small products of one shape run as [one batched call](numerics.md#matrix-products): `mm`, `bmm`, `addmm` and
`baddbmm`, and so `matmul`, `@`, `einsum` and `matrix_power`. So do these [factorisations](numerics.md#factorisations)
and sorts:

{_listed(opaque.SOLVERS | opaque.SORTS)}

These can raise because of values, so they wait and are batched only [once per shape](mapping.md#factorisations):

{_listed(opaque.FALLIBLE_SOLVERS)}

The others run tensor by tensor:

{_listed(opaque.LISTED - opaque.BATCHED)}
"""
RANDOM = """## Random numbers

On CUDA [most draws](cuda.md#random-numbers) run inside the fused kernel. On the CPU they run in order, one call each,
and the work around them fuses.
"""
SECTIONS = {
    "Elementwise": ("", [ShapeRule.BROADCAST]),
    "Reductions": (
        "Over any dimensions, with or without `keepdim`. A slice of up to 32,768 elements is reduced and used again\n"
        "in one kernel; a longer `softmax` is [opaque](#opaque-ops). `std_mean`, `var_mean`, `aminmax`, and `max` and\n"
        "`min` with a `dim` fuse as two reductions, but indices that are used come from an opaque op. `einsum` fuses\n"
        "where one of two operands has only labels that the other has too.\n\n",
        [ShapeRule.REDUCE, ShapeRule.DOT, ShapeRule.SLICEWISE],
    ),
    "Indexing": (
        "`index` and `index_put` are `x[index]` of a contiguous tensor and `x[index] = y`, by a vector of integers.\n"
        "`scatter`, `index_copy` and `index_put` fuse in place only, with a source of the index's size. In a block\n"
        "on the CPU an index is checked at the call, so the work that computes it runs first.\n\n",
        [shape for shape in ShapeRule if shape.is_indexed],
    ),
    "Across the list": (
        "`cat` and `stack` of tensors of one dtype fuse where each tensor's part of the result is contiguous.\n"
        "A stack that is only summed or averaged is never stored, and a long running total of arrays builds no kernel\n"
        "for its length.\n"
        "A running total of 0-dim tensors under one of "
        + ", ".join(f"`{op_def.name}`" for op_def in OPS.values() if op_def.accumulation)
        + " is one op, however long the list.\n\n",
        [ShapeRule.STACK],
    ),
}


def _cells(op_def: OpDef) -> list[str]:
    return [
        f"`{op_def.name}({', '.join(op_def.operands)})`",
        ", ".join(f"`{alias}`" for alias in op_def.aliases),
        "yes" * op_def.complex,
    ]


def page() -> str:
    parts = [INTRODUCTION]
    for title, (note, shapes) in SECTIONS.items():
        rows = sorted(
            _cells(op_def)
            for op_def in OPS.values()
            if op_def.shape in shapes and not op_def.name.startswith("random_")
        )
        parts.append(f"## {title}\n\n{note}{tabulate(rows, ['op', 'also', 'complex'], 'github')}\n")
    return "\n".join([*parts, OPAQUE, RANDOM])


if __name__ == "__main__":
    PAGE.write_text(page())
