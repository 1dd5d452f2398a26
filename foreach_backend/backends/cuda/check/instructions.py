"""What each elementwise instruction gives, in ATen's ops on the CPU, and how far a kernel may be from that."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from ....ir.body import Instr
from ....ir.dtypes import FLOAT8S, HALVES, is_integral
from ....ir.opcodes import Opcode
from .bounds import Bounded, apply

Tensor = torch.Tensor

# CUDA documents at most 6 ulp for its math functions, and ATen's own may be off by a few more.
_MATH_EPSILONS = 16
_PERIODIC = ("sin", "cos", "tan", "lgamma")
_POWERS_WITH_FORMULAS = (2, 3, 1, 0.5, -0.5, -1, -2)


def in_register(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (*HALVES, *FLOAT8S) else dtype


def compute(instr: Instr, args: list[Bounded], source: torch.dtype) -> Bounded:
    """`source` is the dtype of the first argument's instruction."""
    opcode, dtype, first = instr.opcode, instr.dtype, args[0]
    match opcode:
        case Opcode.CAST:
            return cast(first, dtype)
        case Opcode.BITCAST:
            bits = Bounded(first.value.to(source).view(dtype).to(in_register(dtype)))
            return bits.unbounded_where((first.bound > 0) | first.value.isnan())
        case Opcode.SELECT:
            chosen = Bounded(torch.where(first.value, args[1].value, args[2].value))
            return chosen.widened(first.bound + torch.where(first.value, args[1].bound, args[2].bound))
        case Opcode.MATH:
            return _math(instr.detail, args)
    result = _arithmetic(opcode, *args)
    return Bounded(result.value.to(in_register(dtype)), result.error)


def cast(x: Bounded, dtype: torch.dtype) -> Bounded:
    result = apply(lambda value: value.to(dtype).to(in_register(dtype)), x)
    if is_integral(x.value.dtype) or not is_integral(dtype) or dtype == torch.bool:
        return result
    # What a float outside the integer's range becomes is undefined, and differs between a CPU and a GPU.
    limits, wide = torch.iinfo(dtype), x.value.double()
    return result.unbounded_where(~((wide > float(limits.min) - 1) & (wide < float(limits.max))))


def _arithmetic(opcode: Opcode, *args: Bounded) -> Bounded:
    """ATen has little arithmetic on bools, so those are taken as bytes."""
    if args[0].value.dtype == torch.bool:
        args = tuple(Bounded(arg.value.to(torch.uint8), arg.error) for arg in args)
    result = apply(_FUNCTIONS[opcode], *args)
    first, last, dtype = args[0], args[-1], args[0].value.dtype
    if is_integral(dtype):
        return result
    match opcode:
        case Opcode.MUL | Opcode.DIV | Opcode.FMA if dtype.is_complex:
            result = result.rounded_within(8, last.value.abs() if opcode is Opcode.FMA else 0)
            for x in (*args, result):  # formulas differ in what they make of an infinite part
                result = result.unbounded_where(~x.value.isfinite())
        case Opcode.FMA if dtype == torch.float64:
            overflows = (first.value * args[1].value).isinf() & first.value.isfinite() & args[1].value.isfinite()
            return result.rounded_within(2, last.value.abs()).unbounded_where(overflows)
        case Opcode.RSQRT:
            return result.rounded_within(4)
        case Opcode.SQRT if dtype == torch.float64:  # on the CPU, ATen's is not correctly rounded
            return result.rounded_within(2)
        case Opcode.EQ | Opcode.NE if first is not last:
            error = first.bound + last.bound
            return result.unbounded_where((error > 0) & ((first.value - last.value).abs() <= error))
        case Opcode.COPYSIGN:  # the sign of a NaN is not specified
            return result.unbounded_where(last.value.isnan())
        case Opcode.FMOD | Opcode.REMAINDER:
            drift = first.bound + last.bound * (first.value / last.value).abs()
            return result.unbounded_where(drift > last.value.abs() / 8)
    return result


