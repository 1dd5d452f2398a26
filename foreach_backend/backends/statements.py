"""The C++ statements that the CPU and CUDA kernels have in common."""

from __future__ import annotations

from collections.abc import Iterable

from ..ir.body import Axes, Body, Instr, Map
from ..ir.dtypes import C_TYPES, FLOAT8S, HALVES
from ..ir.opcodes import Accumulator, Opcode

# Every accumulator of csrc/kernel/reduce.h fits in this.
ACCUMULATOR_BYTES = 32
PARAMETERS = "const Word* data, const Word* numbers, const Word* extra, i64 count"

# Any other opcode is the function of its name in csrc/kernel/scalar.h.
_SPELLINGS = {
    Opcode.NONZERO: "{0}",
    Opcode.SELECT: "{0} ? {1} : {2}",
    Opcode.COMPLEX: "{0}, {1}",
    Opcode.REAL: "{0}.re",
    Opcode.IMAG: "{0}.im",
    Opcode.NEG: "-{0}",
    Opcode.NOT: "~{0}",
    **{
        Opcode[name]: f"{{0}} {symbol} {{1}}"
        for name, symbol in zip("EQ NE LT LE ADD SUB MUL DIV AND OR XOR".split(), "== != < <= + - * / & | ^".split())
    },
}


