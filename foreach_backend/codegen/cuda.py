"""CUDA C++: the body as a struct that csrc/kernel/cuda_kernel.h drives."""

from __future__ import annotations

from ..ir import Body, Code, Phase, Role
from .statements import Statements, block


def lanes(body: Body) -> int:
    """Elements per thread and step: 16 bytes of the narrowest array, within what registers can hold."""
    narrowest = min((operand.dtype.itemsize for operand in body.operands if operand.role is Role.ARRAY), default=16)
    return min(16 // narrowest, 8)


def depth(body: Body) -> int:
    """Steps that a thread loads before it computes any. A reduction of few arrays needs four loads in flight."""
    arrays = sum(body.operands[at].role is Role.ARRAY for at in body.loaded)
    return max(4 // max(arrays, 1), 1) if body.indices(Code.REDUCE) else 1


def always_wide(body: Body) -> bool:
    """Wide paths for odd layouts triple the time to compile, and do not help a body that is bound by arithmetic."""
    return len(body.operands) <= 12 and len(body.instrs) + 20 * len(body.indices(Code.MATH)) <= 200


def source(body: Body) -> str:
    code = Statements(body)
    parameters = "const Word* data, const Word* numbers, const Word* extra, i64 count"
    members = [
        f"static constexpr int kOperands = {len(body.operands)};",
        f"static constexpr int kLanes = {lanes(body)};",
        f"static constexpr int kDepth = {depth(body)};",
        f"static constexpr bool kAlwaysWide = {str(always_wide(body)).lower()};",
        f"static constexpr bool kLoops = {str(body.has_loop).lower()};",
        f"static constexpr bool kReduces = {str(bool(code.reductions)).lower()};",
        "using Partial = fb::Partial;",
        *block(
            f"template <class Chunk> static void run({parameters}, const Chunk& chunk, Partial& partial)", _run(code)
        ),
        *block(f"static void finish({parameters}, const Partial& partial)", [_UNCHECKED, *code.finish()]),
    ]
    lines = [
        '#include "cuda_kernel.h"',
        "namespace fb {",
        *(f"FB_MATH({name})" for name, _ in code.math_functions()),
        *code.partial_struct(),
        *block("struct Body", members, "};"),
        "}  // namespace fb",
        "FB_ENTRY_POINTS(fb::Body)",
        *(["FB_UPLOAD_ENTRY_POINT"] if any(o.role in (Role.STACK, Role.LIST) for o in body.operands) else []),
    ]
    return "\n".join(lines) + "\n"


_UNCHECKED = "[[maybe_unused]] int failed = 0;  // like ATen, CUDA does not report a zero divisor"


def _run(code: Statements) -> list[str]:
    values = code.loop_values()
    loaded = code.body.loaded
    arrays, held = [], ["&", "at"]
    for at, operand in enumerate(code.body.operands):
        if operand.role in (Role.ARRAY, Role.STACK):
            access = "gather" if operand.role is Role.STACK else "load" if at in loaded else "blank"
            arrays.append(f"auto x{at} = {access}<{code.stored_type(at)}>(at, {at});")
            held.append(f"x{at}")
    element = [
        *code.defined(values, Phase.ELEMENT),
        *(f"x{at}[i] = encode<{code.stored_type(at)}>(v{value});" for at, value in code.array_stores.items()),
        *(f"partial.r{index}.add(v{code.body.instrs[index].args[0]});" for index in code.reductions),
    ]
    stores = [f"{'' if at in loaded else f'if (data[{at}]) '}store(at, {at}, x{at});" for at in code.array_stores]
    work = ["#pragma unroll", *block("for (int i = 0; i < at.kLanes; ++i)", element), *stores]
    fetch = [*arrays, *block(f"return [{', '.join(held)}]() mutable", work, "};")]
    return [_UNCHECKED, *code.defined(values, Phase.BEFORE), *block("chunk.for_each([&](auto at)", fetch, "});")]
