"""Spells a random call as a step of the generator and a pure op."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ...backends import random_ops
from ...frontends.eager.block import RECORDING
from ...ops.random import RandomOp
from .calls import name_of
from .respelling import Spelling, Values, Writer, is_plain_array

# The distribution, and the names and defaults of its two numbers.
_IN_PLACE: dict[str, tuple[RandomOp, dict[str, Any]]] = {
    "uniform_": (RandomOp.UNIFORM, {"from": 0.0, "to": 1.0}),
    "normal_": (RandomOp.NORMAL, {"mean": 0.0, "std": 1.0}),
    "bernoulli_": (RandomOp.BERNOULLI, {"p": 0.5, "": 0.0}),
    "bernoulli": (RandomOp.BERNOULLI, {"p": None, "": 0.0}),
    "random_": (RandomOp.INTEGERS, {"from": 0, "to": None}),
}
_FACTORIES = {"rand": RandomOp.UNIFORM, "randn": RandomOp.NORMAL, "randint": RandomOp.INTEGERS}
_DESCRIBE_THE_RESULT = {"dtype", "device", "layout", "memory_format", "size", "requires_grad"}


def find_random_op(contiguous: set[Node], node: Node, values: Values) -> Spelling | None:
    name, result = name_of(node) or "", values.get(node)
    call = _read(node, name)
    if call is None or not is_plain_array(result):
        return None
    random_op, a, b = call
    kinds = (int,) if random_op is RandomOp.INTEGERS else (int, float)
    if not (all(type(size) is int for size in result.shape) and type(a) in kinds and type(b) in kinds):
        return None
    # ATen draws in the order of memory, so the strides must be beyond doubt.
    model = node.args[0] if name.removesuffix("_like") != name or name in _IN_PLACE else None
    if not (result.is_contiguous() and _admits(random_op, result, a, b)):
        return None
    return partial(_spell, random_op, a, b, result, model) if not model or model in contiguous else None


def _admits(random_op: RandomOp, like: torch.Tensor, a: float, b: float) -> bool:
    may_draw = random_ops.is_exact(None, None, like.device) and not RECORDING.why_off()
    return may_draw and random_ops.admits(random_op, like, a, b)


def _read(node: Node, name: str) -> tuple[RandomOp, Any, Any] | None:
    options = {
        key: value for key, value in node.kwargs.items() if value is not None and (key, value) != ("pin_memory", False)
    }
    if name in _IN_PLACE:
        random_op, defaults = _IN_PLACE[name]
        names = ["to"] if name == "random_" and len(node.args) == 2 and not options else list(defaults)
        numbers = defaults | dict(zip(names, node.args[1:])) | options
        return (random_op, *numbers.values()) if len(numbers) == 2 and len(node.args) < 4 else None  # type: ignore[return-value]
    kind = _FACTORIES.get(name.removesuffix("_like"))
    if kind is None or options.keys() - _DESCRIBE_THE_RESULT:
        return None
    if kind is not RandomOp.INTEGERS:
        return kind, 0.0, 1.0
    bounds = node.args[1:] if name.endswith("_like") else node.args if "size" in options else node.args[:-1]
    return (kind, *(0, *bounds)[-2:]) if len(bounds) in (1, 2) else None  # type: ignore[return-value]


def _spell(random_op: RandomOp, a: Any, b: Any, result: Any, model: Any, writer: Writer) -> Node:
    philox_state = writer.call(random_ops.reserve, (result.numel(), result.device), (0, 0))
    seed, offset = (writer.call(operator.getitem, (philox_state, at), 0) for at in (0, 1))
    like = model and writer.copies[model]
    known: Any = like and writer.known[like]
    if not like or (known.dtype, known.device) != (result.dtype, result.device) or known.requires_grad:
        geometry = tuple(result.shape), (0,) * result.dim()  # only its shape counts, so it needs no memory
        blank = result.new_empty_strided(*geometry)
        like = writer.call(torch.empty_strided, geometry, blank, dtype=result.dtype, device=result.device)
    if not str(name_of(writer.old)).endswith("_"):
        return writer.call(random_op.op, (like, a, b, seed, offset), result)
    drawn = writer.call(random_op.op, (like, a, b, seed, offset), result.new_empty(result.shape))
    return writer.call("copy_", (like, drawn), result)
