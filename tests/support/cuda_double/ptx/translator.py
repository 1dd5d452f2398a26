"""Writes a module of PTX as C++ that holds the tables of program.h, with an `Entry` for each kernel."""

from __future__ import annotations

from collections import ChainMap
from dataclasses import dataclass, replace

from .forms import Form, form_of
from .parser import Block, Declaration, Function, Instruction, Label, UnknownPtx, items, number, parse

# These follow program.h.
_ZERO, _SINK, _THREAD, _BLOCK, _FIRST_REGISTER = range(5)
_VARIABLE_BITS = 16
_GENERIC = 1 << 62

_RETURN = "the end of the function"  # a label that no PTX can name
_STORAGES = {"param": "kThread", "local": "kThread", "shared": "kBlock", "global": "kModule", "const": "kModule"}


@dataclass
class Operand:
    """A register plus a constant. A label's constant is set when the translator reaches it."""

    register: int = _ZERO
    constant: int = 0


Scope = ChainMap[str, Operand]


def translate(ptx: str) -> str:
    return _Translator(ptx).source()


class _Translator:
    def __init__(self, ptx: str) -> None:
        self.module = parse(ptx)
        self.forms: dict[tuple[str, Form], int] = {}
        self.code: list[Operand] = []
        self.variables = ["{}"]  # a null address belongs to no variable
        self.data = bytearray()
        self.registers = _FIRST_REGISTER
        self.used_bytes = {"kThread": 0, "kBlock": 0}

    def source(self) -> str:
        scope = Scope({"_": Operand(_SINK), "%tid.x": Operand(_THREAD), "%ctaid.x": Operand(_BLOCK)})
        for variable in self.module.variables:
            self.declare(variable, scope)
        entries = [self.entry(name, x, scope.new_child()) for name, x in self.module.functions.items() if x.is_entry]
        forms = (f'{{.run = {form.function}, .spelling = "{spelling}"{form.fields}}}' for spelling, form in self.forms)
        code = (f"{operand.register},{operand.constant % 2**64}u" for operand in self.code)
        lines = [
            '#include "ptx/program.h"',
            "namespace ptx {",
            *(f"Semantics {function};" for function in sorted({form.function for _, form in self.forms})),
            f"const Form forms[] = {{{', '.join(forms)}}};",
            f"const Operand code[] = {{{','.join(code)}}};",
            f"const Variable variables[] = {{{', '.join(self.variables)}}};",
            f"const unsigned char data[] = {{{','.join(map(str, [*self.data, 0]))}}};",
            *entries,
            "}",
        ]
        return "\n".join(lines) + "\n"

    def entry(self, name: str, function: Function, scope: Scope) -> str:
        if len(function.parameters) != 1:
            raise UnknownPtx(f"the kernel `{name}`, which has other than one parameter")
        (parameter,), start = function.parameters, len(self.code)
        self.registers, self.used_bytes["kThread"] = _FIRST_REGISTER, 0
        scope[parameter.names[0]] = self.variable(parameter, "kLaunch", 0)
        self.function(function, scope)
        self.instruction(Instruction("exit", [], None), scope)
        sizes = [start, len(self.variables), self.registers, self.used_bytes["kThread"], self.used_bytes["kBlock"]]
        program = f"{{forms, code, variables, data, {', '.join(map(str, sizes))}}}"
        run = f"[](Device* device, const void* parameter) {{ run({program}, *device, parameter); }}"
        return f'extern "C" const Entry entry_{name} = {{{run}, {parameter.size}}};'

    def declare(self, declaration: Declaration, scope: Scope) -> None:
        if declaration.space == "reg":
            scope.update({name: Operand(at) for at, name in enumerate(declaration.names, self.registers)})
            self.registers += len(declaration.names)
            return
        storage = _STORAGES[declaration.space]
        if storage == "kModule":
            offset = len(self.data)
            self.data += declaration.data.ljust(declaration.size, b"\0")
        else:
            offset = self.used_bytes[storage]
            self.used_bytes[storage] += declaration.size
        scope[declaration.names[0]] = self.variable(declaration, storage, offset)

    def variable(self, declaration: Declaration, storage: str, offset: int) -> Operand:
        """Gives its address."""
        if max(declaration.size, len(self.variables)) >> _VARIABLE_BITS:
            raise UnknownPtx(f"the variable `{declaration.names[0]}`, for which there are no addresses left")
        address = len(self.variables) << _VARIABLE_BITS
        self.variables.append(f"{{k{declaration.space.title()}, {storage}, {offset}, {declaration.size}}}")
        return Operand(constant=address | _GENERIC * (declaration.space == "global"))

    def function(self, function: Function, scope: Scope) -> None:
        scope[_RETURN] = end = Operand()
        self.block(function.body, scope)
        end.constant = len(self.code)

    def block(self, block: Block, outer: Scope) -> None:
        scope = outer.new_child({x.name: Operand() for x in block.statements if isinstance(x, Label)})
        for statement in block.statements:
            if isinstance(statement, Instruction):
                self.instruction(statement, scope)
            elif isinstance(statement, Label):
                scope[statement.name].constant = len(self.code)
            elif isinstance(statement, Declaration):
                self.declare(statement, scope)
            else:
                self.block(statement, scope)

    def instruction(self, instruction: Instruction, scope: Scope) -> None:
        spelling, texts, guard = instruction.spelling, instruction.operands, instruction.guard
        if guard:
            # A branch takes its guard along. Any other instruction gets a branch around it.
            predicate, wanted = _operand(guard.removeprefix("!"), scope), not guard.startswith("!")
            if spelling in ("bra", "bra.uni") and len(texts) == 1:
                self.emit("bra", form_of("bra"), [_operand(texts[0], scope), predicate, Operand(constant=wanted)])
            else:
                self.emit("bra", form_of("bra"), [after := Operand(), predicate, Operand(constant=not wanted)])
                self.instruction(replace(instruction, guard=None), scope)
                after.constant = len(self.code)
        elif spelling == "ret":
            self.emit("bra", form_of("bra"), [scope[_RETURN]])
        elif spelling in ("call", "call.uni"):
            self.call(texts, scope)
        else:
            form, operands = _arrange(instruction)
            self.emit(spelling, form, [_operand(text, scope) for text in operands])

    def call(self, texts: list[str], scope: Scope) -> None:
        """Inlines the function, whose parameters become other names for the caller's."""
        results = items(texts[0]) if texts[0].startswith("(") else []
        name, *arguments = texts[bool(results) :]
        if name == "__assertfail":
            return self.instruction(Instruction("trap", [], None), scope)
        if name not in self.module.functions:
            raise UnknownPtx(f"the function `{name}`")
        function = self.module.functions[name]
        pairs = zip([*function.results, *function.parameters], [*results, *items("".join(arguments))], strict=True)
        self.function(function, Scope({own.names[0]: _operand(given, scope) for own, given in pairs}, scope.maps[-1]))

    def emit(self, spelling: str, form: Form, operands: list[Operand]) -> None:
        self.code += [Operand(self.forms.setdefault((spelling, form), len(self.forms)), len(operands)), *operands]


def _arrange(instruction: Instruction) -> tuple[Form, list[str]]:
    """The form, and its operands with vectors spread out."""
    form, texts = form_of(instruction.spelling), instruction.operands
    spread = [item for text in texts for item in (items(text) if text.startswith("{") else [text])]
    expected = form.operands + form.lanes - 1
    if form.function == "move" and len(spread) in (3, 5):
        form, expected = replace(form, function="unpack" if texts[0].startswith("{") else "pack"), len(spread)
    if len(texts) != form.operands or len(spread) != expected:
        raise UnknownPtx(f"the operands of `{instruction.spelling} {', '.join(texts)}`")
    if form.function.startswith("shuffle"):
        value, _, predicate = spread[0].partition("|")
        spread = [value, *spread[1:], predicate or "_"]
    return form, spread


def _operand(text: str, scope: Scope) -> Operand:
    if text.startswith("["):
        name, _, offset = text.strip("[]").partition("+")
        base = _operand(name.strip(), scope)
        return Operand(base.register, base.constant + number(offset.strip() or "0"))
    try:
        return scope[text]
    except KeyError:
        return Operand(constant=number(text))
