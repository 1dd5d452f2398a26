"""What a definition in the op table says, and how a name finds its definition."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any, NamedTuple, TypeVar

from ..ir.builder import Value
from ..ir.opcodes import Opcode

Lower = TypeVar("Lower", bound=Callable[..., Value])
REQUIRED = inspect.Parameter.empty


class ShapeRule(IntEnum):
    """How the result's shape follows from the operands."""

    BROADCAST = 0
    REDUCE = 1
    DOT = 2
    STACK = 3
    SLICEWISE = 4  # the operand's shape, with reductions along one dimension on the way
    # These take (tensor, dim, index), and the last two a source as well.
    GATHER = 5
    SELECT = 6
    SCATTER = 7
    INDEX_COPY = 8

    @property
    def takes_vector(self) -> bool:
        """Its index picks whole slices."""
        return self in (ShapeRule.SELECT, ShapeRule.INDEX_COPY)

    @property
    def is_indexed(self) -> bool:
        """Some of its tensors are not visited element by element, so no register can stand for them."""
        return self >= ShapeRule.GATHER


class StrideRule(IntEnum):
    """Which of ATen's rules gives the result its strides."""

    ITERATOR = 0
    PRESERVE = 1
    CONTIGUOUS = 2


class Promotion(Enum):
    COMMON = "common"
    FLOAT = "float"  # integers become the default dtype
    SELF = "self"  # the first operand's dtype


@dataclass(frozen=True, eq=False)
class OpDef:
    """One op. `lower(context, *operands, **options)` gives its value; its signature names the parameters."""

    name: str
    lower: Callable[..., Value]
    aliases: tuple[str, ...] = ()
    promotion: Promotion = Promotion.COMMON
    unpromoted: tuple[str, ...] = ()  # operands that have no say in the dtype
    shape: ShapeRule = ShapeRule.BROADCAST
    stride_rule: StrideRule = StrideRule.ITERATOR
    complex: bool = False
    accumulation: Opcode | None = None  # the opcode for a running `total = op(total, item)`
    float8: bool = False
    calls_blas: bool = False  # ATen's kernel does, so a device other than the host takes only floats
    subscript: bool = False  # of `x[index]`: the index comes in a list, for dimension 0, and may be negative
    selects: str | None = None  # an operand whose known values, such as 2 for a norm, get kernels of their own
    by_keyword: tuple[str, ...] = ()  # operands that stand among the options in a call
    ranks: tuple[int, ...] = ()  # the ranks of the tensors that PyTorch is probed with; 1 by default
    operands: dict[str, Any] = field(default_factory=dict)  # name: default; passed at launch
    options: dict[str, Any] = field(default_factory=dict)  # name: default; part of the kernel, so never a number

    @property
    def unit(self) -> int | None:
        """The position of `alpha`. The op can form a running total only while that is 1."""
        return list(self.operands).index("alpha") if self.accumulation and "alpha" in self.operands else None

    @property
    def selector(self) -> int | None:
        return list(self.operands).index(self.selects) if self.selects else None


class Variant(NamedTuple):
    op_def: OpDef
    in_place: bool
    foreach: bool


OPS: dict[str, OpDef] = {}
_VARIANTS: dict[str, Variant] = {}


def op(name: str, *aliases: str, **traits: Any) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        op_def = OPS[name] = OpDef(name, lower, aliases, **traits)
        for parameter in list(inspect.signature(lower).parameters.values())[1:]:
            group = op_def.options if parameter.kind is parameter.KEYWORD_ONLY else op_def.operands
            group[parameter.name] = parameter.default
        for spelling in (name, *aliases):
            in_place = f"__i{spelling[2:]}" if spelling.startswith("__") else f"{spelling}_"
            for prefix in ("", "_foreach_"):
                _VARIANTS[prefix + spelling] = Variant(op_def, False, bool(prefix))
                _VARIANTS[prefix + in_place] = Variant(op_def, True, bool(prefix))
        return lower

    return register


def lookup(name: str, has_other: bool = False) -> Variant | None:
    """`has_other` tells the binary `max` and `min` from the reductions."""
    return _VARIANTS.get(f"{name}imum" if has_other and name in ("max", "min") else name)
