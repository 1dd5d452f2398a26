"""C++ for the CPU: plain loops over contiguous runs."""

from __future__ import annotations

from ...ir.body import Axes, Body
from ...ir.opcodes import Opcode
from ..nans import drop_needless_checks
from ..statements import PARAMETERS, Statements, block
from . import codegen_axes
from .tiles import pointers, tile_loops

# Suffixes of the Sleef functions in torch's library. Its asinh and acosh overflow early, so they stay scalar.
_SLEEF_ACCURACY = {"erfc": "u15", "hypot": "u05", "asinh": None, "acosh": None}


def source(body: Body) -> str:
    code = Statements(drop_needless_checks(body))
    lines = [
        f'#include "{"cpu/axes.h" if body.has_slices else "cpu/lanes.h"}"',
        "namespace fb {",
        *(_declare(name, arity) for name, arity in code.math_functions()),
        *(codegen_axes.functions(code) if body.has_slices else _functions(code)),
        "}  // namespace fb",
    ]
    return "\n".join(lines) + "\n"


def _declare(name: str, arity: int) -> str:
    accuracy = _SLEEF_ACCURACY.get(name, "u10")
    lanes = f"FB_SLEEF({name}, {accuracy}, {arity})" if accuracy else f"FB_NO_SLEEF({name})"
    return f"FB_MATH({name}) {lanes}"


def _functions(code: Statements) -> list[str]:
    run = ["int failed = 0;", *(_loops(code) if code.body.has_loop else []), "return failed;"]
    chunk = f"*reinterpret_cast<const Partial0*>(partials + k * {code.partial_bytes})"
    merge = ["Partial0 partial0;", *block("for (i64 k = 0; k < chunks; ++k)", [f"partial0.merge({chunk});"])]
    finish = ["int failed = 0;", *(merge if code.reductions else []), *code.finish(), "return failed;"]
    return [
        *code.partial_struct("partial0"),
        *block(f"FB_EXPORT int fb_run({PARAMETERS}, const i64* lengths, bool splats, Partial0* result)", run),
        *block(f"FB_EXPORT int fb_finish({PARAMETERS}, const char* partials, i64 chunks)", finish),
    ]


def _loops(code: Statements) -> list[str]:
    """Each run has a length, and its own words in `data`. A length of 0 ends them."""
    opening = f"for (; const i64 length = *lengths; ++lengths, data += {len(code.body.operands)})"
    runs = block(opening, _run(code, splats=False))
    if any(operand.splat for operand in code.body.operands):
        runs = [*block("if (splats)", block(opening, _run(code, splats=True))), *block("else", runs)]
    return [
        *code.invariants(code.values_in(0)),
        *(f"Lanes<{code.accumulator(index)}> l{index};" for index in code.reductions),
        *runs,
        *(f"result->r{index} = l{index}.join();" for index in code.reductions),
    ]


def _run(code: Statements, splats: bool) -> list[str]:
    instrs = code.body.instrs
    elements = [index for index in code.values_in(0) if code.axes[index]]
    stores = [(value, code.store(at, value)) for at, value in code.stores_in(0).items()]
    if not code.reductions and all(instrs[index].opcode is not Opcode.MATH for index in elements):
        statements = [*code.defined(elements, Axes.ALL), *(line for _, line in stores)]
        loop = block("FB_INDEPENDENT for (i64 i = 0; i < length; ++i)", statements)
        return [*pointers(code, Axes.ALL, "0", splats), *loop]
    reduced = {index: instrs[index].args[0] for index in code.reductions}
    tile = [
        "const int n = length - start < kTile ? length - start : kTile;",
        *pointers(code, Axes.ALL, "start", splats),
        *(f"prefetch_beyond(x{instrs[i].detail}, n);" for i in elements if instrs[i].opcode is Opcode.LOAD),
        *(f"alignas(64) {code.value_type(value)} t{value}[kTile];" for value in sorted(set(reduced.values()))),
        *tile_loops(code, elements, size="kTile", given={}, stores=stores, left=reduced.values()),
        *(f"l{index}.add(t{value}, n);" for index, value in reduced.items()),
    ]
    return block("for (i64 start = 0; start < length; start += kTile)", tile)
