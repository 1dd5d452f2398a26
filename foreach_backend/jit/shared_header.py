"""Writes shared.h, which gives the runtime the enums and constants that Python owns."""

from __future__ import annotations

from enum import IntEnum

import torch

from ..dtypes import C_TYPES, keeps_bits
from ..effects import Access
from ..findings import Event
from ..ir import Role
from ..ops.context import Kind, Part
from ..ops.table import Layout, ShapeRule
from ..plan.dependencies import MAX_FAN_OUT
from ..plan.folds import MIN_RUN
from ..private.escapes import Escape

_ENUMS: tuple[type[IntEnum], ...] = (Access, Escape, Event, Kind, Layout, Part, Role, ShapeRule)


def text() -> str:
    kept = " || ".join(f"dtype == c10::k{_ATEN_NAMES[dtype]}" for dtype in C_TYPES if keeps_bits(dtype))
    lines = [
        "#pragma once",
        "#include <c10/core/ScalarType.h>",
        "namespace fb {",
        *(f"enum class {kind.__name__} : uint8_t {{ {', '.join(map(_entry, kind))} }};" for kind in _ENUMS),
        f"constexpr int kMaxFanOut = {MAX_FAN_OUT}, kMinFold = {MIN_RUN};",
        f"constexpr bool keeps_bits(c10::ScalarType dtype) {{ return {kept}; }}",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _entry(member: IntEnum) -> str:
    return f"{member.name.title().replace('_', '')} = {member.value}"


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
