"""C++ for a CPU body with slices. Passes over a block's elements take turns with steps over its results.

Step 0 loads the operands of the kept axis, step n follows pass n - 1, and the last step stores. `Slices` carries values
from each to the next. Crossing reductions have steps of their own, and `Columns`.
"""

from __future__ import annotations

from collections.abc import Callable

from ...ir.body import Axes
from ...ir.opcodes import Opcode
from ..statements import PARAMETERS, Statements, block
from .tiles import pointers, tile_loops


def functions(code: Statements) -> list[str]:
    passes = _switch("fb_pass", "Slices", "const Piece& piece", code.passes, lambda number: _pass(code, number))
    return [*_of_axis(code, Axes.KEPT, "Slices"), *_of_axis(code, Axes.REDUCED, "Columns") * code.body.crosses, *passes]


def _of_axis(code: Statements, axis: Axes, state: str) -> list[str]:
    own = [index for index in code.live if code.axes[index] == axis]
    later = (arg for index in own for arg in code.body.instrs[index].args if code.rounds[arg] < code.rounds[index])
    stored = (value for value in code.stores[axis].values() if code.rounds[value] < code.passes)
    looped = (value for number in range(code.passes) for value in code.values_in(number))
    carried = sorted({*later, *stored, *looped}.intersection(own))
    reductions = [index for index in code.reductions if index in own]
    fields = [f"Results<{code.accumulator(index)}> r{index};" for index in reductions]
    fields += [f"alignas(64) {code.value_type(index)} v{index}[kResults];" for index in carried]
    merge = [f"state.r{index}.merge(other.r{index}, results);" for index in reductions]
    name = f"fb_{state.lower()}"
    return [
        *block(f"struct {state}", fields, "};"),
        f"FB_EXPORT i64 {name}_bytes() {{ return sizeof({state}); }}",
        *block(f"FB_EXPORT void {name}_merge({state}& state, const {state}& other, int results)", merge),
        *_switch(f"{name}_step", state, "int results", code.passes + 1, lambda at: _step(code, axis, at, carried)),
    ]


def _switch(name: str, state: str, parameter: str, count: int, case: Callable[[int], list[str]]) -> list[str]:
    cases = (line for number in range(count) for line in block(f"if (number == {number})", case(number)))
    opening = f"FB_EXPORT int {name}({PARAMETERS}, i64 kept, {state}& __restrict__ state, int number, {parameter})"
    return block(opening, ["int failed = 0;", *cases, "return failed;"])


def _step(code: Statements, axis: Axes, number: int, carried: list[int]) -> list[str]:
    instrs = code.body.instrs
    own = [index for index in code.live if (code.axes[index], code.rounds[index]) == (axis, number)]
    computed = [index for index in own if index not in code.reductions]
    stores = [(index, f"state.v{index}[start + i] = v{index};") for index in own if index in carried]
    stores += [(value, code.store(at, value)) for at, value in code.stores[axis].items() if number == code.passes]
    used = {*(arg for index in computed for arg in instrs[index].args), *(value for value, _ in stores)}
    given = {i: f"state.v{i}[start + i]" for i in used if code.axes[i] and code.rounds[i] < number}
    given |= {index: f"state.r{index}.value(start + i)" for index in own if index in code.reductions}
    tile = [
        "const int n = results - start < kSpan ? results - start : kSpan;",
        *pointers(code, axis, "start"),
        *tile_loops(code, computed, size="kSpan", given=given, stores=stores),
    ]
    return [
        *code.invariants(used),
        *(f"state.r{index}.clear(results);" for index in code.reductions_in(number) if code.axes[index] == axis),
        *block("for (i64 start = 0; start < results; start += kSpan)", tile),
    ]


def _pass(code: Statements, number: int) -> list[str]:
    """Along wide slices their values stay in registers. Other tiles get them spread out, and take one loop."""
    instrs, values = code.body.instrs, code.values_in(number)
    elements = [index for index in values if code.axes[index] == Axes.ALL]
    spread = [index for index in values if code.axes[index] == Axes.KEPT]
    reduced = {index: instrs[index].args[0] for index in code.reductions_in(number)}
    stores = [(value, code.store(at, value)) for at, value in code.stores_in(number).items()]
    arrays = [at for at in sorted(code.body.loaded) if code.body.operands[at].axes == Axes.ALL]
    # What is reduced as it lies in memory needs no copy.
    as_stored = {x: instrs[x].detail for x in reduced.values() if instrs[x].opcode is Opcode.LOAD and not stores}
    as_stored = {x: at for x, at in as_stored.items() if code.stored_type(at) == code.value_type(x)}
    terms = sorted(set(reduced.values()).difference(as_stored))

    def loops(offset: str, length: str) -> list[str]:
        given = {index: f"s{index}[i]" for index in spread}
        return [
            f"const int n = {length};",
            *pointers(code, Axes.ALL, f"tile.start + {offset}"),
            *(f"prefetch_block(x{at}, n);" for at in arrays[number :: code.passes]),
            *(f"auto* const t{value} = terms{value} + {offset};" for value in terms),
            *tile_loops(code, elements, size="kSpan", given=given, stores=stores, left=terms),
        ]

    whole = [f"alignas(64) {code.value_type(index)} s{index}[kSpan + kSlack];" for index in spread]
    whole += [*(f"spread(s{index}, state.v{index}, tile);" for index in spread), *loops("0", "tile.size()")]
    splats = [f"const Splat s{index}{{state.v{index}[tile.first + run.line]}};" for index in spread]
    runs = block("for (Run run(tile); run.advance();)", [*splats, *loops("run.offset", "run.length")])
    tile = [
        *(f"alignas(64) {code.value_type(value)} terms{value}[kSpan + kSlack];" for value in terms),
        *(
            f"auto* const terms{x} = reinterpret_cast<{code.value_type(x)}*>(data[{at}]) + tile.start;"
            for x, at in as_stored.items()
        ),
        *block("if (tile.has_wide_slices())", runs),
        *block("else", whole),
    ]
    for index, value in reduced.items():
        if code.axes[index] == Axes.KEPT:
            tile.append(f"state.r{index}.add(terms{value}, tile);")
        else:
            tile.append(
                f"static_cast<Columns*>(piece.columns)->r{index}.add_across(terms{value}, tile.column(), tile);"
            )
    return [*code.invariants(values), *block("for (Tile tile(piece); tile.advance();)", tile)]
