"""CUDA C++: the body as a struct that csrc/kernel/cuda/kernel.h drives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...ir.body import Axes, Body, Map, Operand
from ...ir.opcodes import Opcode
from ..statements import PARAMETERS, Statements, block

_UNCHECKED = "[[maybe_unused]] int failed = 0;  // like ATen, CUDA does not report a zero divisor"


def _is_array(operand: Operand) -> bool:
    return operand.axes == Axes.ALL and operand.map in (Map.STRIDED, Map.INDEXED)


def lanes(body: Body) -> int:
    """Elements per thread and step: 16 bytes of the narrowest array, within what registers can hold."""
    narrowest = min((operand.dtype.itemsize for operand in body.operands if _is_array(operand)), default=16)
    return min(max(16 // narrowest, 4 * bool(body.indices(Opcode.RANDOM))), 8)  # four threads share their draws


def depth(body: Body) -> int:
    """Steps that a thread loads before it computes any. A reduction of few arrays needs four loads in flight."""
    arrays = sum(_is_array(body.operands[at]) for at in body.loaded)
    # Draws shuffle, so a whole warp must take the same steps.
    return max(4 // max(arrays, 1), 1) if body.indices(Opcode.REDUCE) and not body.indices(Opcode.RANDOM) else 1


def always_wide(body: Body) -> bool:
    """Wide paths for odd layouts triple the time to compile, and do not help a body that is bound by arithmetic."""
    is_small = len(body.operands) <= 12 and len(body.instrs) + 20 * len(body.indices(Opcode.MATH)) <= 200
    return is_small and not body.indices(Opcode.RANDOM)


def source(body: Body) -> str:
    code = Statements(body)
    maps = {operand.map for operand in body.operands}
    randoms = [at for at, operand in enumerate(body.operands) if operand.map is Map.POSITION]
    constants = {
        "kOperands": len(body.operands),
        "kLanes": lanes(body),
        "kDepth": depth(body),
        "kRandomOperand": randoms[0] if randoms else -1,
        "kAlwaysWide": always_wide(body),
        "kLoops": body.has_loop,
        "kSlices": body.has_slices,
        "kCrosses": body.crosses,
        "kAccumulatorBytes": code.packed_bytes(Axes.KEPT) + code.packed_bytes(Axes.REDUCED),
        "kIndexed": Map.INDEXED in maps,
        "kReduces": bool(code.partial_bytes),
    }
    members = [f"static constexpr {type(x).__name__} {name} = {str(x).lower()};" for name, x in constants.items()]
    if body.has_slices:
        members.append(f"template <int N> using Walker = {'Band' if body.crosses else 'Team'}<Body, N>;")
        opening = f"template <class Walk> static void run({PARAMETERS}, i64 kept, const Walk& walk)"
        members += block(opening, [*_preamble(code), *(_band(code) if body.crosses else _team(code))])
    else:
        run = [
            _UNCHECKED,
            *code.invariants(code.values_in(0)),
            *block("chunk.for_each([&](auto at)", _fetch(code, 0), "});"),
        ]
        opening = f"template <class Chunk> static void run({PARAMETERS}, const Chunk& chunk, Partial& partial0)"
        members += ["using Partial = Partial0;", *block(opening, run)]
        members += block(f"static void finish({PARAMETERS}, const Partial& partial0)", [_UNCHECKED, *code.finish()])
    lines = [
        '#include "cuda/kernel.h"',
        "namespace fb {",
        *(f"FB_MATH({name})" for name, _ in code.math_functions()),
        *(line for number in range(code.passes) for line in code.partial_struct(f"partial{number}")),
        *code.partial_struct("crossing") * body.crosses,
        *block("struct Body", members, "};"),
        "}  // namespace fb",
        "FB_ENTRY_POINTS(fb::Body)",
        *["FB_UPLOAD_ENTRY_POINT"] * (Map.LISTED in maps),
    ]
    return "\n".join(lines) + "\n"


def _preamble(code: Statements) -> list[str]:
    vectors = (at for at, operand in enumerate(code.body.operands) if operand.axes in (Axes.KEPT, Axes.REDUCED))
    pointers = (f"const Contiguous<{code.stored_type(at)}> x{at}{{data[{at}]}};" for at in vectors)
    return [_UNCHECKED, *code.invariants(code.live), *pointers]


def _stores(code: Statements, axis: Axes) -> list[str]:
    return [f"if (data[{at}]) {code.store(at, value)}" for at, value in code.stores[axis].items()]


def _team(code: Statements) -> list[str]:
    """Every thread of a team works out its results' values, and one of them stores. `kn[j]` is `vn` of result `j`."""
    kept = [index for index in code.live if code.axes[index] == Axes.KEPT]

    def known(rounds: int) -> list[str]:
        return [f"[[maybe_unused]] const auto v{i} = k{i}[j];" for i in kept if code.rounds[i] < rounds]

    def for_each_result(lines: Iterable[str]) -> list[str]:
        return ["#pragma unroll", *block("for (int j = 0; j < N; ++j)", ["const i64 i = walk.result + j;", *lines])]

    lines = ["constexpr int N = Walk::kResults;", *(f"{code.value_type(index)} k{index}[N];" for index in kept)]
    partial: list[str] = []
    for number in range(code.passes + 1):
        own = [index for index in kept if code.rounds[index] == number]
        saves = (f"k{index}[j] = v{index};" for index in own)
        lines += for_each_result([*partial, *known(number), *code.defined(own, Axes.KEPT), *saves])
        if number < code.passes:
            partial = [f"[[maybe_unused]] auto& partial{number} = partials{number}[j];"]
            fetch = _fetch(code, number, ["const int j = N > 1 ? i : 0;", *partial, *known(number + 1)])
            lines += [
                f"Several<Partial{number}, N> partials{number};",
                *block("walk.for_each([&](auto at)", fetch, "});"),
            ]
            lines += [f"if (!walk.merge(partials{number})) return;"] * bool(code.reductions_in(number))
    stores = for_each_result([*known(code.passes + 1), *_stores(code, Axes.KEPT)])
    return [*lines, *block("if (walk.stores_result())", stores) * bool(code.stores[Axes.KEPT])]


