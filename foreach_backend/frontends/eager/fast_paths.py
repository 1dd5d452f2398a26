"""Lists the common functions of torch that the recorder takes straight from Python, to save the dispatcher's cost.

The other half is csrc/runtime/intercept/fast_paths.cpp.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...compat import aten
from ...ops.effects import overloads
from .operators import classify

# For these, torch's parser turns a number into a tensor rather than choose the overload that takes one.
_ARITHMETIC = {
    "add": "__add__ __radd__",
    "add_": "__iadd__",
    "sub": "__sub__",
    "sub_": "__isub__",
    "mul": "__mul__ __rmul__",
    "mul_": "__imul__",
    "div": "__truediv__",
    "div_": "__idiv__",
}
_OTHERS = """
    addcmul addcdiv lerp sqrt rsqrt abs neg sign reciprocal square pow exp log tanh clamp_min clamp_max maximum minimum
    zero clone sum mean clamp round amax amin copy gather index_select scatter
""".split()
_COMPARISONS = "eq ne lt le gt ge".split()


class FastPath(NamedTuple):
    function: Any
    overloads: list[tuple[str, str]]  # the ATen operators that the function may stand for; `item` has none
    wraps_numbers: bool = False
    gives_first: bool = False  # in some releases of torch, an in-place foreach op returns its first list
    is_opaque: bool = False


def fast_paths() -> Iterator[FastPath]:
    yield FastPath(aten.native_function("item", method=True), [])
    yield FastPath(torch.linalg.vector_norm, [("aten::linalg_vector_norm", "")])
    for name, method in itertools.product(("mm", "matmul", "__matmul__", "addmm"), (True, False)):
        if function := aten.native_function(name, method=method):
            yield FastPath(function, [("aten::addmm" if name == "addmm" else "aten::mm", "")], is_opaque=True)
    yield FastPath(aten.native_function("stack", method=False), [("aten::stack", "")], is_opaque=True)
    with aten.plain_pytorch():
        gives_first = aten.native_function("_foreach_zero_", method=False)([torch.empty(0)]) is not None
    for name in (*_ARITHMETIC, *_OTHERS, *(f"{name}_" for name in _OTHERS), *_COMPARISONS):
        wraps = name in _ARITHMETIC
        operators = _ARITHMETIC[name].split() if wraps else [f"__{name}__"] * (name in _COMPARISONS)
        functions = [aten.native_function(spelling, method=True) for spelling in (name, *operators)]
        functions += [] if name.endswith("_") else [aten.native_function(name, method=False)]
        chosen = [(f"aten::{name}", "Tensor")] if wraps else _plain_overloads(name)
        yield from (FastPath(function, chosen, wraps) for function in functions if function and chosen)
        if (function := aten.native_function(f"_foreach_{name}", method=False)) and (
            chosen := _plain_overloads(f"_foreach_{name}")
        ):
            yield FastPath(function, chosen, gives_first=gives_first)


def _plain_overloads(name: str) -> list[tuple[str, str]]:
    """Gives the overloads of an op that the recorder can tell apart by the types of the operands alone."""
    found = []
    for overload in overloads(name):
        schema = aten.schema(overload)
        if not aten.is_dispatched(overload) or any(argument.is_out for argument in schema.arguments):
            continue
        binding = classify(schema.name, schema.overload_name).binding
        if not binding or not binding.parameters[0].takes_tensor:
            continue
        # Where a foreach op takes one tensor beside its lists, torch's parser may read a 0-dim one as a number.
        lone = binding.foreach and any(x.takes_tensor and not x.per_item for x in binding.parameters)
        options = (schema.arguments[at] for at in binding.options)
        if not lone and all(option.has_default_value() or option.name == "dim" for option in options):
            found.append((schema.name, schema.overload_name))
    return found
