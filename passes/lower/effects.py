"""What a node that is not fused may do, and so which others it may trade places with."""

from __future__ import annotations

import math
import operator
from enum import Enum, auto
from typing import Any

import torch
from torch.fx import Node

from ...backends import BACKENDS, random_ops
from ...compat import fx
from ...ops import effects
from ...ops.effects import ALLOCATIONS, CHECKS_VALUES, hides_a_write, may_read_to_host, overloads
from .calls import CASTS

_PYTHON_LAYERS = ("torch.nn.functional", "torch.functional")


class Effect(Enum):
    NONE = auto()  # Python arithmetic, and picking an item from a list
    METADATA = auto()
    READS = auto()
    WRITES = auto()  # any tensor that it is given
    GRAD_MODE = auto()
    BARRIER = auto()


def reshapes(node: Node, name: str | None) -> bool:
    tagged = name and any(torch.Tag.inplace_view in overload.tags for overload in overloads(name))
    return bool(tagged) or (name or getattr(node.target, "__name__", "").partition(".")[0]) in effects.RESHAPING


def may_return_its_operand(node: Node, name: str | None, strides_are_sure: bool) -> bool:
    """True where the fake result does not tell. A dropout that is switched off returns its input."""
    if "dropout" in (name or getattr(node.target, "__name__", "")):
        return True
    return not strides_are_sure and (
        name in effects.COPY_BY_STRIDES or (name in CASTS and "memory_format" in node.kwargs)
    )


def effect_of(node: Node, name: str | None, takes_tensors: bool) -> Effect:
    target: Any = node.target
    if target is fx.SET_GRAD_ENABLED:
        return Effect.GRAD_MODE
    module = getattr(target, "__module__", None)
    python = module in (operator.add.__module__, math.__name__, "builtins") or target in fx.SYMBOLIC_MATH
    if node.op == "call_function" and python and not takes_tensors and target not in (print, setattr, operator.setitem):
        return Effect.NONE
    number_method = node.op == "call_method" and not takes_tensors and hasattr(float, target)  # such as `__round__`
    if number_method or target is fx.LOG_USAGE:
        return Effect.NONE
    if target is random_ops.reserve:
        return Effect.METADATA
    if name in effects.SIZE_QUERIES or name in effects.STRIDE_QUERIES or name in ALLOCATIONS:
        return Effect.WRITES if "out" in node.kwargs else Effect.METADATA
    if target in (operator.getitem, operator.matmul, getattr, fx.GET_DATA) or name in (*CASTS, *BACKENDS):
        return Effect.READS
    if target is operator.setitem or module in _PYTHON_LAYERS:
        return Effect.READS if target is torch.norm else Effect.WRITES
    if name == "tensor":
        return Effect.READS
    if name is None or not overloads(name) or (takes_tensors and CHECKS_VALUES.match(name)):
        return Effect.BARRIER
    writes = name.endswith("_") or "out" in node.kwargs or fx.is_mutable_operator(target) or hides_a_write(name)
    return Effect.WRITES if writes else Effect.READS


def is_random(node: Node, name: str | None) -> bool:
    if name is None:
        return node.target is random_ops.reserve or getattr(node.target, "__module__", None) == _PYTHON_LAYERS[0]
    return any(map(effects.is_random, overloads(name)))


def depends_on_values(node: Node, name: str | None) -> bool:
    """It gives the host a value, or its result's size follows from one."""
    return name in ("item", "tolist") or any(map(may_read_to_host, overloads(name) if name else ()))
