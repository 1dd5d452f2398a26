"""The C++ statements that the CPU and CUDA kernels have in common."""

from __future__ import annotations

from collections.abc import Iterable

from ..dtypes import C_TYPES
from ..ir import Body, Code, Phase, Role

# Every accumulator of csrc/kernel/reduce.h fits in this.
ACCUMULATOR_BYTES = 32


def indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def block(opening: str, lines: Iterable[str], closing: str = "}") -> list[str]:
    return [f"{opening} {{", *indent(lines), closing]


class Statements:
    """Value `n` is the variable `vn`. The code may use `data`, `numbers`, `extra`, `count` and `partial`."""

    def __init__(self, body: Body) -> None:
        self.body = body
        self.phases = body.phases()
        stores = [(at, operand) for at, operand in enumerate(body.operands) if operand.result is not None]
        self.array_stores = {at: o.result for at, o in stores if o.role is Role.ARRAY and o.result is not None}
        self.uniform_stores = {at: o.result for at, o in stores if o.role is Role.UNIFORM and o.result is not None}
        self.live = self.needed(
            [*self.array_stores.values(), *self.uniform_stores.values(), *body.indices(Code.NONZERO)]
        )
        self.reductions = [index for index in self.live if body.instrs[index].code is Code.REDUCE]

    def needed(self, roots: Iterable[int]) -> list[int]:
        wanted = set(roots)
        for index in reversed(range(len(self.body.instrs))):
            if index in wanted:
                wanted.update(self.body.instrs[index].args)
        return sorted(wanted)

    def value_type(self, index: int) -> str:
        return C_TYPES[self.body.instrs[index].dtype].value

    def stored_type(self, operand: int) -> str:
        return C_TYPES[self.body.operands[operand].dtype].stored

    def math_functions(self) -> list[tuple[str, int]]:
        """Names and arities, less the powers, which the headers always define."""
        instrs = (self.body.instrs[index] for index in self.live)
        used = {(str(instr.detail), len(instr.args)) for instr in instrs if instr.code is Code.MATH}
        return sorted(pair for pair in used if not pair[0].startswith("pow"))

    def partial_struct(self) -> list[str]:
        fields = [f"{self.body.instrs[i].detail}<{self.value_type(i)}> r{i};" for i in self.reductions]
        merge = block("void merge(const Partial& other)", (f"r{i}.merge(other.r{i});" for i in self.reductions))
        size = f"static_assert(sizeof(Partial) <= {max(self.partial_bytes, 1)});"
        return [*block("struct Partial", [*fields, *merge], "};"), size]

    @property
    def partial_bytes(self) -> int:
        return ACCUMULATOR_BYTES * len(self.reductions)

    def define(self, index: int) -> list[str]:
        """An ARRAY or STACK operand `k` is read as `xk[i]`."""
        code, _, args, detail = self.body.instrs[index]
        kind, name, names = self.value_type(index), f"v{index}", [f"v{arg}" for arg in args]
        if code is Code.LOAD:
            return self._load(index, int(detail))
        if code is Code.FOLD:
            items = int(self.body.instrs[args[1]].detail)
            item = f"uniform<{self.stored_type(items)}>({names[1]}[k])"
            step = f"{name} = {kind}({str(detail).format(name, 'item')});"
            loop = block(f"for (Word k = 1; k <= {names[1]}[0]; ++k)", [f"const {kind} item = {item};", step])
            return [f"{kind} {name} = {names[0]};", *loop]
        if code is Code.NONZERO:
            return [f"const {kind} {name} = {names[0]};", f"failed |= {name} == 0;"]
        expression = {
            Code.NUMBER: f"bit_cast<{kind}>(numbers[{detail}])",
            Code.MATH: f"fb::{detail}({', '.join(names)})",
            Code.REDUCE: f"partial.r{index}.value()",
            Code.COUNT: "count",
        }.get(code) or str(detail).format(*names)
        return [f"const {kind} {name} = {kind}({expression});"]

    def _load(self, index: int, operand: int) -> list[str]:
        role, stored = self.body.operands[operand].role, self.stored_type(operand)
        if role is Role.LIST:
            return [f"const Word* const v{index} = list_at(extra, data[{operand}]);"]
        expression = {
            Role.UNIFORM: f"uniform<{stored}>(data[{operand}])",
            Role.HOST: f"by_value<{stored}>(data[{operand}])",
        }.get(role, f"decode(x{operand}[i])")
        return [f"const {self.value_type(index)} v{index} = {expression};"]

    def defined(self, indices: Iterable[int], phase: Phase) -> list[str]:
        return [line for index in indices if self.phases[index] is phase for line in self.define(index)]

    def loop_values(self) -> list[int]:
        checks = (index for index in self.body.indices(Code.NONZERO) if self.phases[index] is not Phase.AFTER)
        reduced = (self.body.instrs[index].args[0] for index in self.reductions)
        return self.needed([*self.array_stores.values(), *reduced, *checks])

    def finish(self) -> list[str]:
        """The work done once per tensor, after its loop. All loads come before the first store."""
        values = self.needed([*self.uniform_stores.values(), *self.body.indices(Code.NONZERO)])
        stores = (f"store_uniform<{self.stored_type(at)}>(data[{at}], v{v});" for at, v in self.uniform_stores.items())
        return [*self.defined(values, Phase.BEFORE), *self.defined(values, Phase.AFTER), *stores]
