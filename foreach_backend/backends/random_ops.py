"""Random numbers inside kernels, where a back end can draw them.

A call moves its generator on at once, so the generator is always where PyTorch would have it. What
is left is one of the pure ops here, of a seed and an offset, which may run at any time.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..diagnostics import report
from ..ir.dtypes import HALVES
from ..jit import runtime
from ..jit.features import Feature
from ..ops.random import RandomOp
from . import BACKENDS

DTYPES = {
    RandomOp.UNIFORM: (torch.float32, *HALVES),
    RandomOp.NORMAL: (torch.float32, *HALVES),
    RandomOp.BERNOULLI: (torch.float32, *HALVES, torch.bool),
    RandomOp.INTEGERS: (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.float32),
}


def _by_pytorch(random_op: RandomOp, like: torch.Tensor, a: Any, b: Any, seed: int, offset: int) -> torch.Tensor:
    if offset % 4:  # a sample, whose numbers are all 1, and of which only the type is asked
        return like.new_empty(like.shape)
    return runtime.load().draw_by_aten(random_op, like, a, b, seed, offset)


_LIBRARY = torch.library.Library("foreach_backend", "FRAGMENT")
for _random_op in RandomOp:
    _name = f"random_{_random_op.name.lower()}"
    _LIBRARY.define(f"{_name}(Tensor self, Scalar a, Scalar b, Scalar seed, Scalar offset) -> Tensor")
    _LIBRARY.impl(_name, functools.partial(_by_pytorch, _random_op), "CompositeExplicitAutograd")
    _LIBRARY.impl(_name, lambda like, *_: like.new_empty(like.shape), "Meta")


def admits(random_op: RandomOp, like: torch.Tensor, a: float, b: float) -> bool:
    """False for what PyTorch refuses, warns of, or draws in another way."""
    exact = is_exact(random_op, like.dtype, like.device)
    return exact and runtime.load().admits_random_op(random_op, like.dtype, like.numel(), a, b)


def reserve(count: int, device: torch.device) -> tuple[int, int]:
    """The seed and the offset for a tensor of `count` elements, from the default generator."""
    return runtime.load().reserve_random(count, device, None)


@functools.cache
def is_exact(random_op: int | None, dtype: torch.dtype | None, device: torch.device) -> bool:
    """True once our kernel has given ATen's bits on this model of device. Without a `random_op`, true if any may.

    The probe needs the recorder, which the caller must have prepared.
    """
    if device.type not in BACKENDS or not (probe := BACKENDS[device.type].random_probe(device)):
        return False
    if random_op is None or dtype not in DTYPES[RandomOp(random_op)]:
        return random_op is None
    model, counts = probe
    name = f"drawing {RandomOp(random_op).name.lower()} {dtype} numbers in kernels on {model}"
    compare = functools.partial(_compare_with_aten, RandomOp(random_op), dtype, device, counts)
    # A new thread has none of the caller's modes.
    return Feature(name, runtime.load, lambda: runtime.load().side_by_side([compare], 1)).why_off() is None


def _compare_with_aten(random_op: RandomOp, dtype: torch.dtype, device: torch.device, counts: list[int]) -> None:
    native, (a, b) = runtime.load(), (3, 100) if random_op is RandomOp.INTEGERS else (0.3, 1.7)

    def drawn() -> tuple[list[torch.Tensor], torch.Tensor]:
        generator = torch.Generator(device).manual_seed(2**63 + 1234)
        tensors = [random_op.fill(torch.empty(count, dtype=dtype, device=device), a, b, generator) for count in counts]
        return tensors, generator.get_state()

    native.trust_random_ops()
    with report.explain() as seen:
        native.open_block(seen, True)
        try:
            got = drawn()
        finally:
            native.close_block(seen)
    if not seen.launches or seen.unfused_ops:
        raise AssertionError("the random ops were not fused")
    torch.testing.assert_close(got, drawn(), rtol=0, atol=0)
