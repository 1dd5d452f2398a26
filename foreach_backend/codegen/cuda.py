"""CUDA C++: the body as a struct that csrc/kernel/cuda_kernel.h drives."""

from __future__ import annotations

from ..ir import Axes, Body, Map, Operand
from ..opcodes import Opcode
from .statements import PARAMETERS, Statements, block

_UNCHECKED = "[[maybe_unused]] int failed = 0;  // like ATen, CUDA does not report a zero divisor"


def _is_array(operand: Operand) -> bool:
    return operand.axes == Axes.ALL and operand.map in (Map.STRIDED, Map.INDEXED)


def lanes(body: Body) -> int:
    """Elements per thread and step: 16 bytes of the narrowest array, within what registers can hold."""
    narrowest = min((operand.dtype.itemsize for operand in body.operands if _is_array(operand)), default=16)
    return min(16 // narrowest, 8)


def depth(body: Body) -> int:
    """Steps that a thread loads before it computes any. A reduction of few arrays needs four loads in flight."""
    arrays = sum(_is_array(body.operands[at]) for at in body.loaded)
    return max(4 // max(arrays, 1), 1) if body.indices(Opcode.REDUCE) else 1


def always_wide(body: Body) -> bool:
    """Wide paths for odd layouts triple the time to compile, and do not help a body that is bound by arithmetic."""
    calls = len(body.indices(Opcode.MATH)) + 10 * len(body.indices(Opcode.DRAW))
    return len(body.operands) <= 12 and len(body.instrs) + 20 * calls <= 200


def source(body: Body) -> str:
    code = Statements(body)
    maps = {operand.map for operand in body.operands}
    draws = [at for at, operand in enumerate(body.operands) if operand.map is Map.POSITION]
    constants = {
        "kOperands": len(body.operands),
        "kLanes": lanes(body),
        "kDepth": depth(body),
        "kDraws": draws[0] if draws else -1,
        "kAlwaysWide": always_wide(body),
        "kLoops": body.has_loop,
        "kRows": body.has_rows,
        "kIndexed": Map.INDEXED in maps,
        "kReduces": bool(code.partial_bytes),
    }
    members = [f"static constexpr {type(x).__name__} {name} = {str(x).lower()};" for name, x in constants.items()]
    if body.has_rows:
        members += block(f"template <class Team> static void run({PARAMETERS}, const Team& team)", _rows(code))
    else:
        run = [_UNCHECKED, *code.invariants(code.values_in(0)), *_pass(code, 0, "chunk")]
        opening = f"template <class Chunk> static void run({PARAMETERS}, const Chunk& chunk, Partial& partial0)"
        members += ["using Partial = Partial0;", *block(opening, run)]
        members += block(f"static void finish({PARAMETERS}, const Partial& partial0)", [_UNCHECKED, *code.finish()])
    lines = [
        '#include "cuda_kernel.h"',
        *['#include "philox.h"'] * bool(draws),
        "namespace fb {",
        *(f"FB_MATH({name})" for name, _ in code.math_functions()),
        *(line for number in range(code.passes) for line in code.partial_struct(number)),
        *block("struct Body", members, "};"),
        "}  // namespace fb",
        "FB_ENTRY_POINTS(fb::Body)",
        *["FB_UPLOAD_ENTRY_POINT"] * (Map.LISTED in maps),
    ]
    return "\n".join(lines) + "\n"


def _rows(code: Statements) -> list[str]:
    """Every thread of a team works out its result's values, and one of them stores."""
    lines = [_UNCHECKED, *code.invariants(code.live), "const i64 i = team.result;"]
    for at, operand in enumerate(code.body.operands):
        if operand.axes == Axes.KEPT:
            lines.append(f"const Contiguous<{code.stored_type(at)}> x{at}{{data[{at}]}};")
    for number in range(code.passes + 1):
        lines += code.defined((index for index in code.live if code.rounds[index] == number), Axes.KEPT)
        if number < code.passes:
            lines += [f"Partial{number} partial{number};", *_pass(code, number, "team")]
            lines += [f"if (!team.merge(partial{number})) return;"] * bool(code.reductions_in(number))
    stores = [f"if (data[{at}]) {code.store(at, value)}" for at, value in code.stores[Axes.KEPT].items()]
    return [*lines, *(block("if (team.stores_result())", stores) if stores else [])]


def _pass(code: Statements, number: int, walker: str) -> list[str]:
    body, values, stores = code.body, code.values_in(number), code.stores_in(number)
    loads = {body.instrs[i].detail for i in values if body.instrs[i].opcode is Opcode.LOAD and code.axes[i] == Axes.ALL}
    arrays = sorted({*loads, *stores})
    element = [
        *code.defined(values, Axes.ALL),
        *(code.store(at, value) for at, value in stores.items()),
        *(f"partial{number}.r{index}.add(v{body.instrs[index].args[0]});" for index in code.reductions_in(number)),
    ]
    work = ["#pragma unroll", *block("for (int i = 0; i < at.kLanes; ++i)", element)]
    for at in stores:
        condition = "" if at in body.loaded else f"if (data[{at}]) "
        work.append(f"{condition}store({_cursor(code, at)}, {at}, x{at});")
    fetch = []
    for at in arrays:
        access = {Map.LISTED: "gather", Map.POSITION: "positions"}.get(body.operands[at].map, "load")
        access, cursor = (access, _cursor(code, at)) if at in loads else ("blank", "at")
        fetch.append(f"auto x{at} = {access}<{code.stored_type(at)}>({cursor}, {at});")
    fetch += block(f"return [{', '.join(['&', 'at', *(f'x{at}' for at in arrays)])}]() mutable", work, "};")
    return block(f"{walker}.for_each([&](auto at)", fetch, "});")


def _cursor(code: Statements, at: int) -> str:
    index = code.body.operands[at].indices
    return "at" if index is None else f"indexed<{code.stored_type(index)}>(at, {index})"
