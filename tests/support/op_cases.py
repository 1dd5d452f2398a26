"""One or more calls for every row of the op table, on operands `a`, `b` and `c` of one dtype."""

import math
from typing import NamedTuple

import torch

from foreach_backend.ops import lookup

aten = torch.ops.aten


class Case(NamedTuple):
    name: str
    call: object
    ulps: int = 0  # of the result or, for ops that add, of their largest term
    scale: object = None
    defined: object = None  # elsewhere, eager's own result depends on the element's position


def _unary(names, ulps=0):
    return [Case(name, lambda a, b, c, name=name: getattr(torch, name)(a), ulps) for name in names.split()]


def _binary(names, ulps=0):
    return [Case(name, lambda a, b, c, name=name: getattr(torch, name)(a, b), ulps) for name in names.split()]


def _terms(a, b, c):
    return a.abs() + b.abs() * (1 + c.abs()) + a.abs() * c.abs()


CASES = [
    *_unary("neg abs sign sgn square ceil floor round trunc frac relu isnan isinf isfinite logical_not bitwise_not"),
    *_unary("reciprocal clone zeros_like ones_like nan_to_num"),
    *_unary("sqrt", 1),
    *_unary("rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh", 2),
    *_unary("asin acos atan asinh acosh atanh", 2),
    Case("erf", lambda a, b, c: a.erf(), 2, lambda a, b, c: torch.ones_like(a)),  # ATen's error is absolute
    *_unary("sigmoid erfc lgamma", 4),
    Case("softplus", lambda a, b, c: torch.nn.functional.softplus(a), 4),
    Case("softplus", lambda a, b, c: torch.nn.functional.softplus(a, beta=0.3, threshold=1), 4),
    *_binary("add sub rsub mul div copysign eq ne lt le gt ge maximum minimum clamp_min clamp_max"),
    *_binary("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"),
    *_binary("bitwise_left_shift bitwise_right_shift"),
    *_binary("atan2 hypot pow", 2),
    Case("add", lambda a, b, c: a + 3),
    Case("add", lambda a, b, c: a + 0.1),
    Case("sub", lambda a, b, c: 0.3 - a),
    Case("mul", lambda a, b, c: a * 0.1),
    Case("div", lambda a, b, c: a / 0.3),
    Case("div", lambda a, b, c: 0.3 / a),
    Case("lt", lambda a, b, c: a < 0.1),
    Case("add", lambda a, b, c: torch.add(a, b, alpha=3), 2, lambda a, b, c: a.abs() + 3 * b.abs()),
    Case("sub", lambda a, b, c: torch.sub(a, b, alpha=0.3), 2, _terms),
    Case("div", lambda a, b, c: torch.div(a, c, rounding_mode="trunc")),
    Case("div", lambda a, b, c: torch.div(a, 3, rounding_mode="floor")),
    Case("floor_divide", lambda a, b, c: a // c),
    Case("remainder", lambda a, b, c: a % c, defined=lambda a, b, c: ~(a / c).isinf()),
    Case("remainder", lambda a, b, c: a % 3),
    Case("fmod", lambda a, b, c: torch.fmod(a, c), defined=lambda a, b, c: ~(a / c).isinf()),
    Case("addcmul", lambda a, b, c: torch.addcmul(a, b, c, value=2), 2, lambda a, b, c: 2 * _terms(a, b, c)),
    Case("addcdiv", lambda a, b, c: torch.addcdiv(a, b, c, value=0.3), 2, lambda a, b, c: a.abs() + (b / c).abs()),
    Case("lerp", lambda a, b, c: a.lerp(b, 0.1), 2, _terms),
    Case("lerp", lambda a, b, c: a.lerp(b, 0.9), 2, _terms),
    Case("lerp", lambda a, b, c: a.lerp(b, c), 2, _terms),
    Case("pow", lambda a, b, c: a**2),
    *[Case("pow", lambda a, b, c, power=power: a**power, 2) for power in (0, 3, 0.5, -0.5, -1.0, -2.0, 1.7)],
    Case("pow", lambda a, b, c: torch.pow(0.9, a), 2),
    Case("clamp", lambda a, b, c: a.clamp(1, 4)),
    Case("clamp", lambda a, b, c: a.clamp(4, 1)),
    Case("clamp", lambda a, b, c: a.clamp(max=0.3)),
    Case("clamp", lambda a, b, c: a.clamp(b, c)),
    Case("where", lambda a, b, c: torch.where(a == b, b, c)),
    Case("where", lambda a, b, c: torch.where(a != b, c, 0.1)),
    Case("masked_fill", lambda a, b, c: a.masked_fill(a == c, 1)),
    Case("masked_fill", lambda a, b, c: a.masked_fill(a != c, -math.inf)),
    Case("nan_to_num", lambda a, b, c: a.nan_to_num(1.5, 2.5, -3.5)),
    Case("full_like", lambda a, b, c: torch.full_like(a, 7)),
    Case("copy", lambda a, b, c: a.clone().copy_(b)),
    Case("fill", lambda a, b, c: a.clone().fill_(1)),
    Case("zero", lambda a, b, c: a.clone().zero_()),
    Case("tanh_backward", lambda a, b, c: aten.tanh_backward(a, b), 2, lambda a, b, c: a.abs() * (1 + b * b)),
    Case("sigmoid_backward", lambda a, b, c: aten.sigmoid_backward(a, b), 2),
    Case("threshold_backward", lambda a, b, c: aten.threshold_backward(a, b, 1)),
    *[
        Case("_to_copy", lambda a, b, c, dtype=dtype: a.to(dtype, copy=True))
        for dtype in (torch.bool, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
    ],
    *[
        Case("_to_copy", lambda a, b, c, dtype=dtype: a.nan_to_num(0, 0, 0).clamp(0, 100).to(dtype, copy=True))
        for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64)
    ],
]


def operands(dtype, device, count):
    """Every pair of awkward values, then random ones. An integer `c` holds no zero."""
    if dtype.is_complex:
        return [torch.randn(count, dtype=dtype).to(device) * 3 for _ in range(3)]
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        awkward = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-3, 100, info.tiny, info.max, math.inf, -math.inf, math.nan]
        noise = lambda: torch.randn(count, dtype=torch.float64) * 3
    else:
        low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min + 1, torch.iinfo(dtype).max)
        awkward = [min(max(value, low), high) for value in (0, 1, -1, 2, -2, 7, 63, 64, low, high)]
        noise = lambda: torch.randint(max(low, -20), min(high, 20) + 1, (count,))
    grid = torch.cartesian_prod(*[torch.tensor(awkward, dtype=dtype)] * 2)
    columns = (grid[:, 0], grid[:, 1], grid[:, 1].roll(3))
    a, b, c = (torch.cat([column, noise().to(dtype)])[:count].to(device) for column in columns)
    return [a, b, c if dtype.is_floating_point else c.masked_fill(c == 0, 1)]


def run_chained(cases, members):
    """Clones link the calls, so that many of them share one kernel and the tests need few builds."""
    results = []
    for a, b, c in members:
        for case in cases:
            a = a.clone()
            results.append(case.call(a, b, c))
    return results


def legal_cases(dtype, device):
    for case in CASES:
        if dtype.is_complex and not lookup(case.name).op_def.complex:
            continue
        try:
            result = case.call(*operands(dtype, device, 4))
        except (RuntimeError, TypeError):
            continue
        drops_imaginary_part = case.name == "_to_copy" and dtype.is_complex and result.is_floating_point()
        if not drops_imaginary_part:
            yield case
