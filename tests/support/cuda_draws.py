"""A model of the random numbers that ATen's grid draws on CUDA, and a generator from which the double draws them."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from foreach_backend.backends import random_ops
from foreach_backend.jit import runtime
from foreach_backend.ops.random import RandomOp

from . import cuda_double

SEED, GRID = 2**63 + 1234, 1024  # the double has two multiprocessors of 512 threads


def philox(counter, key):
    mask = np.uint64(0xFFFFFFFF)
    words, key = [np.asarray(word, np.uint64) for word in counter], list(key)
    for _ in range(10):
        low, high = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        words = [
            high >> 32 ^ words[1] ^ np.uint64(key[0]),
            high & mask,
            low >> 32 ^ words[3] ^ np.uint64(key[1]),
            low & mask,
        ]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return np.stack(np.broadcast_arrays(*words))


class Model:
    def __init__(self):
        self.offset = 0

    def draw(self, draw, count, a, b):
        threads, elements = min(GRID, -(-count // 256) * 256), np.arange(count)
        passes = elements // threads
        words = philox([self.offset // 4 + passes // 4, 0, elements % threads, 0], [SEED % 2**32, SEED >> 32])
        self.offset += 4 * -(-count // (4 * threads))
        bits = lambda lane: torch.from_numpy(words[lane % 4, elements].astype(np.int64))
        unit = lambda lane: (bits(lane).float().double() * 2**-32 + 2**-33).float().double()
        if draw is RandomOp.NORMAL:
            angle = 2 * torch.pi * unit(passes | 1)
            turn = torch.where(torch.from_numpy(passes % 2 == 1), angle.cos(), angle.sin())
            return ((-2 * unit(passes & 2).log()).sqrt() * turn * b + a).float()
        if draw is RandomOp.UNIFORM:
            return (unit(passes) * (b - a) + a).float()
        return (unit(passes).float() < a if draw is RandomOp.BERNOULLI else bits(passes) % (b - a) + a).float()


@contextmanager
def drawing_as_on_cuda(double):
    """The generator that CPU tensors now draw from as CUDA's would."""
    generator, native = cuda_double.generator(SEED), runtime.load()

    def reserve(count, device):
        return native.reserve_random(count, device, generator)

    native.forget_random_probes()
    with (
        mock.patch.multiple(random_ops, is_exact=lambda *_: True, reserve=reserve),
        mock.patch.object(native, "is_capturing", lambda device: bool(double.capturing)),
    ):
        yield generator
    native.forget_random_probes()
