"""The draws of csrc/kernel/cuda/philox.h in integer ops. The probe of the random ops ties them to ATen's own."""

from __future__ import annotations

import math

import torch

from ....ir.opcodes import Distribution
from .bounds import Bounded

THREADS = 256  # of the grid that a check draws on, which is the smallest that ATen has
_WORD = 0xFFFFFFFF
# A GPU's quick sine and cosine have an absolute error, of about 2^-21 within half a turn.
_SINE_ERROR = 2**-17


def draw(distribution: Distribution, seed: torch.Tensor, offset: torch.Tensor, position: torch.Tensor) -> Bounded:
    passes = position // THREADS
    counter = (offset >> 2 & 2**62 - 1) + passes // 4
    block = _philox([counter & _WORD, counter >> 32 & _WORD, position % THREADS, torch.zeros_like(counter)], seed)

    def bits(of_pass: torch.Tensor) -> torch.Tensor:
        return block.gather(0, (of_pass % 4).expand(block[:1].shape))[0]

    if distribution is Distribution.BITS:
        return Bounded(bits(passes).int())
    if distribution is Distribution.UNIFORM:
        return Bounded(_to_unit(bits(passes)))
    radius = (-2 * _to_unit(bits(passes & 2)).double().log()).sqrt()
    angle = 2 * math.pi * _to_unit(bits(passes | 1)).double()
    normal = radius * torch.where(passes % 2 == 1, angle.cos(), angle.sin())
    return Bounded(normal.float()).widened(radius * _SINE_ERROR)


def _philox(words: list[torch.Tensor], seed: torch.Tensor) -> torch.Tensor:
    for turn in range(10):
        low, high = (seed & _WORD) + turn * 0x9E3779B9, (seed >> 32) + turn * 0xBB67AE85
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [x & _WORD for x in (second >> 32 ^ words[1] ^ low, second, first >> 32 ^ words[3] ^ high, first)]
    return torch.stack(torch.broadcast_tensors(*words))


def _to_unit(bits: torch.Tensor) -> torch.Tensor:
    return (bits.float().double() * 2**-32 + 2**-33).float()
