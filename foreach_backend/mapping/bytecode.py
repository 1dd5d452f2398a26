"""Which names a function's code uses, and how."""

from __future__ import annotations

import dis
import functools
import itertools
from collections import Counter
from types import CodeType
from typing import NamedTuple

_VARIABLES, _ATTRIBUTES = ("_GLOBAL", "_DEREF"), ("_ATTR", "_METHOD")
_SHUFFLES = ("SWAP", "ROT_TWO", "EXTENDED_ARG")


class Use(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    reads: Counter[str]  # leaving out those of `name += ...`, whose value goes nowhere else
    compares: bool  # two objects, by `is`


@functools.lru_cache(1024)
def use_of(code: CodeType) -> Use:
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _SHUFFLES]
    inner = [use_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    named = [x for x in instructions if type(x.argval) is str and x.opname.endswith(_VARIABLES + _ATTRIBUTES)]
    reads = Counter(x.argval for x in named if x.opname.startswith("LOAD"))
    compares = "is_" in code.co_names or "is_not" in code.co_names
    for a, b in itertools.pairwise(instructions):
        compares |= b.opname == "IS_OP" and a.opname != "LOAD_CONST"
        in_place = a.opname.startswith("INPLACE") or (a.opname == "BINARY_OP" and a.argrepr.endswith("="))
        if in_place and b.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
            reads[b.argval] -= 1
    return Use(
        tuple({x.argval for x in named if x.opname.endswith("_GLOBAL")}.union(*(use.globals for use in inner))),
        tuple({x.argval for x in named if x.opname.endswith(_ATTRIBUTES)}.union(*(use.attributes for use in inner))),
        sum((use.reads for use in inner), +reads),
        compares or any(use.compares for use in inner),
    )
