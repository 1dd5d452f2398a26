"""Reads a graph node, in any of its spellings, as calls of definitions in the op table."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ... import reasons
from ...compat import fx
from ...errors import Unfusable
from ...ops import OPS, OpDef, ShapeRule, Variant, lookup, scalar_overload
from ...ops.table import REQUIRED

_BINARY = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}
_BINARY |= {"pow": "pow", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_BINARY |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_OTHERS = {"invert": "bitwise_not", "pos": "positive"}
_OTHERS |= {name: name for name in "neg abs matmul lt le gt ge eq ne".split()}
_DUNDERS = {
    **{f"__{python}__": name for python, name in (_BINARY | _OTHERS).items()},
    **{f"__i{python}__": f"{name}_" for python, name in _BINARY.items()},
}
_OPERATORS: dict[Any, str] = {getattr(operator, dunder): name for dunder, name in _DUNDERS.items()} | {abs: "abs"}
# What `number op tensor` calls on the tensor.
_REFLECTED = {"sub": "rsub", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_REFLECTED |= {name: name for name in ("add", "mul", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_xor")}
_KEYWORDS = {"input": "self", "x": "self", "scalars": "value", "axis": "dim", "keepdims": "keepdim"}
_KEYWORDS |= {"p": "ord"}
CASTS = frozenset("to type type_as float double half bfloat16 long int short char byte bool".split())

Key = int | str  # of a positional or a keyword argument


class Previous:
    """As an operand: the result of the call before."""


@dataclass(frozen=True)
class Spelling:
    """How a call was written, so that PyTorch can be asked about it."""

    target: Any  # a function, or a method's name
    positional: int
    operands: tuple[tuple[Key, bool] | None, ...]  # where each stands, and whether in a list
    options: tuple[tuple[str, Key], ...] = ()
    foreach: bool = False

    def __call__(self, operands: list[Any], out: torch.Tensor | None, options: dict[str, Any]) -> Any:
        values = {key: options[name] for name, key in self.options}
        values.update((at[0], [value] if at[1] else value) for at, value in zip(self.operands, operands) if at)
        args = [values.pop(index) for index in range(self.positional)]
        kwargs = {str(name): value for name, value in values.items()} | ({} if out is None else {"out": out})
        function = getattr(torch.Tensor, self.target) if isinstance(self.target, str) else self.target
        result = function(*args, **kwargs)
        return result[0] if self.foreach and result else result


@dataclass
class Call:
    op_def: OpDef
    operands: list[Any]  # the definition's, then `out=`
    options: dict[str, Any]
    destination: int | None
    spelling: Spelling

    @property
    def nodes(self) -> list[Node]:
        return [operand for operand in self.operands if isinstance(operand, Node)]


def name_of(node: Node) -> str | None:
    """The ATen name of what the node calls, if that is PyTorch's own."""
    if node.op == "call_method":
        return _DUNDERS.get(str(node.target), str(node.target))
    if node.op != "call_function":
        return None
    if node.target is operator.setitem:
        return "setitem"
    if node.target is operator.getitem and isinstance(node.args[1], Node):
        return "getitem"
    if node.target is torch.nn.functional.relu and len(node.args) == 1:
        return "relu_" if node.kwargs.get("inplace") else "relu"
    if node.target in (torch.nn.functional.softmax, torch.nn.functional.log_softmax) and len(node.args) <= 2:
        return str(getattr(node.target, "__name__", None))
    if str(node.target) == "prims.fma.default":
        return "fma"
    if node.target in (torch.norm, torch.einsum):
        return "norm" if node.target is torch.norm else "einsum"
    return _OPERATORS.get(node.target) or fx.builtin_name(node.target)


