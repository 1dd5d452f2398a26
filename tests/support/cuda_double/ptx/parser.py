"""Reads PTX into functions, declarations and instructions. It skips nothing that could change a result."""

from __future__ import annotations

import re
from dataclasses import dataclass, field


class UnknownPtx(Exception):
    """The text holds something whose meaning the translator does not know."""


@dataclass
class Declaration:
    """Of registers, or of a variable in memory."""

    space: str
    names: list[str]
    size: int  # in bytes
    data: bytes = b""  # the first bytes of its initial value, which goes on with zeros


@dataclass
class Instruction:
    spelling: str  # the opcode with its modifiers, as in `add.rn.f32`
    operands: list[str]
    guard: str | None  # as in `%p1` or `!%p1`


@dataclass
class Label:
    name: str


@dataclass
class Block:
    statements: list[Declaration | Instruction | Label | Block] = field(default_factory=list)


@dataclass
class Function:
    is_entry: bool
    results: list[Declaration]
    parameters: list[Declaration]
    body: Block


@dataclass
class Module:
    variables: list[Declaration] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)


_NAME = r"[%$\w]+"
_LINKAGE = r"(?:\.(?:visible|weak)\s+)?"
_HEADER = re.compile(r"\s*\.(?:version\s+[\d.]+|target\s+sm_\d+|address_size\s+64)\s")
_FUNCTION = re.compile(
    rf"\s*(?:\.extern\s+|{_LINKAGE})\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>{_NAME})\s*"
    r"\((?P<parameters>[^)]*)\)\s*(?:\.(?:maxntid|minnctapersm|noreturn)[\d\s,]*)*(?P<end>[;{])"
)
_STATEMENT = re.compile(rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{_NAME}):(?!:)|(?P<text>[^;]*);)")
_REGISTERS = re.compile(rf"\.reg\s*\.(?:pred|[bsuf](?:8|16|32|64))\s+({_NAME}(?:\s*,\s*{_NAME})*)(?:<(\d+)>)?")
_VARIABLE = re.compile(
    rf"{_LINKAGE}\.(?P<space>param|local|shared|global|const)\s+(?:\.align\s+\d+\s+)?\.[bsuf](?P<bits>8|16|32|64)\s+"
    rf"(?P<name>{_NAME})(?:\[(?P<count>\d+)\])?(?:\s*=\s*\{{?(?P<values>[^{{}}]*)\}}?)?"
)
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")


def number(text: str) -> int:
    """A float is written as its bits, and stays so."""
    if re.fullmatch(r"0[fF][0-9A-Fa-f]{8}|0[dD][0-9A-Fa-f]{16}", text):
        return int(text[2:], 16)
    if re.fullmatch(r"-?(?:0|[1-9]\d*|0[xX][0-9A-Fa-f]+)U?", text):
        return int(text.removesuffix("U"), 0)
    raise UnknownPtx(f"the operand `{text}`")


def items(text: str) -> list[str]:
    """Of a list that may stand in braces or parentheses."""
    return [item.strip() for item in text.strip("{}()").split(",") if item.strip()]


def parse(ptx: str) -> Module:
    text, at, module = re.sub(r"//.*", "", ptx).rstrip(), 0, Module()
    while at < len(text):
        if found := _HEADER.match(text, at):
            at = found.end()
        elif found := _FUNCTION.match(text, at):
            at = found.end()
            if found["end"] == "{":
                body, at = _block(text, at)
                lists = ([_declaration(item) for item in items(found[key] or "")] for key in ("results", "parameters"))
                module.functions[found["name"]] = Function(found["kind"] == "entry", *lists, body)
        else:
            found = _statement(text, at)
            module.variables.append(_declaration(found[0].strip().removesuffix(";")))
            at = found.end()
    return module


def _statement(text: str, at: int) -> re.Match[str]:
    if found := _STATEMENT.match(text, at):
        return found
    raise UnknownPtx(f"the unfinished text `{text[at : at + 80].strip()}`")


def _block(text: str, at: int) -> tuple[Block, int]:
    """Reads from after an opening brace, and also gives the position after the closing one."""
    block = Block()
    while (found := _statement(text, at))["brace"] != "}":
        at = found.end()
        if found["brace"]:
            inner, at = _block(text, at)
            block.statements.append(inner)
        elif found["label"]:
            block.statements.append(Label(found["label"]))
        elif parts := _INSTRUCTION.fullmatch(found["text"]):
            guard, spelling, rest = parts.groups()
            block.statements.append(Instruction(spelling, [x.strip() for x in _OPERAND.findall(rest)], guard))
        elif not found["text"].startswith(".pragma"):
            block.statements.append(_declaration(found["text"].strip()))
    return block, found.end()


def _declaration(text: str) -> Declaration:
    if found := _REGISTERS.fullmatch(text):
        names, count = found.groups()
        return Declaration("reg", [f"{names}{index}" for index in range(int(count))] if count else items(names), 8)
    if found := _VARIABLE.fullmatch(text):
        size = int(found["bits"]) // 8
        data = b"".join((number(item) % 256**size).to_bytes(size, "little") for item in items(found["values"] or ""))
        return Declaration(found["space"], [found["name"]], size * int(found["count"] or 1), data)
    raise UnknownPtx(f"the directive `{text[:80]}`")
