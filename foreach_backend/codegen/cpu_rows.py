"""C++ for a CPU body with rows. Passes over a block's elements take turns with steps over its results.

Step 0 loads the operands of the kept axis, step n follows pass n - 1, and the last step stores. `State` carries values
from each to the next.
"""

from __future__ import annotations

from collections.abc import Callable

from ..ir import Axes
from .statements import PARAMETERS, Statements, block
from .tiles import pointers, tile_loops


def functions(code: Statements) -> list[str]:
    kept = [index for index in code.live if code.axes[index] == Axes.KEPT]
    later = (arg for index in kept for arg in code.body.instrs[index].args if code.rounds[arg] < code.rounds[index])
    stored = (value for value in code.stores[Axes.KEPT].values() if code.rounds[value] < code.passes)
    looped = (value for number in range(code.passes) for value in code.values_in(number))
    carried = sorted({*later, *stored, *looped}.intersection(kept))
    fields = [f"Results<{code.accumulator(index)}> r{index};" for index in code.reductions]
    fields += [f"alignas(64) {code.value_type(index)} v{index}[kResults];" for index in carried]
    merge = [f"state.r{index}.merge(other.r{index}, results);" for index in code.reductions]
    return [
        *block("struct State", fields, "};"),
        "FB_EXPORT i64 fb_state_bytes() { return sizeof(State); }",
        *block("FB_EXPORT void fb_merge(State& state, const State& other, int results)", merge),
        *_switch("fb_step", "int results", code.passes + 1, lambda number: _step(code, number, carried)),
        *_switch("fb_pass", "const Piece& piece", code.passes, lambda number: _pass(code, number)),
    ]


def _switch(name: str, parameter: str, count: int, case: Callable[[int], list[str]]) -> list[str]:
    cases = (line for number in range(count) for line in block(f"if (number == {number})", case(number)))
    opening = f"FB_EXPORT int {name}({PARAMETERS}, State& __restrict__ state, int number, {parameter})"
    return block(opening, ["int failed = 0;", *cases, "return failed;"])


def _step(code: Statements, number: int, carried: list[int]) -> list[str]:
    instrs = code.body.instrs
    own = [index for index in code.live if (code.axes[index], code.rounds[index]) == (Axes.KEPT, number)]
    computed = [index for index in own if index not in code.reductions]
    stores = [(index, f"state.v{index}[start + i] = v{index};") for index in own if index in carried]
    stores += [(value, code.store(at, value)) for at, value in code.stores[Axes.KEPT].items() if number == code.passes]
    used = {*(arg for index in computed for arg in instrs[index].args), *(value for value, _ in stores)}
    given = {i: f"state.v{i}[start + i]" for i in used if code.axes[i] and code.rounds[i] < number}
    given |= {index: f"state.r{index}.value(start + i)" for index in own if index in code.reductions}
    tile = [
        "const int n = results - start < kSpan ? results - start : kSpan;",
        *pointers(code, Axes.KEPT, "start"),
        *tile_loops(code, computed, size="kSpan", given=given, stores=stores),
    ]
    return [
        *code.invariants(used),
        *(f"state.r{index}.clear(results);" for index in code.reductions_in(number)),
        *block("for (i64 start = 0; start < results; start += kSpan)", tile),
    ]


def _pass(code: Statements, number: int) -> list[str]:
    instrs, values = code.body.instrs, code.values_in(number)
    elements = [index for index in values if code.axes[index] == Axes.ALL]
    spread = [index for index in values if code.axes[index] == Axes.KEPT]
    reduced = {index: instrs[index].args[0] for index in code.reductions_in(number)}
    stores = [(value, code.store(at, value)) for at, value in code.stores_in(number).items()]
    arrays = [at for at in sorted(code.body.loaded) if code.body.operands[at].axes == Axes.ALL]
    given = {index: f"s{index}[i]" for index in spread}
    tile = [
        "const int n = tile.size();",
        *pointers(code, Axes.ALL, "tile.start"),
        *(f"prefetch_block(x{at}, n);" for at in arrays[number :: code.passes]),
        *(f"alignas(64) {code.value_type(index)} s{index}[kSpan + kSlack];" for index in spread),
        *(f"spread(s{index}, state.v{index}, tile);" for index in spread),
        *tile_loops(code, elements, size="kSpan", given=given, stores=stores, left=reduced.values()),
        *(f"state.r{index}.add(t{value}, tile);" for index, value in reduced.items()),
    ]
    return [*code.invariants(values), *block("for (Tile tile(piece); tile.advance();)", tile)]
