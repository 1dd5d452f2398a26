"""What an instruction can do. Each target spells these in its own way."""

from __future__ import annotations

from enum import Enum, auto


class Opcode(Enum):
    """The comments say what an instruction's `detail` holds."""

    LOAD = auto()  # the operand
    NUMBER = auto()  # which of the Python numbers passed at launch
    CONSTANT = auto()  # the value
    COUNT = auto()  # gives the number of elements that each result is reduced from
    REDUCE = auto()  # a Reduction
    ACCUMULATE = auto()  # the Opcode that takes the running value and the next item of a list
    RANDOM = auto()  # the Distribution, from (seed, offset, position)
    MATH = auto()  # a key of MATH_FUNCTIONS
    NONZERO = auto()  # passes a divisor on, and fails the launch if it is zero
    CAST = auto()  # whether any NaN is known to have clear low bits
    BITCAST = auto()
    SELECT = auto()
    COMPLEX = auto()
    REAL = auto()
    IMAG = auto()
    EQ = auto()
    NE = auto()
    LT = auto()
    LE = auto()
    NEG = auto()
    NOT = auto()
    ABS = auto()
    SIGN = auto()
    SQRT = auto()
    RSQRT = auto()
    CEIL = auto()
    FLOOR = auto()
    RINT = auto()
    TRUNC = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    COPYSIGN = auto()
    FMOD = auto()
    REMAINDER = auto()
    FLOOR_DIVIDE = auto()
    TRUNC_DIVIDE = auto()
    LEFT_SHIFT = auto()
    RIGHT_SHIFT = auto()
    INT_POW = auto()
    FMA = auto()
    FLOOR_QUOTIENT = auto()


class Accumulator(Enum):
    """Of csrc/kernel/reduce.h."""

    SUM = auto()
    MAGNITUDES = auto()  # a sum in which nothing can cancel
    MAX = auto()
    MIN = auto()
    DEVIATION = auto()


class Distribution(Enum):
    """Of csrc/kernel/cuda/philox.h."""

    BITS = auto()
    UNIFORM = auto()
    NORMAL = auto()


def _named(names: str, arity: int) -> dict[Opcode, int]:
    return {Opcode[name]: arity for name in names.split()}


COMPARISONS = _named("EQ NE LT LE", 2)
# Their arguments and their result are of one type. The values are arities.
ARITHMETIC = {
    **_named("NEG NOT ABS SIGN SQRT RSQRT CEIL FLOOR RINT TRUNC NONZERO", 1),
    **_named("ADD SUB MUL DIV AND OR XOR MAXIMUM MINIMUM COPYSIGN FMOD REMAINDER", 2),
    **_named("FLOOR_DIVIDE TRUNC_DIVIDE LEFT_SHIFT RIGHT_SHIFT", 2),
    Opcode.FMA: 3,
    Opcode.FLOOR_QUOTIENT: 4,
}
ARITIES = {
    **ARITHMETIC,
    **COMPARISONS,
    **_named("LOAD NUMBER CONSTANT COUNT", 0),
    **_named("REDUCE CAST BITCAST REAL IMAG", 1),
    **_named("ACCUMULATE COMPLEX INT_POW", 2),
    Opcode.SELECT: 3,
    Opcode.RANDOM: 3,
}
# Of the C math library, which the CPU applies to whole tiles.
MATH_FUNCTIONS = {
    **dict.fromkeys("exp exp2 expm1 log log2 log10 log1p erf erfc lgamma".split(), 1),
    **dict.fromkeys("sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh".split(), 1),
    **dict.fromkeys(("atan2", "hypot", "pow"), 2),
    "pow_number": 3,
}
# Too slow on the CPU to repeat for every element of a slice.
COSTLY = frozenset((Opcode.MATH, Opcode.DIV, Opcode.SQRT, Opcode.RSQRT, Opcode.FMOD, Opcode.REMAINDER, Opcode.INT_POW))
