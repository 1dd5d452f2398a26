"""A whole training step in one compiled function: with Inductor alone, and with this backend beside it."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from contenders import random_lists
from loops import Tensors, adamw
from measure import Step, seconds

LAYERS, WIDTH, BATCH = 24, 64, 32
CONTENDERS: dict[str, Callable[..., Any]] = {
    "eager": lambda step: step,
    "Inductor": partial(torch.compile, fullgraph=True),
    "ours, with Inductor for the rest": partial(
        torch.compile, backend="foreach", options={"rest": "inductor"}, fullgraph=True
    ),
}


def loss(ps: Tensors, x: torch.Tensor) -> torch.Tensor:
    for weight, bias in zip(ps[::2], ps[1::2]):
        x = x + torch.nn.functional.linear(x, weight, bias).tanh()
    return x.square().mean()


def train(ps: Tensors, ms: Tensors, vs: Tensors, x: torch.Tensor) -> None:
    adamw(ps, torch.func.grad(loss)(ps, x), ms, vs)


def prepare(contender: str, device: str) -> tuple[Step, Tensors]:
    ps, ms, vs = random_lists(3, [(WIDTH, WIDTH), (WIDTH,)] * LAYERS, torch.float32, device)
    for p in ps:
        p.sub_(1).div_(WIDTH)
    return partial(CONTENDERS[contender](train), ps, ms, vs, torch.randn(BATCH, WIDTH, device=device)), ps


def first_call(contender: str, device: str) -> float:
    """In a fresh process, with Inductor's cache empty."""
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        return float(subprocess.check_output([sys.executable, __file__, contender, device], env=os.environ | caches))


if __name__ == "__main__":
    with torch.no_grad():
        print(seconds(prepare(*sys.argv[1:])[0], sys.argv[2]))
