"""Decides whether one call can be fused, and lowers it. Both ways in ask here."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from .. import reasons
from ..backends import backend_of
from ..compat import aten
from ..errors import Unfusable
from ..ir.body import Instr
from ..ir.builder import Builder, Value
from ..ir.dtypes import C_TYPES, FLOAT8S, is_integral
from ..ir.opcodes import Opcode
from ..ops import OpDef, ShapeRule, StrideRule
from ..ops.context import Arg, ArgType, Context, Kind, Slot
from ..ops.table import Promotion

# Makes the user's own call on samples: (operands, out, options) -> the result, unless it is in place.
Probe = Callable[[list[Any], torch.Tensor | None, dict[str, Any]], Any]

# Arguments that change nothing at these values.
_NEUTRAL_OPTIONS: dict[str, tuple[object, ...]] = {
    "layout": (None, torch.strided),
    "pin_memory": (None, False),
    "requires_grad": (False,),
    "non_blocking": (False, True),
}
_HOST = torch.device("cpu")


class StrideInput(NamedTuple):
    position: int
    converted: bool  # the CPU copies it to the common dtype first, which closes gaps in its strides


@dataclass(frozen=True, eq=False)
class Signature:
    """A fusable call, apart from its shapes and values. A tensor given as `out=` is the last of `args`."""

    op_def: OpDef
    args: tuple[ArgType, ...]
    destination: int | None  # the position of the operand that is written, if the result is not new
    dtype: torch.dtype
    device: torch.device
    instrs: tuple[Instr, ...]
    result: int
    slots: tuple[Slot, ...] = ()
    lazy_slots: tuple[Slot, ...] = ()  # the ranges of the numbers that it loads from tensors
    shape: ShapeRule = ShapeRule.BROADCAST
    stride_rule: StrideRule = StrideRule.CONTIGUOUS
    stride_inputs: tuple[StrideInput, ...] = ()
    min_numel: int = 0
    divisor: int | None = None
    even_list: bool = False
    dims: tuple[int, ...] = ()  # of a reduction over some; none means all
    keepdim: bool = False
    probe: Callable[[list[Any], torch.Tensor | None], Any] | None = None

    @property
    def reduces(self) -> bool:
        return self.shape in (ShapeRule.REDUCE, ShapeRule.DOT)

    @functools.cached_property
    def is_random(self) -> bool:
        return any(instr.opcode is Opcode.RANDOM for instr in self.instrs)

    def reduced_dims(self, rank: int) -> set[int]:
        """Those that a reduction removes from a tensor with this many."""
        return {dim % rank for dim in self.dims} if self.dims and rank else set(range(rank))

    @property
    def accumulation(self) -> Signature | None:
        """A run of this call as `total = op(total, item)`, if it can be one op on (total, items)."""
        if self.op_def.accumulation is None or self.destination not in (None, 0) or self.args[-1].kind is Kind.LIST:
            return None
        total, item, *rest = self.args
        uniform = total == item and total.kind is Kind.SCALAR and total.dtype == self.dtype
        uniform &= not self.op_def.name.startswith("logical") or self.dtype == torch.bool
        uniform &= all(x.kind is Kind.ONE for x in rest)
        return _accumulation(self.op_def, item, self.destination) if uniform else None

    def judge_number(self, position: int, number: complex) -> None:
        """Raise what PyTorch raises, if anything, for a number outside its slot's range."""
        assert self.probe is not None
        _run_probe(self.probe, self.args, self.op_def, {position: number})


