"""What ATen's CUDA kernels compute, written from their source, for the calls that round otherwise than on the CPU.

`a`, `b` and `c` are on the card, `s` is a 0-dim tensor there, and `h` is a 0-dim float32 tensor on the host.
"""

import ctypes
from fractions import Fraction

import torch


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def number(value, like):
    """A Python number as a kernel's argument."""
    return torch.tensor(value, dtype=torch.float64).to(wide(like).dtype).expand(like.shape).clone()


def rounded(x, like):
    return wide(x.to(like.dtype)).expand(like.shape).clone()


def fma(x, y, z):
    def once(*values):
        a, b, c = map(Fraction, values)
        exact = a * b + c
        nearest = torch.tensor(float(exact), dtype=torch.float64).to(x.dtype)
        # Rounding to float64 first could land on a tie, so the neighbours are tried too.
        candidates = [nearest.item(), *(nearest.nextafter(nearest + step).item() for step in (-1e9, 1e9))]
        return min(candidates, key=lambda candidate: abs(Fraction(candidate) - exact))

    return torch.tensor(list(map(once, x.tolist(), y.tolist(), z.tolist())), dtype=x.dtype)


def lerp(a, b, weight):
    a, b = wide(a), wide(b)
    return torch.where(weight.abs() < 0.5, fma(weight, b - a, a), fma(a - b, 1 - weight, b))


def power(x, y):
    """The C library's. A card has its own, so this shows only which operands it is given."""
    kind, name = (ctypes.c_double, "pow") if x.dtype == torch.float64 else (ctypes.c_float, "powf")
    function = ctypes.CFUNCTYPE(kind, kind, kind)((name, ctypes.CDLL("libm.so.6")))
    return torch.tensor(list(map(function, x.tolist(), y.tolist())), dtype=x.dtype)


def square(a):
    return rounded(wide(a) * wide(a), a)


# The call, and its value before the last rounding.
RULES = {
    "a / 0.3": lambda a, **_: wide(a) * number(1 / 0.3, a),
    "a / h": lambda a, h, **_: wide(a) * number(1 / h.item(), a),
    "a / s": lambda a, s, **_: wide(a) / rounded(s, a),
    "a * 0.3": lambda a, **_: wide(a) * number(0.3, a),
    "a + 0.3": lambda a, **_: wide(a) + number(0.3, a),
    "a * h": lambda a, h, **_: wide(a) * number(h.item(), a),
    "a.add(b, alpha=0.3)": lambda a, b, **_: fma(number(0.3, a), wide(b), wide(a)),
    "a.sub(b, alpha=0.3)": lambda a, b, **_: fma(number(-0.3, a), wide(b), wide(a)),
    "a.addcmul(b, c)": lambda a, b, c, **_: fma(wide(b), wide(c), wide(a)),
    "a.addcmul(b, c, value=0.3)": lambda a, b, c, **_: fma(number(0.3, a), wide(b) * wide(c), wide(a)),
    "a.addcmul(b, h, value=0.3)": lambda a, b, h, **_: fma(number(0.3, a), wide(b) * rounded(h, a), wide(a)),
    "a.addcdiv(b, c, value=0.3)": lambda a, b, c, **_: fma(number(0.3, a), wide(b) / wide(c), wide(a)),
    "a.lerp(b, 0.1)": lambda a, b, **_: lerp(a, b, number(0.1, a)),
    "a.lerp(b, 0.9)": lambda a, b, **_: lerp(a, b, number(0.9, a)),
    "a.lerp(b, h)": lambda a, b, h, **_: lerp(a, b, rounded(h, a)),
    "a ** 3": lambda a, **_: square(a) * wide(a),
    "a ** -2": lambda a, **_: 1 / square(a),
    "a ** (h * 0 + 3)": lambda a, **_: square(a) * wide(a),
    "torch._foreach_div([a], 0.3)[0]": lambda a, **_: wide(a) * number(1 / 0.3, a),
    "torch._foreach_div([a], [0.3])[0]": lambda a, **_: wide(a) / number(0.3, a),
    "(torch._foreach_div_([x := a.clone()], [0.3]), x)[1]": lambda a, **_: wide(a) / number(0.3, a),
    "(torch._foreach_mul_([x := a.clone()], 0.3), x)[1]": lambda a, **_: wide(a) * number(0.3, a),
    "torch._foreach_pow([a], 3)[0]": lambda a, **_: power(wide(a), number(3, a)),
    "torch._foreach_pow([a], [-2])[0]": lambda a, **_: power(wide(a), number(-2, a)),
    "torch._foreach_pow([a.abs()], 1.7)[0]": lambda a, **_: power(wide(a).abs(), number(1.7, a)),
    "torch._foreach_pow(0.9, [a])[0]": lambda a, **_: power(number(0.9, a), wide(a)),
    "torch.ops.aten.tanh_backward(a, b)": lambda a, b, **_: (
        wide(a) * (fma(-b, b, number(1, a)) if a.itemsize > 2 else rounded(1 - square(b), a))
    ),
    "torch.ops.aten.sigmoid_backward(a, b)": lambda a, b, **_: rounded(wide(a) * rounded(1 - wide(b), a), a) * wide(b),
}