def read_calls(node: Node, name: str, values: dict[Node, Any]) -> tuple[list[Call], bool]:
    """The calls, and whether they are the items of a foreach op rather than steps toward one result."""

    def is_tensor(arg: Any) -> bool:
        return isinstance(arg, Node) and isinstance(values.get(arg), torch.Tensor)

    args = node.args
    order = list(range(len(args)))
    if node.op == "call_method" and name in CASTS:
        return [_cast(node, values)], False
    if name == "getitem" and is_tensor(args[1]):
        return [_subscript("index", *args)], False
    if name == "setitem":
        return [_assignment(node, values)], False
    if node.target is torch.nn.functional.relu and name.startswith("relu"):
        return [_method_call(name, args[0])], False
    if name == "fma":  # outside Inductor, Dynamo's `fma` rounds twice
        a, b, c = args
        return [_method_call("mul", a, b), _method_call("add", Previous, c)], False
    if node.target in _OPERATORS and not is_tensor(args[0]):
        name = name.removesuffix("_")
        if name == "div":  # PyTorch computes `number / tensor` as `tensor.reciprocal() * number`
            return [_method_call("reciprocal", args[1]), _method_call("mul", Previous, args[0])], False
        if name in _REFLECTED:
            name, order = _REFLECTED[name], [1, 0]
    elif node.op == "call_method" and name == "where" and len(args) > 1:
        order[:2] = 1, 0
    elif name == "linalg_norm" and (len(args) + len(node.kwargs) == 1 or values[node.all_input_nodes[0]].dim() == 1):
        name = "norm"
    variant = lookup(name, "other" in node.kwargs or (len(args) > 1 and is_tensor(args[1])))
    if variant is None:
        raise Unfusable(reasons.OPAQUE)
    if variant.op_def.subscript:
        is_complete = not node.kwargs and len(args) == len(variant.op_def.operands) - 1
        if not (is_complete and isinstance(args[1], (list, tuple)) and len(args[1]) == 1):
            raise Unfusable(reasons.UNSUPPORTED_SPELLING)
        return [_subscript(name, args[0], args[1][0], *args[2:])], False
    scaled = list(variant.op_def.operands)[-1] in ("alpha", "value") and variant.op_def.unpromoted
    if scaled and not variant.foreach and len(args) == len(variant.op_def.operands) and is_tensor(args[-1]):
        order.append(order.pop(1))  # the old `add_(alpha, other)`
    call = _bind(node, variant, order)
    calls = _items(call, values) if variant.foreach else [call]
    if (variant.foreach or fx.is_scalar_overload(node.target)) and not all(map(is_tensor, calls[0].operands)):
        op_def = scalar_overload(variant, isinstance(call.operands[-1], (list, tuple)))
        calls = [replace(call, op_def=op_def) for call in calls]
    return calls, variant.foreach


def _bind(node: Node, variant: Variant, order: list[int]) -> Call:
    op_def = variant.op_def
    names = [name for name in op_def.operands if name not in op_def.by_keyword]
    names += ["non_blocking"] if op_def.name == "copy" else op_def.options
    if "unbiased" in op_def.options and len(order) == 2 and isinstance(node.args[1], bool):
        names[1] = "unbiased"
    if len(order) > len(names):
        raise Unfusable(reasons.UNSUPPORTED_SPELLING)
    given: dict[str, tuple[Key, Any]] = {name: (at, node.args[at]) for name, at in zip(names, order)}
    given.update((_KEYWORDS.get(key, key), (key, value)) for key, value in node.kwargs.items())
    out = given.pop("out", ("out", None))[1]
    positions: list[tuple[Key, bool] | None] = []
    operands = []
    for name, default in op_def.operands.items():
        key, value = given.pop(name, (None, default))
        if value is REQUIRED:
            raise Unfusable(reasons.UNSUPPORTED_SPELLING)
        positions.append(None if key is None else (key, variant.foreach and isinstance(value, (list, tuple))))
        operands.append(2 if (name, value) == ("ord", "fro") else value)
    options = {name: value for name, (_, value) in given.items()}
    if any(isinstance(item, Node) for v in options.values() for item in (v if isinstance(v, (list, tuple)) else [v])):
        raise Unfusable(reasons.CHANGING_OPTION)
    if not isinstance(options.get("dim"), (int, list, tuple, type(None))):
        raise Unfusable(reasons.UNSUPPORTED_SPELLING)
    keys = tuple((name, key) for name, (key, _) in given.items())
    destination = len(operands) if out is not None else 0 if variant.in_place else None
    spelling = Spelling(node.target, len(order), tuple(positions), keys, variant.foreach)
    return Call(op_def, operands if out is None else [*operands, out], options, destination, spelling)


