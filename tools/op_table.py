"""Writes docs/ops.md from the op table."""

from __future__ import annotations

from pathlib import Path

from tabulate import tabulate

from foreach_backend.ops import ROWS, Row, ShapeRule

PAGE = Path(__file__).parent.parent / "docs/ops.md"
INTRODUCTION = """# Supported ops

`python tools/op_table.py` writes this page from the op table.

Each op fuses in its functional, in-place and `out=` forms, as a method or an operator, and in its `torch._foreach_*`
form where torch has one. Operands may be tensors of any layout, 0-dim tensors and Python numbers, and they broadcast.
Dtypes are float64, float32, float16, bfloat16, the signed integers, uint8 and bool, and complex64 and complex128 where
marked. `_to_copy` stands for casts such as `.to(dtype)` and `.float()`.

`.data`, `detach` and same-size `view(dtype)` (not to or from float16, bool or complex) cost nothing. Other views of an
input, `view_as_real` among them, are free too. Another view of a temporary makes the kernel store that temporary.
"""
SECTIONS = {
    "Elementwise": ("", [ShapeRule.BROADCAST]),
    "Reductions": (
        "Over a whole tensor; with `dim` or `keepdim` they run as plain PyTorch. Norms of order 1, 2 and infinity.\n\n",
        [ShapeRule.REDUCE, ShapeRule.DOT],
    ),
    "Across the list": (
        "`stack` takes 0-dim tensors of one dtype. A running total of 0-dim tensors under one of "
        + ", ".join(f"`{row.name}`" for row in ROWS.values() if row.fold)
        + " is one op, however long the list.\n\n",
        [ShapeRule.STACK],
    ),
}


def _cells(row: Row) -> list[str]:
    return [
        f"`{row.name}({', '.join(row.operands)})`",
        ", ".join(f"`{alias}`" for alias in row.aliases),
        "yes" * row.complex,
    ]


def page() -> str:
    parts = [INTRODUCTION]
    for title, (note, shapes) in SECTIONS.items():
        rows = sorted(_cells(row) for row in ROWS.values() if row.shape in shapes)
        parts.append(f"## {title}\n\n{note}{tabulate(rows, ['op', 'also', 'complex'], 'github')}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
