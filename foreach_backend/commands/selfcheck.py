"""Compares a spread of fused kernels with eager PyTorch, on the machine at hand."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from ..api import fuse
from ..backends import all_devices, device_features
from ..diagnostics.report import explain
from ..frontends.compile import backend
from .installation import describe_machine

Tensors = list[torch.Tensor]
Shapes = tuple[tuple[int, ...], ...]
_RAGGED = ((3,), (0,), (33, 7), (70001,))
_MATRICES = ((5, 3), (300, 72), (33, 7), (3, 2056))
_EQUAL_MATRICES = ((16, 24),) * 6
# An AdamW step over these takes the large table of a CUDA launch.
_PARAMETERS = _RAGGED + ((9,),) * 100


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


def _axes(ps: Tensors, gs: Tensors, vs: Tensors) -> list[Tensors]:
    return [[p.sub_(p.amax(1, keepdim=True)), g.sum(0), v.mean(0), v.mean(1)] for p, g, v in zip(ps, gs, vs)]


def _products(ps: Tensors, gs: Tensors, vs: Tensors) -> Tensors:
    """Whole numbers give the same bits in any order of summation."""
    return [p.round() @ g.round().T for p, g in zip(ps, gs)]


def _indices(ps: Tensors, gs: Tensors, vs: Tensors) -> list[Tensors]:
    indices = [v.abs().clamp(max=2) for v in vs]
    return [[p.gather(1, index), g.scatter_(0, index, 99)] for p, g, index in zip(ps, gs, indices)]


def _foreach_calls(ps: Tensors, gs: Tensors, vs: Tensors) -> Tensors:
    torch._foreach_lerp_(vs, gs, 0.1)
    torch._foreach_addcmul_(ps, vs, gs, value=-0.5)
    return list(torch._foreach_norm(ps))


class _Case(NamedTuple):
    loop: Callable[[Tensors, Tensors, Tensors], Any]
    dtype: torch.dtype
    exact: bool
    shapes: Shapes = _RAGGED


_CASES = [
    _Case(_adam, torch.float32, False),
    _Case(_arithmetic, torch.int32, True),
    _Case(_roundings, torch.bfloat16, True),
    _Case(_roundings, torch.float16, True),
    _Case(_functions, torch.float32, False),
    _Case(_clipping, torch.float64, False),
    _Case(_axes, torch.float64, False, _MATRICES),
    _Case(_products, torch.float32, True, _EQUAL_MATRICES),
    _Case(_indices, torch.int64, True, _MATRICES),
    _Case(_foreach_calls, torch.float64, False),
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
        for name, problem in _outcomes(device):
            failures += bool(problem)
            print(f"{device} {name}: {problem or 'ok'}", flush=True)
    print(f"{failures} checks FAILED" if failures else "all checks passed")
    return not failures


def _outcomes(device: torch.device) -> Iterator[tuple[str, str | None]]:
    for case in _CASES:
        for way, wrap in (("fuse", fuse()), ("compile", torch.compile(backend=backend, dynamic=False))):
            torch.compiler.reset()
            runs = (partial(_run_loop, loop, case, device) for loop in (wrap(case.loop), case.loop))
            yield f"{way} {case.loop.__name__.strip('_')} {case.dtype}", _compare(*runs, exact=case.exact)
    for foreach in (False, True):
        runs = (partial(_train, wrapper, foreach, device) for wrapper in (fuse, lambda optimizer: optimizer))
        yield f"fuse(optimizer) AdamW foreach={foreach}", _compare(*runs, exact=False)
    # The cases above have asked for each probe.
    for name, reason in device_features.probed_on(device).items():
        yield name, None if reason is None else f"FAILED\n{reason}"


def _inputs(shapes: Shapes, dtype: torch.dtype, device: torch.device) -> list[Tensors]:
    """Among them are a transposed tensor and a misaligned one."""
    generator = torch.Generator().manual_seed(0)
    lists = [[(torch.randn(shape, generator=generator) * 4).to(device, dtype) for shape in shapes] for _ in range(3)]
    lists[1][2] = lists[1][2].t().contiguous().t()
    first = lists[0][0]
    lists[0][0] = torch.cat([first.new_zeros(1), first.flatten()])[1:].view_as(first)
    return lists


def _run_loop(loop: Callable[..., Any], case: _Case, device: torch.device) -> object:
    inputs = _inputs(case.shapes, case.dtype, device)
    return loop(*inputs), inputs


def _train(wrap: Callable[..., Any], foreach: bool, device: torch.device) -> object:
    """The first step makes the state, and the later ones run once per shape on it."""
    ps, _, gs = _inputs(_PARAMETERS, torch.float32, device)
    for p, g in zip(ps, gs):
        p.grad = g
    optimizer = wrap(torch.optim.AdamW(ps, lr=0.1, foreach=foreach))
    for _ in range(3):
        optimizer.step()
    return ps, optimizer.state_dict()["state"]


def _compare(fused: Callable[[], object], plain: Callable[[], object], *, exact: bool) -> str | None:
    try:
        with explain() as report:
            got = fused()
        tolerance: dict[str, Any] = {"rtol": 0, "atol": 0} if exact else {}
        torch.testing.assert_close(got, plain(), **tolerance)
    except (AssertionError, RuntimeError) as error:
        return f"FAILED\n{error}"
    return None if report.launches and not report.unfused_ops else f"FAILED to fuse\n{report}"
