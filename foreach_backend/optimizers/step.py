"""Gives one optimizer a `step` of its own, which runs the old one in a block."""

from __future__ import annotations

import functools
import itertools
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from ..eager.block import block_at

_sites = itertools.count(1)


def fuse_step(optimizer: Optimizer) -> None:
    if getattr(vars(optimizer).get("step"), "fused_for", None) == id(optimizer):
        return
    earlier, site, owner = vars(optimizer).get("step"), next(_sites), id(optimizer)

    # A method, since a scheduler takes it apart and binds it again. A copy that brings it along steps plainly.
    @functools.wraps(getattr(optimizer.step, "__func__", optimizer.step))
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if self is not optimizer:
            return type(self).step(self, *args, **kwargs)
        with block_at(site):
            return earlier(*args, **kwargs) if earlier else type(self).step(self, *args, **kwargs)

    step.__name__ = "step"  # a method is pickled by its name
    vars(step)["fused_for"] = owner
    vars(optimizer)["step"] = MethodType(step, optimizer)