def _band(code: Statements) -> list[str]:
    def finish(axis: Axes, parameter: str, closing: str) -> list[str]:
        return block(f"[&](i64 i, const {parameter})", [*code.defined(code.live, axis), *_stores(code, axis)], closing)

    fetch = _fetch(code, 0, ["[[maybe_unused]] auto& crossing = columns[i];"], "Partial0& partial0, auto& columns")
    return [
        *block("walk.template run<Partial0, Crossing>([&](auto at)", fetch, "},"),
        *finish(Axes.KEPT, "Partial0& partial0", "},"),
        *finish(Axes.REDUCED, "Crossing& crossing", "});"),
    ]


def _fetch(code: Statements, number: int, preface: Sequence[str] = (), parameters: str = "") -> list[str]:
    """Loads the operands of a pass at the cursor `at`, and returns the rest of the work on them."""
    body, stores, values = code.body, code.stores_in(number), code.values_in(number)
    randoms = [index for index in values if body.instrs[index].opcode is Opcode.RANDOM]
    values = [index for index in values if all(index != body.instrs[draw].args[2] for draw in randoms)]
    loads = {body.instrs[i].detail for i in values if body.instrs[i].opcode is Opcode.LOAD and code.axes[i] == Axes.ALL}
    arrays = sorted({*loads, *stores})
    element = [
        *preface,
        *code.defined(values, Axes.ALL),
        *(code.store(at, value) for at, value in stores.items()),
        *(
            f"{code.partial(index)}.r{index}.add(v{body.instrs[index].args[0]});"
            for index in code.reductions_in(number)
        ),
    ]
    work = [_draw(body, index) for index in randoms]
    work += ["#pragma unroll", *block("for (int i = 0; i < at.kLanes; ++i)", element)]
    for at in stores:
        condition = "" if at in body.loaded else f"if (data[{at}]) "
        work.append(f"{condition}store({_cursor(code, at)}, {at}, x{at});")
    fetch = []
    for at in arrays:
        access = "gather" if body.operands[at].map is Map.LISTED else "load"
        access, cursor = (access, _cursor(code, at)) if at in loads else ("blank", "at")
        fetch.append(f"auto x{at} = {access}<{code.stored_type(at)}>({cursor}, {at});")
    captures = ", ".join(["&", "at", *(f"x{at}" for at in arrays)])
    return [*fetch, *block(f"return [{captures}]({parameters}) mutable", work, "};")]


def _draw(body: Body, index: int) -> str:
    (seed, offset, position), distribution = body.instrs[index].args, body.instrs[index].detail.name.title()
    return f"auto d{index} = draw<{distribution}>(at, {body.instrs[position].detail}, v{seed}, v{offset});"


def _cursor(code: Statements, at: int) -> str:
    index, wraps = code.body.operands[at].indices, str(code.body.operands[at].wraps).lower()
    return "at" if index is None else f"indexed<{code.stored_type(index)}>(at, {index}, {wraps})"
