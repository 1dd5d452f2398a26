"""Writes shared.h, which gives the runtime the enums and constants that Python owns."""

from __future__ import annotations

from enum import Enum

import torch

from ..compat.escapes import Escape
from ..diagnostics.findings import Event
from ..ir.body import Axes, Map
from ..ir.dtypes import C_TYPES, keeps_bits
from ..ops.context import KNOWN_VALUES, MAX_DIMS, Kind, Part
from ..ops.effects import Access
from ..ops.products import most_work
from ..ops.random import Draw
from ..ops.table import Layout, ShapeRule
from ..plan.accumulations import MIN_RUN
from ..plan.dependencies import MAX_FAN_OUT
from ..plan.spaces import SHORT_ROW
from ..watch.authors import Author
from ..watch.facts import Power
from ..watch.kinds import Contents
from ..watch.traps import Trip

_ENUMS: tuple[type[Enum], ...] = (Access, Axes, Draw, Escape, Event, Kind, Layout, Map, Part, ShapeRule)
_ENUMS += (Author, Contents, Power, Trip)


def text() -> str:
    kept = " || ".join(f"dtype == c10::k{_ATEN_NAMES[dtype]}" for dtype in C_TYPES if keeps_bits(dtype))
    known = "".join(f"value == {_double(x)} ? Kind::{_name(kind.name)} : " for kind, x in KNOWN_VALUES.items())
    lines = [
        "#pragma once",
        "#include <c10/core/ScalarType.h>",
        "namespace fb {",
        *map(_enum, _ENUMS),
        f"constexpr int kMaxFanOut = {MAX_FAN_OUT}, kMinFold = {MIN_RUN}, kMaxDims = {MAX_DIMS};",
        f"constexpr int64_t kShortRow = {SHORT_ROW};",
        f"constexpr int64_t most_product_work(bool cuda) {{ return cuda ? {most_work(True)} : {most_work(False)}; }}",
        f"constexpr bool keeps_bits(c10::ScalarType dtype) {{ return {kept}; }}",
        f"constexpr Kind kind_of_value(double value) {{ return {known}Kind::Number; }}",
        "}",
    ]
    return "\n".join(lines) + "\n"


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
