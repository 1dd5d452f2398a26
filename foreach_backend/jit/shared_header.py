"""Writes shared.h, which gives the runtime the enums, thresholds and reasons that Python owns."""

from __future__ import annotations

from collections.abc import Container, Iterator
from enum import Enum

import torch

from .. import policy, reasons
from ..compat.escapes import Escape
from ..compat.threads import Handoff
from ..ir.body import Axes, Map
from ..ir.dtypes import C_TYPES, keeps_bits
from ..ops.context import KNOWN_VALUES, MAX_DIMS, Kind, Part
from ..ops.effects import Access, Role
from ..ops.random import RandomOp
from ..ops.table import ShapeRule, StrideRule
from ..reasons import Reason
from ..watch.authors import Author
from ..watch.facts import Power
from ..watch.kinds import Contents
from ..watch.traps import Trigger

_ENUMS: tuple[type[Enum], ...] = (Access, Axes, RandomOp, Escape, Kind, StrideRule, Map, Part, ShapeRule)
_ENUMS += (Author, Contents, Handoff, Power, Role, Trigger, policy.Merging)


def text(words: Container[str] | None = None) -> str:
    """With `words`, it leaves out the enums, thresholds and reasons that are not among them."""
    kept = " || ".join(f"dtype == c10::k{_ATEN_NAMES[dtype]}" for dtype in C_TYPES if keeps_bits(dtype))
    known = "".join(f"value == {_double(x)} ? Kind::{_name(kind.name)} : " for kind, x in KNOWN_VALUES.items())
    lines = [
        "#pragma once",
        "#include <c10/core/ScalarType.h>",
        "namespace fb {",
        "struct Reason { const char *text, *remedy; };",
        "const Reason* reason_named(const char* name);",
        *(line for name, line in _declarations() if words is None or name in words or name == "Kind"),
        f"constexpr int kMaxDims = {MAX_DIMS};",
        f"constexpr bool keeps_bits(c10::ScalarType dtype) {{ return {kept}; }}",
        f"constexpr Kind kind_of_value(double value) {{ return {known}Kind::Number; }}",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _declarations() -> Iterator[tuple[str, str]]:
    """A reason's text is read when the runtime is loaded, so rewording one rebuilds nothing."""
    yield from ((kind.__name__, _enum(kind)) for kind in _ENUMS)
    for name, value in vars(policy).items():
        if name.isupper():
            yield (own := f"k{_name(name)}"), f"namespace policy {{ constexpr auto {own} = {value}; }}"
    for name, value in vars(reasons).items():
        if isinstance(value, Reason):
            own = f"k{_name(name)}"
            yield own, f'namespace reasons {{ inline const Reason* const {own} = reason_named("{name}"); }}'


def _enum(kind: type[Enum]) -> str:
    entries = (f"{_name(name)} = {member.value}" for name, member in kind.__members__.items())
    return f"enum class {kind.__name__} : uint8_t {{ {', '.join(entries)} }};"


def _name(member: str) -> str:
    return member.title().replace("_", "")


def _double(value: float) -> str:
    return repr(value).replace("inf", "__builtin_inf()")


_ATEN_NAMES = {
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float",
    torch.float64: "Double",
}
