"""C++ for the CPU: plain loops over contiguous runs, written so that the compiler vectorises them."""

from __future__ import annotations

from ..ir import Body, Code, Phase, Role
from .nans import drop_needless_checks
from .statements import Statements, block

# Suffixes of the Sleef functions in torch's library. Its asinh and acosh overflow early, so they stay scalar.
_SLEEF_ACCURACY = {"erfc": "u15", "hypot": "u05", "asinh": None, "acosh": None}
_PARAMETERS = "const Word* data, const Word* numbers, const Word* extra, i64 count"


def source(body: Body) -> str:
    code = Statements(drop_needless_checks(body))
    run = ["int failed = 0;", *(_loops(code) if body.has_loop else []), "return failed;"]
    merge = [
        "Partial partial;",
        *block("for (i64 k = 0; k < chunks; ++k)", ["partial.merge(partial_at(partials, k));"]),
    ]
    finish = ["int failed = 0;", *(merge if code.reductions else []), *code.finish(), "return failed;"]
    offset = f"static_cast<const char*>(partials) + k * {code.partial_bytes}"
    lines = [
        '#include "cpu_reduce.h"',
        "namespace fb {",
        *(_declare(name, arity) for name, arity in code.math_functions()),
        *code.partial_struct(),
        *block(
            "static const Partial& partial_at(const void* partials, i64 k)",
            [f"return *reinterpret_cast<const Partial*>({offset});"],
        ),
        *block(f"FB_EXPORT int fb_run({_PARAMETERS}, i64 length, Partial* result)", run),
        *block(f"FB_EXPORT int fb_finish({_PARAMETERS}, const void* partials, i64 chunks)", finish),
        "}  // namespace fb",
    ]
    return "\n".join(lines) + "\n"


def _declare(name: str, arity: int) -> str:
    accuracy = _SLEEF_ACCURACY.get(name, "u10")
    lanes = f"FB_SLEEF({name}, {accuracy}, {arity})" if accuracy else f"FB_NO_SLEEF({name})"
    return f"FB_MATH({name}) {lanes}"


def _loops(code: Statements) -> list[str]:
    values = code.loop_values()
    lines = code.defined(values, Phase.BEFORE)
    elements = [index for index in values if code.phases[index] is Phase.ELEMENT]
    if not code.reductions and all(code.body.instrs[index].code is not Code.MATH for index in elements):
        statements = [*code.defined(elements, Phase.ELEMENT), *_stores(code)]
        return [*lines, *_pointers(code, "0"), *block("FB_INDEPENDENT for (i64 i = 0; i < length; ++i)", statements)]
    loaded = [code.body.instrs[index].detail for index in elements if code.body.instrs[index].code is Code.LOAD]
    tile = [
        "const int n = length - start < kTile ? length - start : kTile;",
        *_pointers(code, "start"),
        *(f"prefetch_beyond(x{at}, n);" for at in loaded),
        *_tile(code, elements),
    ]
    return [
        *lines,
        *(f"Lanes<decltype(result->r{index})> l{index};" for index in code.reductions),
        *block("for (i64 start = 0; start < length; start += kTile)", tile),
        *(f"result->r{index} = l{index}.join();" for index in code.reductions),
    ]


def _pointers(code: Statements, start: str) -> list[str]:
    return [
        f"auto* const x{at} = reinterpret_cast<{code.stored_type(at)}*>(data[{at}]) + {start};"
        for at, operand in enumerate(code.body.operands)
        if operand.role in (Role.ARRAY, Role.STACK)
    ]


def _stores(code: Statements) -> list[str]:
    return [f"x{at}[i] = encode<{code.stored_type(at)}>(v{value});" for at, value in code.array_stores.items()]


def _tile(code: Statements, elements: list[int]) -> list[str]:
    """Library calls would stop vectorisation, so the loop is split at each. Values cross in tiles `tn`."""
    instrs = code.body.instrs
    step: dict[int, int] = {}  # the first loop in which a value is known
    for index in elements:
        step[index] = max((step.get(arg, 0) for arg in instrs[index].args), default=0) + (
            instrs[index].code is Code.MATH
        )
    last = max(step.values(), default=0)
    calls = [index for index in elements if instrs[index].code is Code.MATH]
    reduced = [instrs[index].args[0] for index in code.reductions]

    def computed(at: int) -> list[int]:
        return [index for index in elements if step[index] == at and instrs[index].code not in (Code.MATH, Code.LOAD)]

    def inputs(at: int) -> set[int]:
        stored = code.array_stores.values() if at == last else ()
        return {
            value
            for value in (*stored, *(arg for index in computed(at) for arg in instrs[index].args))
            if value in step
        }

    # Stores wait for the last loop, so every loop can load an operand afresh.
    crossing = {v for at in range(last + 1) for v in inputs(at) if step[v] < at and instrs[v].code is not Code.LOAD}
    tiled = crossing | {*calls, *reduced} | {arg for index in calls for arg in instrs[index].args if arg in step}
    lines = [f"alignas(64) {code.value_type(index)} t{index}[kTile];" for index in sorted(tiled)]
    for at in range(last + 1):
        for index in (index for index in calls if step[index] == at):
            arguments = ", ".join(f"t{arg}" if arg in step else f"v{arg}" for arg in instrs[index].args)
            lines.append(f"{instrs[index].detail}_tile(t{index}, n, {arguments});")
        spilled = sorted(index for index in tiled if step.get(index, 0) == at and index not in calls)
        statements = []
        for index in sorted({*inputs(at), *computed(at), *(index for index in spilled if index in step)}):
            fresh = instrs[index].code is Code.LOAD or index in computed(at)
            statements += code.define(index) if fresh else [f"const auto v{index} = t{index}[i];"]
        statements += [f"t{index}[i] = v{index};" for index in spilled] + (_stores(code) if at == last else [])
        lines += block("FB_INDEPENDENT for (int i = 0; i < n; ++i)", statements)
    return lines + [f"l{index}.add(t{value}, n);" for index, value in zip(code.reductions, reduced)]
