"""What a definition sees while it is lowered: its operands' types and ATen's conversion rules."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import NamedTuple

import torch

from .. import reasons
from ..errors import Unfusable
from ..ir.builder import Builder, Value
from ..ir.dtypes import is_integral, opmath
from ..ir.opcodes import Opcode
from .kernel_rules import KernelRules
from .table import StrideRule

MAX_DIMS = 25  # beyond this, some of ATen's kernels raise


class Kind(IntEnum):
    ABSENT = 0
    NUMBER = 1
    # These values have kernels of their own where a definition `selects` by an operand.
    ONE = 2  # also an `alpha` of 1 between 0-dim tensors, which lets a running sum become an accumulation
    ZERO = 3
    TWO = 4
    INFINITE = 5
    MINUS_INFINITE = 6
    SCALAR = 7  # a 0-dim tensor
    SINGLE = 8  # an integer tensor with one distinct element, which the CPU reads like a number
    ARRAY = 9
    LIST = 10  # 0-dim tensors of one dtype
    LAZY = 11  # a Python number that a 0-dim tensor holds. Definitions see a NUMBER, and the planner a SCALAR.


KNOWN_VALUES = {Kind.ONE: 1, Kind.ZERO: 0, Kind.TWO: 2, Kind.INFINITE: math.inf, Kind.MINUS_INFINITE: -math.inf}


class ArgType(NamedTuple):
    kind: Kind
    dtype: torch.dtype = torch.bool
    device: torch.device = torch.device("cpu")

    @property
    def is_number(self) -> bool:
        return Kind.NUMBER <= self.kind < Kind.SCALAR

    @property
    def is_tensor(self) -> bool:
        return self.kind >= Kind.SCALAR


class Arg(NamedTuple):
    position: int
    type: ArgType


class Part(IntEnum):
    """Which 8 bytes of a Python number a kernel receives."""

    INTEGER = 0
    REAL = 1
    IMAG = 2


class Slot(NamedTuple):
    """A number passed at launch. A call with one outside `low` to `high` runs unfused, so PyTorch can raise."""

    position: int
    part: Part
    low: float
    high: float
    floating: bool  # it may be infinite or NaN

    def admits(self, number: complex) -> bool:
        value = number.imag if self.part is Part.IMAG else number.real
        return self.low <= value <= self.high or (self.floating and not math.isfinite(value))


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return -math.inf, math.inf
    info = torch.iinfo(dtype) if is_integral(dtype) else torch.finfo(dtype)
    return float(info.min), float(info.max)


class Context(Builder):
    """Builds one op's instructions. Here a LOAD's detail is the operand's position in the definition."""

    def __init__(self, dtype: torch.dtype, rules: KernelRules, stride_rule: StrideRule) -> None:
        super().__init__()
        self.dtype = dtype  # after type promotion
        self.rules = rules
        self.slots: list[Slot] = []
        # A definition may change what follows.
        self.result = dtype
        self.stride_rule = stride_rule
        self.stride_order: list[int] | None = None  # the operands that decide strides, by priority
        self.min_numel = 0  # PyTorch raises or warns below this
        self.divisor: int | None = None  # PyTorch raises if this operand holds a zero
        self.even_list = False  # this lowering needs a foreach call's tensors dense, of one dtype and device

    @property
    def integral(self) -> bool:
        return is_integral(self.dtype)

    def __call__(self, arg: Arg) -> Value:
        """The operand as most ATen kernels see it: rounded to the common dtype, then widened."""
        return self.read(arg, self.dtype).to(opmath(self.dtype))

    def wide(self, arg: Arg) -> Value:
        """The operand without that rounding."""
        return self.read(arg, opmath(self.dtype))

    def on_host(self, arg: Arg) -> bool:
        """True for what ATen's kernel receives by value."""
        return self.rules.passes_scalars_by_value and arg.type.device.type == "cpu"

    def by_value(self, arg: Arg) -> Value:
        """The operand as ATen's arithmetic sees it: wide if it is passed by value, and otherwise rounded."""
        return self.wide(arg) if self.on_host(arg) else self(arg)

    def round(self, value: Value) -> Value:
        """For the kernels that round half types after each step."""
        return value.to(self.dtype).to(value.dtype)

    def read(self, arg: Arg, dtype: torch.dtype, low: float = -math.inf) -> Value:
        if not arg.type.is_number:
            return self.emit(Opcode.LOAD, arg.type.dtype, detail=arg.position).to(dtype)
        if arg.type.dtype.is_complex:
            return self.complex(*(self._number(arg, part, dtype, low) for part in (Part.REAL, Part.IMAG))).to(dtype)
        # An int that meets floats travels as a float, so 0 and 0.1 share a kernel.
        whole = is_integral(dtype) and is_integral(arg.type.dtype)
        return self._number(arg, Part.INTEGER if whole else Part.REAL, dtype, low).to(dtype)

    def _number(self, arg: Arg, part: Part, dtype: torch.dtype, low: float) -> Value:
        least, most = _limits(dtype)
        self.slots.append(Slot(arg.position, part, max(low, least), most, not is_integral(dtype)))
        carrier = torch.int64 if part is Part.INTEGER else torch.float64
        return self.emit(Opcode.NUMBER, carrier, detail=len(self.slots) - 1)

    def setting(self, arg: Arg) -> float | Value:
        """The operand that a definition `selects` by: a known value, or a finite float64 passed at launch."""
        self.require(arg.type.is_number and not arg.type.dtype.is_complex, "one of its settings is not a real number")
        if arg.type.kind in KNOWN_VALUES:
            return KNOWN_VALUES[arg.type.kind]
        value = self.read(arg, torch.float64)
        self.slots[-1] = self.slots[-1]._replace(floating=False)
        return value

    def nonzero(self, arg: Arg) -> Value:
        """An integer divisor."""
        if not self.rules.raises_on_zero_divisor:
            return self(arg)
        self.divisor = arg.position
        return self.emit(Opcode.NONZERO, self.dtype, self(arg))

    def require(self, condition: object, otherwise: str) -> None:
        if not condition:
            raise Unfusable(reasons.unsupported(otherwise))
