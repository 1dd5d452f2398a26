"""One CPU loop over a tile of `n` positions, written so that the compiler vectorises it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ...ir.body import Axes
from ...ir.opcodes import Opcode
from ..statements import Statements, block


def pointers(code: Statements, axes: Axes, start: str, splats: bool = False) -> list[str]:
    return [
        f"const Splat x{at}{{*reinterpret_cast<{code.stored_type(at)}*>(data[{at}])}};"
        if splats and operand.splat
        else f"auto* const x{at} = reinterpret_cast<{code.stored_type(at)}*>(data[{at}]) + {start};"
        for at, operand in enumerate(code.body.operands)
        if operand.axes == axes
    ]


def tile_loops(
    code: Statements,
    computed: Sequence[int],
    *,
    size: str,
    given: Mapping[int, str],
    stores: Sequence[tuple[int, str]],
    left: Collection[int] = (),
) -> list[str]:
    """Library calls would stop vectorisation, so the loop is split at each. Values cross in tiles `tn`.

    `given` are values that vary too, with their expressions. Each store is a value and the statement that writes it.
    The values in `left` are in their tiles afterwards, which the caller declares.
    """
    instrs = code.body.instrs
    step = dict.fromkeys(given, 0)  # the first loop in which a value is known
    for index in computed:
        latest = max((step.get(arg, 0) for arg in instrs[index].args), default=0)
        step[index] = latest + (instrs[index].opcode is Opcode.MATH)
    last = max(step.values(), default=0)
    calls = [index for index in computed if instrs[index].opcode is Opcode.MATH]
    # Stores wait for the last loop, so every loop can read these afresh.
    read = {*given, *(index for index in computed if instrs[index].opcode is Opcode.LOAD)}

    def made(at: int) -> list[int]:
        return [index for index in computed if step[index] == at and index not in read and index not in calls]

    def inputs(at: int) -> set[int]:
        stored = (value for value, _ in stores if at == last)
        return {*stored, *(arg for index in made(at) for arg in instrs[index].args)} & step.keys()

    crossing = {value for at in range(last + 1) for value in inputs(at) if step[value] < at and value not in read}
    tiled = crossing | {*calls, *left} | {arg for index in calls for arg in instrs[index].args if arg in step}
    lines = [f"alignas(64) {code.value_type(index)} t{index}[{size}];" for index in sorted(tiled.difference(left))]
    for at in range(last + 1):
        for index in (index for index in calls if step[index] == at):
            arguments = ", ".join(f"t{arg}" if arg in step else f"v{arg}" for arg in instrs[index].args)
            lines.append(f"{instrs[index].detail}_tile(t{index}, n, {arguments});")
        spilled = sorted(index for index in tiled if step.get(index, 0) == at and index not in calls)
        statements = []
        for index in sorted({*inputs(at), *made(at), *(index for index in spilled if index in step)}):
            if index in given or not (index in read or index in made(at)):
                statements.append(f"const auto v{index} = {given.get(index, f't{index}[i]')};")
            else:
                statements += code.define(index)
        statements += [f"t{index}[i] = v{index};" for index in spilled] + [line for _, line in stores if at == last]
        lines += block("FB_INDEPENDENT for (i64 i = 0; i < n; ++i)", statements)
    return lines
