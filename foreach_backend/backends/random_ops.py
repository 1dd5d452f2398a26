"""Random numbers inside CUDA kernels.

A call takes its share of the generator's stream at once, so the generator is always where PyTorch would have it. What
is left is one of the pure ops here, of a seed and an offset, which may run at any time.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..diagnostics import report
from ..errors import BuildError
from ..ir.dtypes import HALVES
from ..jit import runtime
from ..jit.features import Feature
from ..ops.random import Draw

DTYPES = {
    Draw.UNIFORM: (torch.float32, *HALVES),
    Draw.NORMAL: (torch.float32, *HALVES),
    Draw.BERNOULLI: (torch.float32, *HALVES, torch.bool),
    Draw.INTEGERS: (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.float32),
}


def _by_pytorch(draw: Draw, like: torch.Tensor, a: Any, b: Any, seed: int, offset: int) -> torch.Tensor:
    if not like.is_cuda or offset % 4:  # a stand-in, whose numbers are all 1, and of which only the type is asked
        return like.new_empty(like.shape)
    values: torch.Tensor = runtime.load().draw_by_aten(draw, like, a, b, seed, offset)
    return values


_LIBRARY = torch.library.Library("foreach_backend", "FRAGMENT")
for _draw in Draw:
    _name = f"draw_{_draw.name.lower()}"
    _LIBRARY.define(f"{_name}(Tensor self, Scalar a, Scalar b, Scalar seed, Scalar offset) -> Tensor")
    _LIBRARY.impl(_name, functools.partial(_by_pytorch, _draw), "CompositeExplicitAutograd")


def admits(draw: Draw, like: torch.Tensor, a: float, b: float) -> bool:
    """False for what PyTorch refuses, warns of, or draws in another way."""
    exact = is_exact(draw, like.dtype, like.device)
    return exact and bool(runtime.load().admits_draw(draw, like.dtype, like.numel(), a, b))


def reserve(count: int, device: torch.device) -> tuple[int, int]:
    """The seed and the offset for a tensor of `count` elements, from the default generator."""
    return runtime.load().reserve_draw(count, device, None)


@functools.cache
def is_exact(draw: int | None, dtype: torch.dtype | None, device: torch.device) -> bool:
    """True once our kernel has given ATen's bits on this model of GPU. Without a `draw`, true if any may."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return False
    if draw is None or dtype not in DTYPES[Draw(draw)]:
        return draw is None
    name = f"drawing {Draw(draw).name.lower()} {dtype} numbers in kernels on {torch.cuda.get_device_name(device)}"
    return Feature(name, _prepare, functools.partial(_probe, Draw(draw), dtype, device)).why_off() is None


def _prepare() -> None:
    from ..frontends.eager.block import RECORDING

    if reason := RECORDING.check():
        raise BuildError(reason)


def _probe(draw: Draw, dtype: torch.dtype, device: torch.device) -> None:
    from ..frontends.eager.block import probe_apart

    properties = torch.cuda.get_device_properties(device)
    counts = (5, 70_001, 4 * properties.multi_processor_count * properties.max_threads_per_multi_processor + 1027)
    a, b = (3, 100) if draw is Draw.INTEGERS else (0.3, 1.7)

    def drawn() -> tuple[list[torch.Tensor], torch.Tensor]:
        generator = torch.Generator(device).manual_seed(2**63 + 1234)
        tensors = [draw.fill(torch.empty(count, dtype=dtype, device=device), a, b, generator) for count in counts]
        return tensors, generator.get_state()

    def probe(block: Any) -> None:
        runtime.load().trust_draws()
        with report.explain() as seen, block:
            got = drawn()
        if not seen.launches or seen.unfused_ops:
            raise AssertionError("the draws were not fused")
        torch.testing.assert_close(got, drawn(), rtol=0, atol=0)

    probe_apart(probe)