def _items(call: Call, values: dict[Node, Any]) -> list[Call]:
    listed = [bool(at and at[1]) for at in call.spelling.operands]
    lengths = {len(operand) for operand, is_list in zip(call.operands, listed) if is_list}
    if len(lengths) != 1 or 0 in lengths or len(listed) != len(call.operands) or call.op_def.shape is ShapeRule.STACK:
        raise Unfusable(reasons.UNSUPPORTED_SPELLING)
    for operand, is_list in zip(call.operands, listed):
        lone = values.get(operand) if isinstance(operand, Node) and not is_list else None
        if isinstance(lone, torch.Tensor) and lone.dim():
            raise Unfusable(reasons.unsupported("its numbers come in a tensor"))
    return [
        replace(call, operands=[x[item] if is_list else x for x, is_list in zip(call.operands, listed)])
        for item in range(lengths.pop())
    ]


def _method_call(name: str, *given: Any) -> Call:
    """`given[0].name(*given[1:])`, for a node that is spelled some other way."""
    variant = lookup(name)
    assert variant is not None
    defaults = list(variant.op_def.operands.values())[len(given) :]
    positions = (*((at, False) for at in range(len(given))), *(None for _ in defaults))
    spelling = Spelling(name, len(given), positions)
    return Call(variant.op_def, [*given, *defaults], {}, 0 if variant.in_place else None, spelling)


def _subscript(name: str, tensor: Any, index: Any, *source: Any) -> Call:
    variant = lookup(name)
    assert variant is not None
    positions = ((0, False), None, (1, True), *[(2, False)] * len(source))
    spelling = Spelling(getattr(torch.ops.aten, name), 2 + len(source), positions)
    return Call(variant.op_def, [tensor, 0, index, *source], {}, 0 if variant.in_place else None, spelling)


def _assignment(node: Node, values: dict[Node, Any]) -> Call:
    """`x[...] = y`, `x[:] = y`, `x[mask] = number` and `x[index] = y`."""
    target, index, source = node.args
    written, mask, value = (values.get(arg) if isinstance(arg, Node) else arg for arg in node.args)
    if index is ... or index == slice(None):
        return _method_call("copy_" if isinstance(value, torch.Tensor) else "fill_", target, source)
    if _is_mask_of(mask, written) and not (isinstance(value, torch.Tensor) and value.dim()):
        return _method_call("masked_fill_", target, index, source)
    if isinstance(mask, torch.Tensor) and isinstance(value, torch.Tensor):
        return _subscript("index_put_", target, index, source)
    raise Unfusable(reasons.OPAQUE)


def _is_mask_of(mask: Any, tensor: Any) -> bool:
    if not (isinstance(mask, torch.Tensor) and isinstance(tensor, torch.Tensor)):
        return False
    alike = [*map(fx.symbolic, mask.shape)] == [*map(fx.symbolic, tensor.shape)]
    return alike and mask.dtype == torch.bool and mask.device == tensor.device


def _cast(node: Node, values: dict[Node, Any]) -> Call:
    source, result = values.get(node.args[0]), values.get(node)  # type: ignore[arg-type]
    if not isinstance(source, torch.Tensor) or not isinstance(result, torch.Tensor) or source.device != result.device:
        raise Unfusable(reasons.MOVES_DATA)
    options = {"dtype": result.dtype, "memory_format": node.kwargs.get("memory_format", torch.preserve_format)}
    spelling = Spelling("to", 1, ((0, False),), tuple((name, name) for name in options))
    return Call(OPS["_to_copy"], [node.args[0]], options, None, spelling)
