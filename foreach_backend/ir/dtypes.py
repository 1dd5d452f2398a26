"""The dtypes that kernels handle, and how each looks in C++."""

from typing import NamedTuple

import torch


class CType(NamedTuple):
    value: str  # in a register; half types are floats that are kept rounded
    stored: str  # in memory


C_TYPES = {
    torch.bool: CType("bool", "Bool"),
    torch.uint8: CType("u8", "u8"),
    torch.int8: CType("i8", "i8"),
    torch.int16: CType("i16", "i16"),
    torch.int32: CType("i32", "i32"),
    torch.int64: CType("i64", "i64"),
    torch.float8_e4m3fn: CType("float", "E4M3"),
    torch.float8_e5m2: CType("float", "E5M2"),
    torch.float16: CType("float", "Half"),
    torch.bfloat16: CType("float", "BFloat16"),
    torch.float32: CType("float", "float"),
    torch.float64: CType("double", "double"),
    torch.complex64: CType("Complex<float>", "Complex<float>"),
    torch.complex128: CType("Complex<double>", "Complex<double>"),
}
HALVES = (torch.float16, torch.bfloat16)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)  # only copied and cast, as in ATen
NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def is_integral(dtype: torch.dtype) -> bool:
    """True for integers and bool."""
    return not (dtype.is_floating_point or dtype.is_complex)


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The dtype that ATen computes in for operands of `dtype`."""
    return torch.float32 if dtype in HALVES else dtype


def keeps_bits(dtype: torch.dtype) -> bool:
    """True if any bit pattern survives a load and a store, so that `view(dtype)` can stay in a register."""
    return dtype in C_TYPES and dtype not in (torch.bool, torch.float16, *FLOAT8S) and not dtype.is_complex
