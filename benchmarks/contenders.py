"""The ways to run a loop that are compared, each on tensors of its own."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from loops import LOOPS, Tensors, make_step
from measure import Step
from workloads import Shapes

import foreach_backend as fb

OURS = ("compiled", "fuse()")
# Name: the form of the loop, and what wraps it.
CONTENDERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "loop": ("plain", lambda step: step),
    "foreach": ("foreach", lambda step: step),
    "fused=True": ("fused", lambda step: step),
    "Inductor": ("plain", partial(torch.compile, dynamic=False)),
    "Inductor C++ wrapper": ("plain", partial(torch.compile, dynamic=False, options={"cpp_wrapper": True})),
    "Inductor combo": ("plain", partial(torch.compile, dynamic=False, options={"combo_kernels": True})),
    "compiled": ("plain", partial(torch.compile, backend="foreach", dynamic=False)),
    "fuse()": ("plain", fb.fuse()),
}


def random_lists(count: int, shapes: Shapes, dtype: torch.dtype, device: str) -> list[Tensors]:
    torch.manual_seed(0)
    return [[torch.empty(shape, device=device).uniform_(0.5, 1.5).to(dtype) for shape in shapes] for _ in range(count)]


def prepare(contender: str, loop: str, lists: list[Tensors]) -> Step | None:
    form, wrap = CONTENDERS[contender]
    made = make_step(LOOPS[loop], form, lists)
    if made is None:
        return None
    function, arguments = made
    if isinstance(function, types.FunctionType):
        # Dynamo keeps compiled code per code object, and no contender should pay for another's guards.
        function = types.FunctionType(function.__code__.replace(), function.__globals__)
    return partial(wrap(function), *arguments)


def agrees(got: list[Tensors], want: list[Tensors]) -> bool:
    """Loose enough for peers that round and sum in their own way, and tight enough to catch a skipped update."""
    rtol = max(4 * torch.finfo(want[0][0].dtype).eps, 2e-4)
    return all(torch.allclose(a, b, rtol=rtol, atol=0) for xs, ys in zip(got, want) for a, b in zip(xs, ys))
