"""Spells some ops as several that fuse. The recorder's are in csrc/runtime/ops/compositions.cpp."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from .calls import name_of
from .memory import Window
from .respelling import Spelling, Values, Writer, is_plain_array

_PAIRS = {
    "aminmax": ("amin", "amax"),
    "max": ("amax", "argmax"),
    "min": ("amin", "argmin"),
    "std_mean": ("std", "mean"),
    "var_mean": ("var", "mean"),
}


def find_pair(node: Node, values: Values) -> Spelling | None:
    """A reduction with two results is two reductions. One that nobody uses is left out."""
    name = name_of(node) or ""
    if name not in _PAIRS or not node.args or node.all_input_nodes != [node.args[0]]:
        return None
    tensor = values.get(node.all_input_nodes[0])
    picks = all(user.target is operator.getitem and user.args[1] in (0, 1) for user in node.users)
    if not (picks and is_plain_array(tensor) and isinstance(values.get(node), (list, tuple))):
        return None
    is_spread = name.endswith("_mean")
    names = ["dim", "unbiased", "keepdim"] if is_spread else ["dim", "keepdim"]
    options = dict(zip(names[isinstance(node.args[-1], bool) and len(node.args) == 2 :], node.args[1:])) | node.kwargs
    if options.keys() - {*names, "correction"} or tensor.is_complex() or tensor.dtype == torch.bool:
        return None
    return partial(_spell_pair, _PAIRS[name], options)


def _spell_pair(names: tuple[str, str], options: dict[str, Any], writer: Writer) -> None:
    tensor = writer.copies[writer.old.all_input_nodes[0]]
    along = {"dim": options.get("dim"), "keepdim": options.get("keepdim", False)}
    if along["dim"] is None:
        along["dim"] = tuple(range(writer.known[tensor].dim()))
    for user in writer.old.users:
        name = names[user.args[1]]  # type: ignore[index]
        own = options | along if name in ("std", "var") else along
        writer.replace(user, writer.compute(name, tensor, **own) if user.users else None)


def find_einsum(node: Node, values: Values) -> Spelling | None:
    """Where the labels of one operand are among the other's, it is a product and a sum."""
    if node.op != "call_function" or name_of(node) != "einsum" or node.kwargs or len(node.args) < 2:
        return None
    equation = node.args[0]
    operands: Any = node.args[1] if isinstance(node.args[1], (list, tuple)) else node.args[1:]
    if not isinstance(equation, str) or "->" not in equation or len(operands) != 2:
        return None
    tensors, result = [values.get(x) for x in operands], values[node]
    if not all(is_plain_array(x) and x.dtype == result.dtype for x in tensors):
        return None
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    *inputs, kept = (_labels(term, x.dim()) for term, x in zip(terms, (*tensors, result)))  # type: ignore[union-attr]
    (few, small), (many, large) = sorted(zip(inputs, operands), key=lambda pair: len(pair[0]))
    distinct = len(set(few)) == len(few) and len(set(many)) == len(many)
    sums = set(few) <= set(many) and kept == [label for label in many if label in kept] != many
    if not (distinct and sums and result.dtype.is_floating_point and Window.of(result).is_canonical()):
        return None
    return partial(_spell_einsum, (few, small), (many, large), kept)


def _labels(term: str, rank: int) -> list[str | int]:
    """The dimensions of an ellipsis are counted from its end."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _spell_einsum(
    small: tuple[list[Any], Node], large: tuple[list[Any], Node], kept: list[Any], writer: Writer
) -> Node:
    (few, factor), (many, tensor) = ((labels, writer.copies[node]) for labels, node in (small, large))
    dtype, order = writer.known[tensor].dtype, [few.index(label) for label in many if label in few]
    factor = writer.compute("permute", factor, order) if order != sorted(order) else factor
    for dim in (dim for dim, label in enumerate(many) if label not in few):
        factor = writer.compute("unsqueeze", factor, dim)
    factor = writer.compute("float", factor) if dtype.itemsize < 4 else factor
    summed = tuple(dim for dim, label in enumerate(many) if label not in kept)
    total = writer.compute("sum", writer.compute("mul", tensor, factor), summed)
    return writer.compute("to", total, dtype) if dtype.itemsize < 4 else total


def find_outer_product(node: Node, values: Values) -> Spelling | None:
    """A product with an inner size of 1 adds nothing up, so it is a broadcast multiplication."""
    result = values.get(node)
    if name_of(node) not in ("matmul", "mm", "bmm") or node.kwargs or len(node.args) != 2 or not is_plain_array(result):
        return None
    factors = [values.get(x) if isinstance(x, Node) else None for x in node.args]
    if not all(is_plain_array(x) and x.dim() > 1 and x.dtype == result.dtype for x in factors):
        return None
    first, second = (Window.of(x) for x in factors)  # type: ignore[arg-type]
    is_outer = first.sizes[-1] == 1 and 1 not in (first.sizes[-2], second.sizes[-1])
    # With other sizes of 1, or a batch in another order, the multiplication would give its result other strides.
    is_in_order = result.dim() == 2 or (first.is_canonical() and second.is_canonical())
    is_float = result.dtype.is_floating_point and result.itemsize > 1
    has_one_batch = first.sizes[:-2] == second.sizes[:-2]
    return _spell_outer_product if is_outer and is_in_order and is_float and has_one_batch else None


def _spell_outer_product(writer: Writer) -> Node:
    return writer.compute("mul", *(writer.copies[x] for x in writer.old.args))  # type: ignore[index]


def find_summed_stack(node: Node, values: Values) -> Spelling | None:
    """A stack that is only summed or averaged is a running total, in a wider dtype."""
    if node.op != "call_function" or name_of(node) != "stack" or len(node.users) != 1 or "out" in node.kwargs:
        return None
    (user,), stack = node.users, values.get(node)
    items: Any = node.args[0] if node.args else None
    if name_of(user) not in ("sum", "mean") or not isinstance(items, (list, tuple)) or not is_plain_array(stack):
        return None
    stacked: Any = (*node.args[1:], *node.kwargs.values(), 0)[0]
    reduced: Any = (*user.args[1:], *(x if key == "dim" else None for key, x in user.kwargs.items()))
    reduced = reduced[0] if len(reduced) == 1 and isinstance(reduced[0], (list, tuple)) else reduced
    if len(reduced) != 1 or {type(reduced[0]), type(stacked)} != {int} or (reduced[0] - stacked) % stack.dim():
        return None
    alike = all(is_plain_array(x := values[item]) and x.dtype == stack.dtype for item in items)
    in_rows = alike and all(Window.of(values[item]).is_canonical() for item in items)
    return partial(_spell_total, list(items), user) if in_rows and stack.dtype.is_floating_point else None


def _spell_total(items: list[Node], user: Node, writer: Writer) -> None:
    first, *rest = (writer.copies[item] for item in items)
    dtype = writer.known[first].dtype
    wide = torch.float32 if dtype.itemsize < 4 else torch.float64
    total = writer.compute("clone", first) if dtype == wide else writer.compute("to", first, wide)
    for item in rest:
        total = writer.compute("add", total, item)
    total = writer.compute("div", total, len(items)) if name_of(user) == "mean" else total
    writer.replace(user, total if dtype == wide else writer.compute("to", total, dtype))