def _math(name: str, args: list[Bounded]) -> Bounded:
    if name == "pow_number":
        name, args = "pow", [args[0], apply(_exponent, *args[1:])]
    first, function = args[0], getattr(torch, name)
    result = apply(lambda *values: function(*(x.double() for x in values)).to(first.value.dtype), *args)
    # Near its zeros, the error of `lgamma` is absolute.
    result = result.rounded_within(_MATH_EPSILONS, 8 * (name == "lgamma"))
    if name in _PERIODIC:
        return result.unbounded_where(first.bound > 1 / 8)
    if name == "pow":  # a square root may stand in for it, which differs at -0 and at minus infinity
        return result.unbounded_where(first.value.signbit() & ((first.value == 0) | first.value.isinf()))
    return result


def _exponent(rounded: Tensor, exact: Tensor) -> Tensor:
    """The exact exponent counts where it has a formula of its own."""
    return torch.where(torch.isin(exact, exact.new_tensor(_POWERS_WITH_FORMULAS)), exact.to(rounded.dtype), rounded)


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """ATen promises no fused multiply-add. A float64 sum that is rounded to odd becomes the right float32."""
    if a.dtype != torch.float32:
        return a * b + c
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    part = total - product
    lost = (product - (total - part)) + (addend - part)
    moves = (lost.abs() > 0) & (total.view(torch.int64) & 1 == 0)
    return torch.where(moves, total.nextafter(lost * math.inf), total).float()


def _traps(divisor: Tensor) -> Tensor:
    """Where a CPU may stop at an integer division."""
    return (divisor == 0) | (divisor == -1) if divisor.is_signed() else divisor == 0


def _trunc_divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(_traps(b), a * b, a.div(b.masked_fill(_traps(b), 1), rounding_mode="trunc"))


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a.double().fmod(b.double()).to(a.dtype)
    return a.fmod(b.masked_fill(_traps(b), 1))


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = _fmod(a, b)
    return torch.where(_signs_differ(rest, b), rest + b, rest)


def _floor_quotient(whole: Tensor, plain: Tensor, rest: Tensor, b: Tensor) -> Tensor:
    quotient = torch.where(_signs_differ(rest, b), whole - 1, whole)
    floored = quotient.floor()
    nearest = torch.where(quotient - floored > 0.5, floored + 1, floored)
    return torch.where(b == 0, plain, torch.where(quotient == 0, quotient.copysign(plain), nearest))


_FUNCTIONS: dict[Opcode, Callable[..., Tensor]] = {
    **{
        Opcode[name]: getattr(torch, name.lower())
        for name in "EQ NE LT LE NEG ABS CEIL FLOOR TRUNC ADD SUB MUL DIV COPYSIGN COMPLEX REAL IMAG".split()
    },
    **{
        Opcode[name]: getattr(torch, f"bitwise_{name.lower()}")
        for name in "NOT AND OR XOR LEFT_SHIFT RIGHT_SHIFT".split()
    },
    Opcode.NONZERO: lambda x: x,
    Opcode.RINT: torch.round,
    Opcode.SIGN: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    Opcode.SQRT: lambda x: x.double().sqrt().to(x.dtype),
    Opcode.RSQRT: lambda x: x.double().rsqrt().to(x.dtype),
    # ATen's own leave open which of two zeros wins.
    Opcode.MAXIMUM: lambda a, b: torch.where((a > b) | (a != a), a, b),
    Opcode.MINIMUM: lambda a, b: torch.where((a < b) | (a != a), a, b),
    Opcode.FMOD: _fmod,
    Opcode.REMAINDER: _remainder,
    Opcode.TRUNC_DIVIDE: _trunc_divide,
    Opcode.FLOOR_DIVIDE: lambda a, b: _trunc_divide(a, b) - _signs_differ(_fmod(a, b), b).to(a.dtype),
    Opcode.INT_POW: lambda base, exponent: base.long().pow(exponent.long()).to(base.dtype),
    Opcode.FMA: _fma,
    Opcode.FLOOR_QUOTIENT: _floor_quotient,
}
