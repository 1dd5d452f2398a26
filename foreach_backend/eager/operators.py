"""Reads an ATen operator's schema: which row covers it, and otherwise how it touches its tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ..ops import Row, Shape, lookup, scalar_overload
from ..ops.table import REQUIRED
from ..private import aten


class Access(IntEnum):
    """Mirrored in csrc/runtime/eager/operator.h."""

    VIEW = 0  # touches no data, except through other ops
    METADATA = 1
    READ = 2
    READ_WRITE = 3  # schemas leave some writes unmarked, such as batch norm's
    EVERYTHING = 4


_VIEWS = frozenset(
    """_unsafe_view type_as view_as reshape_as expand_as t_ transpose_ squeeze_ unsqueeze_ as_strided_ detach_
    requires_grad_ retain_grad data set_data size stride numel dim is_complex is_floating_point is_signed is_conj
    is_neg is_leaf is_same_size is_set_to is_pinned is_contiguous is_nonzero item result_type promote_types output_nr
    _version _has_compatible_shallow_copy_type broadcast_tensors view_as_real view_as_complex
    linalg_norm frobenius_norm""".split()
)
ALLOCATIONS = frozenset(
    """empty empty_like empty_strided empty_permuted new_empty new_empty_strided scalar_tensor zeros ones full
    new_zeros new_ones new_full""".split()
)
_RANDOM_LIKE = frozenset(("rand_like", "randn_like"))
HOST_READS = frozenset(("_local_scalar_dense", "equal", "allclose"))
BOOKKEEPING = frozenset(("set_", "resize_", "resize_as_", "record_stream"))
# They raise by the values that they find, and programs count on that coming before the writes that follow.
CHECKS_VALUES = re.compile(r"_?assert|_linalg_check|cholesky|inverse|linalg_(?!.*norm)")
# They wait for the stream in some uses: a copy between devices, or a mask for an index.
_SOMETIMES_WAIT = re.compile(r"_to_copy|(_foreach_)?copy_|_?index_put.*|where|nonzero.*|argwhere|_?unique.*")
_PURE = frozenset(("mm", "bmm", "mv", "matmul", "linear", "outer", "cat", "gather", "index_select", "median"))


class Parameter(NamedTuple):
    place: int | None  # in the schema
    fallback: object = None  # the row's default, where the schema lacks the operand
    takes_tensor: bool = False
    per_item: bool = False  # a list of a foreach op


@dataclass(frozen=True)
class Binding:
    overload: Any
    row: Row
    parameters: list[Parameter]  # the row's operands, then `out=`
    options: list[int]
    destination: int | None
    foreach: bool

    @property
    def unit(self) -> int | None:
        return self.row.unit

    def call(self, operands: Sequence[Any], options: Sequence[Any]) -> Any:
        arguments = aten.schema(self.overload).arguments
        values = dict(zip(self.options, options, strict=True))
        values.update(
            (p.place, [v] if p.per_item else v) for p, v in zip(self.parameters, operands) if p.place is not None
        )
        positional = [values[at] for at, argument in enumerate(arguments) if not argument.kwarg_only]
        result = self.overload(*positional, **{a.name: values[at] for at, a in enumerate(arguments) if a.kwarg_only})
        return result[0] if self.foreach and result else result


class Facts(NamedTuple):
    name: str
    access: Access
    counted: bool
    binding: Binding | None = None
    waits: bool = False  # on CUDA it may make the host wait for the stream


def classify(qualified_name: str, overload_name: str) -> Facts:
    name = qualified_name.removeprefix("aten::")
    overload = getattr(getattr(torch.ops.aten, name), overload_name or "default")
    facts = _classify(name, overload_name, overload)
    sometimes = _SOMETIMES_WAIT.fullmatch(name) and not (facts.binding and name == "where")
    return facts._replace(waits=bool(may_read_to_host(overload) or CHECKS_VALUES.match(name) or sometimes))


def may_read_to_host(overload: Any) -> bool:
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(overload.tags)


def _classify(name: str, overload_name: str, overload: Any) -> Facts:
    schema = aten.schema(overload)
    if binding := _bind(name, overload, schema):
        return Facts(name, Access.READ_WRITE, True, binding)
    # As Dynamo spells `p.data = new`.
    if name == "shallow_copy_data_" or (name, overload_name) == ("set_", "source_Tensor"):
        return Facts(name, Access.METADATA, False)
    if name in BOOKKEEPING:
        return Facts(name, Access.READ_WRITE, False)
    if name in _VIEWS or is_view(schema):
        return Facts(name, Access.VIEW, False)
    if not schema.is_mutable:
        if name in ALLOCATIONS or name in _RANDOM_LIKE:
            return Facts(name, Access.METADATA, name in _RANDOM_LIKE)
        if name in HOST_READS or name in _PURE:
            return Facts(name, Access.READ, name in _PURE)
    return Facts(name, Access.EVERYTHING if name == "_backward" else Access.READ_WRITE, True)


def is_view(schema: torch.FunctionSchema) -> bool:
    """Also true of ops such as `reshape` and `to`, which copy where they must."""
    tensors = [argument for argument in schema.arguments if "Tensor" in str(argument.type)]
    aliases = len(tensors) == 1 or schema.name == "aten::to"
    return aliases and tensors[0].alias_info is not None and not schema.is_mutable


def _bind(name: str, overload: Any, schema: torch.FunctionSchema) -> Binding | None:
    inputs = [at for at, argument in enumerate(schema.arguments) if not argument.is_out]
    outputs = [at for at, argument in enumerate(schema.arguments) if argument.is_out]
    form = lookup(name, any(argument.name == "other" for argument in schema.arguments))
    if form is None or len(schema.returns) > 1 or (outputs and form.foreach) or name in ("copy", "_foreach_copy"):
        return None
    parameters = []
    for position, default in enumerate(form.row.operands.values()):
        if position >= len(inputs):
            if default is REQUIRED:
                return None
            parameters.append(Parameter(None, default))
            continue
        argument = schema.arguments[inputs[position]]
        listed = isinstance(argument.type, torch.ListType)
        if argument.name == "scalars" and not listed:  # one tensor that holds a number per item
            return None
        if listed and not form.foreach and form.row.shape is not Shape.STACK:
            return None
        parameters.append(Parameter(inputs[position], None, "Tensor" in str(argument.type), listed and form.foreach))
    destination = len(parameters) if outputs else 0 if form.in_place else None
    options = inputs[len(parameters) :]
    parameters += [Parameter(at, None, True) for at in outputs]
    numbers = [parameter for parameter in parameters if not parameter.takes_tensor]
    row = scalar_overload(form, numbers[0].per_item) if numbers else form.row
    return Binding(overload, row, parameters, options, destination, form.foreach)
