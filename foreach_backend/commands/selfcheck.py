"""Compares a spread of fused kernels with eager PyTorch, on the machine at hand."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..api import fuse
from ..backends import all_devices
from ..diagnostics.report import explain
from ..frontends.compile import backend
from .installation import describe_machine

Tensors = list[torch.Tensor]
_SHAPES = [(3,), (0,), (33, 7), (70001,)]


def _adam(ps: Tensors, gs: Tensors, vs: Tensors) -> None:
    for p, g, v in zip(ps, gs, vs):
        v.abs_().mul_(0.99).addcmul_(g, g, value=0.01)
        p.addcdiv_(g, (v + 1).sqrt(), value=-0.125)


def _arithmetic(ps: Tensors, gs: Tensors, vs: Tensors) -> Tensors:
    return [torch.where(p > g, p * g - v, p.clamp(-2, 2) // 3) for p, g, v in zip(ps, gs, vs)]


def _roundings(ps: Tensors, gs: Tensors, vs: Tensors) -> Tensors:
    return [p.add_(g).mul_(v).sub_(g * 0.3).float() for p, g, v in zip(ps, gs, vs)]


def _functions(ps: Tensors, gs: Tensors, vs: Tensors) -> Tensors:
    return [p.tanh() * g.abs().log1p() * (v.abs() + 1) ** -0.7 for p, g, v in zip(ps, gs, vs)]


def _clipping(ps: Tensors, gs: Tensors, vs: Tensors) -> torch.Tensor:
    total = torch.stack([g.norm() for g in gs]).norm()
    for g in gs:
        g.mul_((1 / total).clamp(max=1))
    return total


class _Case(NamedTuple):
    loop: Callable[[Tensors, Tensors, Tensors], Any]
    dtype: torch.dtype
    exact: bool


_CASES = [
    _Case(_adam, torch.float32, False),
    _Case(_arithmetic, torch.int32, True),
    _Case(_roundings, torch.bfloat16, True),
    _Case(_roundings, torch.float16, True),
    _Case(_functions, torch.float32, False),
    _Case(_clipping, torch.float64, False),
]


def parse_device(text: str) -> torch.device:
    present = {str(device): device for device in all_devices()}
    if device := present.get(text) or present.get(f"{text}:0"):
        return device
    raise argparse.ArgumentTypeError(f"there is no device {text!r} here; choose from {', '.join(present)}")


def check(chosen: torch.device | None) -> bool:
    describe_machine()
    failures = 0
    for device in [chosen] if chosen else all_devices():
        for case in _CASES:
            for way, wrap in (("fuse", fuse()), ("compile", torch.compile(backend=backend, dynamic=False))):
                problem = _compare(case, wrap, device)
                failures += bool(problem)
                print(f"{device} {way} {case.loop.__name__.strip('_')} {case.dtype}: {problem or 'ok'}", flush=True)
    print(f"{failures} checks FAILED" if failures else "all checks passed")
    return not failures


def _inputs(dtype: torch.dtype, device: torch.device) -> list[Tensors]:
    """Among them: an empty tensor, a transposed one, and a misaligned one."""
    generator = torch.Generator().manual_seed(0)
    lists = [[(torch.randn(shape, generator=generator) * 4).to(device, dtype) for shape in _SHAPES] for _ in range(3)]
    lists[1][2] = lists[1][2].t().contiguous().t()
    lists[0][0] = torch.cat([lists[0][0]] * 2)[1:4]
    return lists


def _compare(case: _Case, wrap: Callable[..., Any], device: torch.device) -> str | None:
    got, want = _inputs(case.dtype, device), _inputs(case.dtype, device)
    torch.compiler.reset()
    try:
        with explain() as report:
            results = wrap(case.loop)(*got), case.loop(*want)
        tolerance: dict[str, Any] = {"rtol": 0, "atol": 0} if case.exact else {}
        torch.testing.assert_close((results[0], got), (results[1], want), **tolerance)
    except (AssertionError, RuntimeError) as error:
        return f"FAILED\n{error}"
    return None if report.launches and not report.unfused_ops else f"FAILED to fuse\n{report}"