def block(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{", *(f"  {line}" for line in lines), closing]


def _spell(opcode: Opcode, names: list[str]) -> str:
    spelling = _SPELLINGS.get(opcode)
    return spelling.format(*names) if spelling else f"fb::{opcode.name.lower()}({', '.join(names)})"


def _rounded(instr: Instr, expression: str) -> str:
    function = f"round_{'clear_' * (instr.detail is True)}{C_TYPES[instr.dtype].stored}"
    return f"{function}({expression})" if instr.dtype in (*HALVES, *FLOAT8S) else expression


class Statements:
    """Value `n` is the variable `vn`. The code may use the PARAMETERS, and `partialn` once pass `n` has ended.

    `count` is the length of the reduced axis, and in a body with slices `kept` is that of the other.
    """

    def __init__(self, body: Body) -> None:
        self.body, self.axes, self.rounds = body, body.axes, body.rounds
        self.stores: dict[Axes, dict[int, int]] = {Axes(axes): {} for axes in range(4)}  # operand: value
        for at, operand in enumerate(body.operands):
            if operand.result is not None:
                self.stores[operand.axes][at] = operand.result
        self.checks = body.indices(Opcode.NONZERO)
        self.live = self.needed([*(value for group in self.stores.values() for value in group.values()), *self.checks])
        self.reductions = [index for index in self.live if body.instrs[index].opcode is Opcode.REDUCE]
        self._looped_checks = [index for index in self.checks if self.axes[index] == Axes.ALL or not self.rounds[index]]
        looped = (*self.stores[Axes.ALL].values(), *self._looped_checks)
        self.passes = max([1, *(self.rounds[i] for i in self.reductions), *(self.rounds[i] + 1 for i in looped)])

    def needed(self, roots: Iterable[int], within: Axes | None = None) -> list[int]:
        """With `within`, values of other axes are taken as known."""
        wanted = set(roots)
        for index in reversed(range(len(self.body.instrs))):
            if index in wanted and within in (None, self.axes[index]):
                wanted.update(self.body.instrs[index].args)
        return sorted(wanted)

    def value_type(self, index: int) -> str:
        return C_TYPES[self.body.instrs[index].dtype].value

    def stored_type(self, operand: int) -> str:
        return C_TYPES[self.body.operands[operand].dtype].stored

    def accumulator(self, index: int) -> str:
        return f"{self.body.instrs[index].detail.accumulator.name.title()}<{self.value_type(index)}>"

    def math_functions(self) -> list[tuple[str, int]]:
        """Names and arities, less the powers, which the headers always define."""
        instrs = (self.body.instrs[index] for index in self.live)
        used = {(instr.detail, len(instr.args)) for instr in instrs if instr.opcode is Opcode.MATH}
        return sorted(pair for pair in used if not pair[0].startswith("pow"))

    def reductions_in(self, number: int) -> list[int]:
        return [index for index in self.reductions if self.rounds[index] == number + 1]

    def partial(self, index: int) -> str:
        """The variable that holds a reduction's accumulator."""
        return "crossing" if self.axes[index] == Axes.REDUCED else f"partial{self.rounds[index] - 1}"

    def stores_in(self, number: int) -> dict[int, int]:
        """Elements are written in the last pass, so that every pass can load them afresh."""
        return self.stores[Axes.ALL] if number == self.passes - 1 else {}

    def values_in(self, number: int) -> list[int]:
        """Those that a pass over the elements computes, and those of fewer axes that it takes."""
        reduced = (self.body.instrs[index].args[0] for index in self.reductions_in(number))
        checks = (index for index in self._looped_checks if self.rounds[index] == number)
        return self.needed([*self.stores_in(number).values(), *reduced, *checks], Axes.ALL)

    def partial_struct(self, variable: str) -> list[str]:
        own, name = [index for index in self.reductions if self.partial(index) == variable], variable.title()
        merge = block(f"void merge(const {name}& other)", (f"r{i}.merge(other.r{i});" for i in own))
        size = f"static_assert(sizeof({name}) <= {max(self.partial_bytes, 1)});"
        return [*block(f"struct {name}", [*(f"{self.accumulator(i)} r{i};" for i in own), *merge], "};"), size]

    @property
    def partial_bytes(self) -> int:
        """A 0-dim store waits for the end of the loop even if no reduction is left, and that takes a Partial too."""
        waits = self.body.has_loop and bool(self.stores[Axes.NONE])
        return ACCUMULATOR_BYTES * max(len(self.reductions), waits)

    def packed_bytes(self, axis: Axes) -> int:
        """The most that a CUDA thread's accumulators for one result on this axis take."""
        own = [self.body.instrs[index] for index in self.reductions if self.axes[index] == axis]
        return sum(max(x.dtype.itemsize, 4) * (4 if x.detail.accumulator is Accumulator.DEVIATION else 2) for x in own)

    def define(self, index: int) -> list[str]:
        """An operand `k` that has axes is read as `xk[i]`."""
        instr = self.body.instrs[index]
        kind, name, names = self.value_type(index), f"v{index}", [f"v{arg}" for arg in instr.args]
        if instr.opcode is Opcode.LOAD:
            return self._load(index, instr.detail)
        if instr.opcode is Opcode.ACCUMULATE:
            item = f"uniform<{self.stored_type(self.body.instrs[instr.args[1]].detail)}>({names[1]}[k])"
            step = f"{name} = {kind}({_rounded(instr, _spell(instr.detail, [name, 'item']))});"
            loop = block(f"for (Word k = 1; k <= {names[1]}[0]; ++k)", [f"const {kind} item = {item};", step])
            return [f"{kind} {name} = {names[0]};", *loop]
        check = [f"failed |= {name} == 0;"] * (instr.opcode is Opcode.NONZERO)
        return [f"const {kind} {name} = {kind}({self._expression(index, names)});", *check]

    def _expression(self, index: int, names: list[str]) -> str:
        instr = self.body.instrs[index]
        match instr.opcode:
            case Opcode.NUMBER:
                return f"bit_cast<{self.value_type(index)}>(numbers[{instr.detail}])"
            case Opcode.CONSTANT:
                return repr(instr.detail).replace("inf", "infinity()")
            case Opcode.MATH:
                return f"fb::{instr.detail}({', '.join(names)})"
            case Opcode.RANDOM:
                return f"bit_cast<{self.value_type(index)}>(d{index}[i])"
            case Opcode.COUNT:
                return "kept" if instr.detail == Axes.KEPT else "count"
            case Opcode.REDUCE:
                return f"{self.partial(index)}.r{index}.value()"
            case Opcode.CAST:
                return _rounded(instr, names[0])
            case Opcode.BITCAST:
                old, new = (C_TYPES[x.dtype].stored for x in (self.body.instrs[instr.args[0]], instr))
                return f"decode(bit_cast<{new}>(encode<{old}>({names[0]})))"
        return _spell(instr.opcode, names)

    def _load(self, index: int, at: int) -> list[str]:
        operand, stored = self.body.operands[at], self.stored_type(at)
        if operand.axes:
            return [f"const {self.value_type(index)} v{index} = decode(x{at}[i]);"]
        if operand.map is Map.LISTED:
            return [f"const Word* const v{index} = list_at(extra, data[{at}]);"]
        function = "by_value" if operand.map is Map.HOST else "uniform"
        return [f"const {self.value_type(index)} v{index} = {function}<{stored}>(data[{at}]);"]

    def defined(self, indices: Iterable[int], axes: Axes) -> list[str]:
        return [line for index in indices if self.axes[index] == axes for line in self.define(index)]

    def invariants(self, values: Iterable[int]) -> list[str]:
        """Defines the values without axes among these, and what they need."""
        return self.defined(self.needed(index for index in values if not self.axes[index]), Axes.NONE)

    def store(self, at: int, value: int) -> str:
        return f"x{at}[i] = encode<{self.stored_type(at)}>(v{value});"

    def finish(self) -> list[str]:
        """The work done once per tensor, after its loop. All loads come before the first store."""
        stores = self.stores[Axes.NONE]
        lines = self.defined(self.needed([*stores.values(), *self.checks]), Axes.NONE)
        return [*lines, *(f"store_uniform<{self.stored_type(at)}>(data[{at}], v{v});" for at, v in stores.items())]
