"""Runs a CUDA kernel on operands of our own, and compares all that it writes with what ATen computes on the CPU.

Each table has an entry point of its own, which is compiled by itself, so every case runs through both.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from ....ir.body import Body, Map
from ....jit import runtime
from . import philox, reference
from .bounds import Bounded
from .cases import cases_for
from .instructions import in_register
from .operands import Buffer, Operands


def run(native: Any, body: Body, device: torch.device, before_launch: Callable[[torch.Tensor], object]) -> None:
    """Raises AssertionError at a wrong value. `before_launch` is given the device's memory."""
    buffer = Buffer(body)
    cases = [buffer.add(case) for case in cases_for(body)]
    given = buffer.contents()
    memory = torch.stack([given, given]).to(device, non_blocking=True)
    small, large = ([case.members(body, half.data_ptr(), given.data_ptr()) for case in cases] for half in memory)
    before_launch(memory)
    for members in small:
        runtime.load().launch_trial(native, members, False, philox.THREADS)
    runtime.load().launch_trial(native, list(itertools.chain(*large)), True, philox.THREADS)
    results = dict(zip(("a small launch", "a large launch"), memory.cpu()))

    for case in cases:
        for at, wanted in _expected(body, case, given).items():
            for launch, result in results.items():
                _compare(case.placements[at].read(result), wanted, f"x{at} of {case.case.name} in {launch}")
                case.placements[at].copy(given, result)
    # Each result has been put back, so nothing else may differ.
    for launch, result in results.items():
        if not torch.equal(result, given):
            raise AssertionError(f"{launch} wrote outside its results")


def _expected(body: Body, operands: Operands, given: torch.Tensor) -> dict[int, Bounded]:
    placements = ((at, operands.placements[at]) for at in body.loaded)
    loads = {at: x.places if body.operands[at].map is Map.POSITION else x.read(given) for at, x in placements}
    return reference.evaluate(body, (operands.case.members, *operands.case.sizes), loads, operands.numbers)


def _compare(stored: torch.Tensor, wanted: Bounded, name: str) -> None:
    got = stored.to(in_register(stored.dtype))
    wrong = wanted.excludes(got).flatten().nonzero()
    if len(wrong):
        first = int(wrong[0])
        ours, theirs = (x.expand(got.shape).flatten()[first].item() for x in (got, wanted.value))
        raise AssertionError(f"{name} has wrong elements, {len(wrong)} in all: number {first} is {ours}, not {theirs}")
