"""Gives one optimizer a `step` of its own, which runs the old one fused."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from ..eager.block import new_block
from ..mapping.trials import Failure
from ..private import optim
from .independent import Call, Stepper


class _FusedStep:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.independent = False
        self._earlier = vars(optimizer).get("step")
        self._stepper = Stepper()
        self._with_hooks = optim.with_hooks(self._inside_hooks)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        optimizer, earlier = self.optimizer, self._earlier
        own = type(optimizer).step
        if self.independent and not torch.compiler.is_dynamo_compiling():
            if earlier is None or optim.only_tells_a_scheduler(earlier, own):
                if earlier:
                    optim.tell_scheduler(optimizer)
                if optim.runs_hooks(own):
                    step = self._with_hooks if optim.needs_wrapper(optimizer) else self._inside_hooks
                    return step(optimizer, *args, **kwargs)
                return self._stepper.step(Call(own, optimizer, args, kwargs))
            Failure("other code has wrapped its step").note("independent=True", "the step ran on every parameter")
        with new_block():
            return earlier(*args, **kwargs) if earlier else own(optimizer, *args, **kwargs)

    def _inside_hooks(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        bare = type(optimizer).step.__wrapped__  # type: ignore[attr-defined]
        return self._stepper.step(Call(bare, optimizer, args, kwargs))


def fuse_step(optimizer: Optimizer, independent: bool | None) -> None:
    fused = getattr(vars(optimizer).get("step"), "fused", None)
    if fused is None or fused.optimizer is not optimizer:
        fused = _install(optimizer)
    if independent is None:
        return
    # A trainer's wrapper has no state of its own. The promise is about the optimizer inside.
    inner = [] if "state" in vars(optimizer) else [x for x in vars(optimizer).values() if isinstance(x, Optimizer)]
    fused.independent = independent and not inner
    for each in inner:
        fuse_step(each, independent)


def _install(optimizer: Optimizer) -> _FusedStep:
    fused = _FusedStep(optimizer)

    # A method, since a scheduler takes it apart and binds it again. A copy that brings it along steps plainly.
    @functools.wraps(getattr(optimizer.step, "__func__", optimizer.step))
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return fused.run(args, kwargs) if self is optimizer else type(self).step(self, *args, **kwargs)

    step.__name__ = "step"  # a method is pickled by its name
    vars(step)["fused"] = fused
    vars(optimizer)["step"] = MethodType(step, optimizer)
    return fused