def describe(
    op_def: OpDef, args: Sequence[ArgType], options: Mapping[str, Any], destination: int | None, probe: Probe
) -> Signature:
    """Raises Unfusable with the reason if the call must stay in PyTorch."""
    operands = args[: len(op_def.operands)]
    device = _device(args, destination)
    chosen, dim = dict(options), options.get("dim")
    # Samples have one dimension.
    if isinstance(dim, int) and op_def.shape in (ShapeRule.REDUCE, ShapeRule.SLICEWISE):
        chosen["dim"] = 0
    elif dim is not None and op_def.shape is ShapeRule.REDUCE:
        chosen["dim"] = [0]
    if op_def.name in ("any", "all") and dim in ([], ()):
        raise Unfusable(reasons.unsupported("it reduces over no dimension"))
    options = _own_options(op_def, options, device)

    def call(values: list[Any], out: torch.Tensor | None) -> Any:
        return probe(values, out, chosen)

    for dtype in (*(arg.dtype for arg in args), options.get("dtype") or torch.bool):
        is_barred = (dtype.is_complex and not op_def.complex) or (dtype in FLOAT8S and not op_def.float8)
        if dtype not in C_TYPES or is_barred:
            raise Unfusable(reasons.unsupported(f"{dtype} is not supported for this op"))
    if op_def.calls_blas and device != _HOST and not all(arg.dtype.is_floating_point for arg in args):
        raise Unfusable(reasons.unsupported("it takes only floats on this device"))
    try:
        expected = _run_probe(call, args, op_def, {})
    except Exception as error:
        raise Unfusable(reasons.REFUSED_WITH.format(str(error).partition("\n")[0]), refused=True) from None

    common = _promote(op_def, operands)
    if common not in C_TYPES:
        raise Unfusable(reasons.unsupported(f"{common} is not supported"))
    c = Context(common, backend_of(device).rules, op_def.stride_rule)
    given = [Arg(position, arg) if arg.kind else None for position, arg in enumerate(operands)]
    value = op_def.lower(c, *given, **options).to(c.result)
    writes_part = op_def.shape in (ShapeRule.SCATTER, ShapeRule.INDEX_COPY)
    c.require(not writes_part or destination == 0, "only its in-place form is fused")
    if destination is None:
        c.require(expected is not None and expected.dtype == c.result, "PyTorch promotes this call in its own way")
    else:
        in_place = destination == 0 and op_def.shape.is_indexed
        c.require(
            op_def.shape is ShapeRule.BROADCAST or in_place, "it is not elementwise, and writes into a given tensor"
        )
        value = value.to(args[destination].dtype)
    return Signature(
        op_def=op_def,
        args=tuple(args),
        destination=destination,
        dtype=value.dtype,
        device=device,
        instrs=tuple(c.instrs),
        result=value.index,
        slots=tuple(c.slots),
        shape=op_def.shape,
        stride_rule=c.stride_rule if op_def.shape is ShapeRule.BROADCAST else StrideRule.CONTIGUOUS,
        stride_inputs=_stride_inputs(op_def, operands, c),
        min_numel=c.min_numel,
        divisor=c.divisor,
        even_list=c.even_list,
        dims=(dim,) if isinstance(dim := options.get("dim"), int) else tuple(dim or ()),
        keepdim=bool(options.get("keepdim")),
        probe=call,
    )


def with_lazy_numbers(signature: Signature, lazy: Mapping[int, ArgType]) -> Signature:
    """Loads the numbers at these positions from 0-dim tensors. The kernel treats them as numbers all the same."""
    fixed = signature.op_def.selector, signature.divisor
    if signature.shape is not ShapeRule.BROADCAST or any(position in fixed for position in lazy):
        raise Unfusable(reasons.NEEDS_REAL_NUMBER)
    if any(arg.device not in (signature.device, _HOST) for arg in lazy.values()):
        raise Unfusable(reasons.MOVES_DATA)
    slots = [slot for slot in signature.slots if slot.position not in lazy]
    builder, values = Builder(), list[Value]()
    for opcode, dtype, args, detail in signature.instrs:
        if opcode is Opcode.NUMBER and (slot := signature.slots[detail]).position in lazy:
            values.append(builder.emit(Opcode.LOAD, lazy[slot.position].dtype, detail=slot.position).to(dtype))
            continue
        if opcode is Opcode.NUMBER:
            detail = sum(slot.position not in lazy for slot in signature.slots[:detail])
        values.append(builder.emit(opcode, dtype, *(values[arg] for arg in args), detail=detail))
    return replace(
        signature,
        args=tuple(lazy[at]._replace(kind=Kind.SCALAR) if at in lazy else x for at, x in enumerate(signature.args)),
        instrs=tuple(builder.instrs),
        result=values[signature.result].index,
        slots=tuple(slots),
        lazy_slots=tuple(slot for slot in signature.slots if slot.position in lazy),
    )


