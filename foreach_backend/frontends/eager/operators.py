"""Reads an ATen operator's schema, to find our definition of it, or else how it touches its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...compat import aten
from ...ops import OpDef, ShapeRule, Variant, effects, lookup, opaque, scalar_overload
from ...ops.effects import Access, Role
from ...ops.table import REQUIRED


class Parameter(NamedTuple):
    """Where one operand of a definition lies among an operator's arguments."""

    position: int | None  # in the schema
    fallback: object = None  # the definition's default, where the schema lacks the operand
    takes_tensor: bool = False
    per_item: bool = False  # the argument is a list of a foreach op, with one operand for each item
    in_list: bool = False  # the argument is a list whose only item is the operand


@dataclass(frozen=True)
class Match:
    """An operator's arguments, matched to a definition."""

    overload: Any
    op_def: OpDef
    parameters: list[Parameter]  # the definition's operands, then `out=`
    options: list[int]
    destination: int | None
    foreach: bool

    @property
    def unit(self) -> int | None:
        return self.op_def.unit

    @property
    def selector(self) -> int | None:
        return self.op_def.selector

    def call(self, operands: Sequence[Any], options: Sequence[Any]) -> Any:
        arguments = aten.schema(self.overload).arguments
        values = dict(zip(self.options, options, strict=True))
        values.update(
            (p.position, [v] if p.per_item or p.in_list else v)
            for p, v in zip(self.parameters, operands)
            if p.position is not None
        )
        positional = [values[at] for at, argument in enumerate(arguments) if not argument.kwarg_only]
        result = self.overload(*positional, **{a.name: values[at] for at, a in enumerate(arguments) if a.kwarg_only})
        return result[0] if self.foreach and result else result


class Facts(NamedTuple):
    """All that the recorder needs to know of an operator. It asks once for each."""

    name: str
    access: Access
    role: Role
    counted: bool
    waits: bool
    random: bool
    is_opaque: bool
    binding: Match | None


def classify(qualified_name: str, overload_name: str) -> Facts:
    space, _, name = qualified_name.partition("::")
    overload = getattr(getattr(getattr(torch.ops, space), name), overload_name or "default")
    binding = _bind(name, overload, aten.schema(overload))
    access = Access.READ_WRITE if binding else effects.access_of(name, overload)
    counted = access is not Access.VIEW and effects.is_computation(name)
    waits = effects.may_wait(name, overload) and not (binding and name == "where")
    role = effects.role_of(name, overload)
    is_opaque = role in (Role.SOLVES, Role.SOLVES_OR_RAISES) or opaque.is_opaque(name, aten.schema(overload))
    return Facts(name, access, role, counted, waits, effects.is_random(overload), is_opaque, binding)


def _bind(name: str, overload: Any, schema: torch.FunctionSchema) -> Match | None:
    inputs = [at for at, argument in enumerate(schema.arguments) if not argument.is_out]
    outputs = [at for at, argument in enumerate(schema.arguments) if argument.is_out]
    variant = lookup(name, any(argument.name == "other" for argument in schema.arguments))
    if variant is None or len(schema.returns) > 1 or (outputs and variant.foreach) or name in ("copy", "_foreach_copy"):
        return None
    if variant.op_def.subscript:
        return _bind_subscript(overload, variant, inputs) if len(inputs) == len(schema.arguments) else None
    parameters = []
    by_name = {schema.arguments[at].name: at for at in inputs}
    for position, (operand, default) in enumerate(variant.op_def.operands.items()):
        index = by_name.get(operand) if operand in variant.op_def.by_keyword else dict(enumerate(inputs)).get(position)
        if index is None:
            if default is REQUIRED:
                return None
            parameters.append(Parameter(None, default))
            continue
        argument = schema.arguments[index]
        listed = isinstance(argument.type, torch.ListType)
        if argument.name == "scalars" and not listed:  # the numbers of all the items come in one tensor
            return None
        if listed and not variant.foreach and variant.op_def.shape is not ShapeRule.STACK:
            return None
        parameters.append(Parameter(index, None, "Tensor" in str(argument.type), listed and variant.foreach))
    if outputs and variant.op_def.shape.is_indexed:
        return None
    destination = len(parameters) if outputs else 0 if variant.in_place else None
    options = [at for at in inputs if all(at != parameter.position for parameter in parameters)]
    parameters += [Parameter(at, None, True) for at in outputs]
    numbers = [parameter for parameter in parameters if not parameter.takes_tensor]
    op_def = scalar_overload(variant, numbers[0].per_item) if numbers else variant.op_def
    return Match(overload, op_def, parameters, options, destination, variant.foreach)


def _bind_subscript(overload: Any, variant: Variant, inputs: list[int]) -> Match | None:
    if not isinstance(aten.schema(overload).arguments[0].type, torch.TensorType):  # TorchScript's `list.index`
        return None
    tensors = len(variant.op_def.operands) - 1
    parameters = [Parameter(at, None, True, in_list=at == 1) for at in range(tensors)]
    parameters.insert(1, Parameter(None, 0))
    return Match(overload, variant.op_def, parameters, inputs[tensors:], 0 if variant.in_place else None, False)
