"""The instructions that the machine knows. A form is an opcode with its modifiers, and must match a whole pattern."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from .parser import UnknownPtx

# The groups of a pattern become the fields of a `Form` in program.h.
_INTEGER = r"\.(?P<type>[su](?:16|32|64))"
_SIGNED = r"\.(?P<type>s(?:16|32|64))"
_LONG = r"\.(?P<type>[su](?:32|64))"
_BITS = r"\.(?P<type>b(?:16|32|64))"
_LOGICAL = r"\.(?P<type>pred|b(?:16|32|64))"
_ANY = r"\.(?P<type>[bsu](?:16|32|64)|f32|f64)"
_FTZ = r"(?P<ftz>\.ftz)?"
_SINGLE = rf"{_FTZ}\.(?P<type>f32)"
_FLOAT = r"(?P<ftz>\.ftz(?!\.f64))?\.(?P<type>f32|f64)"
_SATURATED = r"(?P<ftz>\.ftz(?!\.f64))?(?P<saturates>\.sat(?!\.f64))?\.(?P<type>f32|f64)"
_ROUNDING = r"(?:\.(?P<rounding>r[nzmp]))"
_INTEGRAL = r"\.(?P<rounding>r[nzmp])i"
_WHOLE = r"[su](?:8|16|32|64)"
_SPACE = r"(?:\.(?P<space>param|local|shared|global|const))"
_ELEMENTS = r"(?:\.v(?P<lanes>[24]))?\.(?P<type>[bsu](?:8|16|32|64)|f32|f64)"

# A pattern, the machine's function for it, and the number of operands, of which a vector is one.
_PATTERNS = [
    # machine.cpp
    (r"bra(?:\.uni)?", "branch", 1),
    (r"exit", "stop", 0),
    (r"trap", "trap", 0),
    (r"bar(?:rier)?\.sync", "sync_block", 1),
    (r"bar\.warp\.sync", "sync_warp", 1),
    (r"membar\.gl|fence\.sc\.gpu", "fence", 0),
    (r"shfl\.sync\.down\.(?P<type>b32)", "shuffle_down", 5),
    (r"shfl\.sync\.bfly\.(?P<type>b32)", "shuffle_butterfly", 5),
    # memory.h
    (rf"ld(?:\.volatile)?{_SPACE}?(?:(?<=global)\.nc)?{_ELEMENTS}", "load", 2),
    (rf"st(?:\.volatile)?{_SPACE}?{_ELEMENTS}", "store", 2),
    (rf"atom{_SPACE}?\.add{_LONG}", "add_atomically", 3),
    (rf"cvta{_SPACE}\.(?P<type>u64)", "to_generic", 2),
    (rf"cvta\.to{_SPACE}\.(?P<type>u64)", "from_generic", 2),
    # integers.h
    (r"mov\.(?P<type>pred|[bsu](?:16|32|64)|f32|f64)", "move", 2),
    (rf"selp{_ANY}", "select", 4),
    (rf"add{_INTEGER}", "add", 3),
    (rf"sub{_INTEGER}", "subtract", 3),
    (rf"mul\.lo{_INTEGER}", "multiply_low", 3),
    (rf"mul\.hi{_INTEGER}", "multiply_high", 3),
    (r"mul\.wide\.(?P<type>[su](?:16|32))", "multiply_wide", 3),
    (rf"mad\.lo{_INTEGER}", "multiply_low", 4),
    (r"mad\.wide\.(?P<type>[su](?:16|32))", "multiply_wide", 4),
    (rf"add(?P<takes_carry>c)?(?P<gives_carry>\.cc)?{_LONG}", "add_with_carry", 3),
    (rf"sub(?P<takes_carry>c)?(?P<gives_carry>\.cc)?{_LONG}", "subtract_with_carry", 3),
    (rf"mad(?P<takes_carry>c)?\.lo(?P<gives_carry>\.cc)?{_LONG}", "multiply_low_with_carry", 4),
    (rf"mad(?P<takes_carry>c)?\.hi(?P<gives_carry>\.cc)?{_LONG}", "multiply_high_with_carry", 4),
    (rf"div{_INTEGER}", "divide", 3),
    (rf"rem{_INTEGER}", "remainder", 3),
    (rf"abs{_SIGNED}", "absolute", 2),
    (rf"neg{_SIGNED}", "negate", 2),
    (rf"min{_INTEGER}", "minimum", 3),
    (rf"max{_INTEGER}", "maximum", 3),
    (rf"and{_LOGICAL}", "bitwise_and", 3),
    (rf"or{_LOGICAL}", "bitwise_or", 3),
    (rf"xor{_LOGICAL}", "bitwise_xor", 3),
    (rf"not{_LOGICAL}", "bitwise_not", 2),
    (rf"shl{_BITS}", "shift_left", 3),
    (r"shr\.(?P<type>[bsu](?:16|32|64))", "shift_right", 3),
    (r"shf\.l\.wrap\.(?P<type>b32)", "funnel_left", 4),
    (r"shf\.r\.wrap\.(?P<type>b32)", "funnel_right", 4),
    (r"clz\.(?P<type>b32|b64)", "count_leading_zeros", 2),
    (rf"bfe{_LONG}", "extract_field", 4),
    (r"bfi\.(?P<type>b32|b64)", "insert_field", 5),
    (r"prmt\.(?P<type>b32)", "permute_bytes", 4),
    (r"setp\.(?P<outcomes>eq|ne|lt|le|gt|ge)\.(?P<type>[bsu](?:16|32|64))", "compare", 3),
    (rf"cvt\.(?P<result>{_WHOLE})\.(?P<type>{_WHOLE})", "convert", 2),
    # floats.h
    (rf"add{_ROUNDING}?{_SATURATED}", "add_floats", 3),
    (rf"sub{_ROUNDING}?{_SATURATED}", "subtract_floats", 3),
    (rf"mul{_ROUNDING}?{_SATURATED}", "multiply_floats", 3),
    (rf"fma{_ROUNDING}{_SATURATED}", "fused_multiply_add", 4),
    (rf"div{_ROUNDING}{_FLOAT}", "divide_floats", 3),
    (rf"div\.full{_SINGLE}", "divide_floats", 3),
    (rf"div\.approx{_SINGLE}", "divide_approximately", 3),
    (rf"rcp{_ROUNDING}{_FLOAT}", "reciprocal", 2),
    (rf"rcp\.approx{_SINGLE}", "reciprocal", 2),
    (r"rcp\.approx(?P<ftz>\.ftz)\.(?P<type>f64)", "coarse_reciprocal", 2),
    (rf"sqrt{_ROUNDING}{_FLOAT}", "square_root", 2),
    (rf"sqrt\.approx{_SINGLE}", "square_root", 2),
    (rf"rsqrt\.approx{_FLOAT}", "reciprocal_root", 2),
    (r"rsqrt\.approx(?P<ftz>\.ftz)\.(?P<type>f64)", "coarse_reciprocal_root", 2),
    (rf"ex2\.approx{_SINGLE}", "power_of_two", 2),
    (rf"lg2\.approx{_SINGLE}", "binary_logarithm", 2),
    (rf"sin\.approx{_SINGLE}", "sine", 2),
    (rf"cos\.approx{_SINGLE}", "cosine", 2),
    (rf"abs{_FLOAT}", "absolute_float", 2),
    (rf"neg{_FLOAT}", "negate_float", 2),
    (rf"min{_FLOAT}", "minimum_float", 3),
    (rf"max{_FLOAT}", "maximum_float", 3),
    (r"copysign\.(?P<type>f32|f64)", "copy_sign", 3),
    (rf"setp\.(?P<outcomes>(?:eq|ne|lt|le|gt|ge)u?|num|nan){_FLOAT}", "compare_floats", 3),
    (rf"cvt{_ROUNDING}\.(?P<result>f32|f64)\.(?P<type>{_WHOLE})", "integer_to_float", 2),
    (rf"cvt{_INTEGRAL}{_FTZ}\.(?P<result>{_WHOLE})\.(?P<type>f32|f64)", "float_to_integer", 2),
    (rf"cvt{_INTEGRAL}{_FTZ}\.(?P<result>f32|f64)\.(?P<type>(?P=result))", "round_to_integral", 2),
    (rf"cvt{_ROUNDING}{_FTZ}\.(?P<result>f32)\.(?P<type>f64)", "convert_float", 2),
    (rf"cvt{_FTZ}(?P<saturates>\.sat)?\.(?P<result>f32|f64)\.(?P<type>f16|bf16|f32)", "convert_float", 2),
    (r"cvt\.rn\.(?P<result>f16|bf16)\.(?P<type>f32|f64)", "convert_float", 2),
]

_KINDS = {"pred": "kUnsigned", "b": "kUnsigned", "u": "kUnsigned", "s": "kSigned", "f": "kFloat", "bf": "kBrainFloat"}
_ROUNDINGS = {"rn": "kNearest", "rz": "kTowardZero", "rm": "kDownward", "rp": "kUpward"}
_ORDERED = {"eq": "kEqual", "ne": "kLess | kGreater", "lt": "kLess", "le": "kLess | kEqual", "gt": "kGreater"}
_ORDERED["ge"] = "kGreater | kEqual"
_OUTCOMES = {**_ORDERED, **{f"{name}u": f"{outcomes} | kUnordered" for name, outcomes in _ORDERED.items()}}
_OUTCOMES |= {"num": "kLess | kEqual | kGreater", "nan": "kUnordered"}


def _type(name: str) -> str:
    kind = name.rstrip("0123456789")
    return f"{{{_KINDS[kind]}, {name.removeprefix(kind) or 1}}}"


# How each field's value is written in C++, in the order of program.h.
_FIELDS = {
    "type": _type,
    "result": _type,
    "space": lambda name: f"k{name.title()}",
    "rounding": _ROUNDINGS.__getitem__,
    "outcomes": _OUTCOMES.__getitem__,
    **dict.fromkeys(("ftz", "saturates", "takes_carry", "gives_carry"), lambda _: "true"),
}


@dataclass(frozen=True)
class Form:
    function: str
    operands: int
    lanes: int  # of the vector that it loads or stores
    fields: str  # as C++


@functools.cache
def form_of(spelling: str) -> Form:
    for pattern, function, operands in _PATTERNS:
        if found := re.fullmatch(pattern, spelling):
            groups = found.groupdict()
            fields = "".join(
                f", .{name} = {write(groups[name])}" for name, write in _FIELDS.items() if groups.get(name)
            )
            return Form(function, operands, int(groups.get("lanes") or 1), fields)
    raise UnknownPtx(f"the instruction `{spelling}`")