@functools.cache
def _accumulation(op_def: OpDef, item: ArgType, destination: int | None) -> Signature:
    assert op_def.accumulation is not None
    loads = (Instr(Opcode.LOAD, item.dtype, detail=position) for position in (0, 1))
    instrs = (*loads, Instr(Opcode.ACCUMULATE, item.dtype, (0, 1), op_def.accumulation))
    return Signature(op_def, (item, item._replace(kind=Kind.LIST)), destination, item.dtype, item.device, instrs, 2)


def _device(args: Sequence[ArgType], destination: int | None) -> torch.device:
    """The one device of a call. 0-dim CPU inputs may join any."""
    tensors = [(position, arg) for position, arg in enumerate(args) if arg.is_tensor]
    if not tensors:
        raise Unfusable(reasons.unsupported("it has no tensor operand"))
    binding = {
        arg.device
        for position, arg in tensors
        if arg.kind is not Kind.SCALAR or arg.device.type != "cpu" or position == destination
    }
    if len(binding) > 1:
        raise Unfusable(reasons.unsupported("its tensors are on different devices"))
    device = binding.pop() if binding else _HOST
    if reason := backend_of(device).why_unsupported():
        raise Unfusable(reason)
    if any(arg.device != device and arg.dtype == torch.complex128 for _, arg in tensors):
        raise Unfusable(reasons.unsupported("a complex128 CPU scalar is too wide to pass to a kernel by value"))
    return device


def _own_options(op_def: OpDef, options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    own = {}
    for name, value in options.items():
        if name in op_def.options:
            own[name] = value
        elif name == "device":
            if value is not None and torch.device(value) != device:
                raise Unfusable(reasons.MOVES_DATA)
        elif value not in _NEUTRAL_OPTIONS.get(name, ()):
            raise Unfusable(reasons.unsupported(f"its `{name}` argument is not supported"))
    if own.get("dim") in ([], ()):
        own["dim"] = None
    return own


def _promote(op_def: OpDef, operands: Sequence[ArgType]) -> torch.dtype:
    if op_def.promotion is Promotion.SELF:
        return operands[0].dtype
    voters = [arg for name, arg in zip(op_def.operands, operands) if name not in op_def.unpromoted and arg.kind]
    with aten.plain_pytorch():
        dtype = aten.promoted_dtype([_sample(arg._replace(device=_HOST)) for arg in voters])
    return torch.get_default_dtype() if op_def.promotion is Promotion.FLOAT and is_integral(dtype) else dtype


def _stride_inputs(op_def: OpDef, operands: Sequence[ArgType], c: Context) -> tuple[StrideInput, ...]:
    promoted = [name not in op_def.unpromoted for name in op_def.operands]
    order = c.stride_order or [at for at, arg in enumerate(operands) if arg.kind and promoted[at]]
    converts = c.rules.converts_inputs_first
    return tuple(StrideInput(at, converts and operands[at].dtype != c.dtype and promoted[at]) for at in order)


def _sample(arg: ArgType, rank: int = 1) -> Any:
    if arg.kind is Kind.ABSENT:
        return None
    if arg.is_number:
        return torch.ones((), dtype=arg.dtype, device="cpu").item()
    # A graph of fake CUDA tensors can be rewritten on a machine that has no GPU.
    device = arg.device if backend_of(arg.device).devices() else _HOST
    return torch.ones(() if arg.kind in (Kind.SCALAR, Kind.LIST) else (2,) * rank, dtype=arg.dtype, device=device)


def _run_probe(
    probe: Callable[..., Any], args: Sequence[ArgType], op_def: OpDef, numbers: Mapping[int, complex]
) -> Any:
    """PyTorch itself is the judge of which calls are legal and what dtype they give."""
    with aten.plain_pytorch(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if op_def.calls_blas:  # cuBLAS would give the planner's thread a handle and a workspace for good
            args = [arg._replace(device=_HOST) for arg in args]
        count, ranks = len(op_def.operands), itertools.chain(op_def.ranks, itertools.repeat(1))
        values = [[_sample(arg)] if arg.kind is Kind.LIST else _sample(arg, rank) for arg, rank in zip(args, ranks)]
        values = [numbers.get(position, value) for position, value in enumerate(values)]
        return probe(values[:count], values[count] if len(values) > count else None)
