"""Holds the arguments of one call of `step`, so that the step can be begun several times."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ... import reasons
from ...compat import optim
from ...jit import runtime
from ..vote import Vote

# A value of one of these types cannot change, and refers to nothing that can.
ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, range))


class Call:
    """A closure cannot be undone. So it runs once, ahead of the step, and each run of the step is given its outcome."""

    closure: Any = None
    has_plain_arguments = True  # each is an atom or the closure
    has_run_closure = False
    loss: Any = None  # what the closure gave
    error: Exception | None = None  # what the closure raised, which the step may yet catch

    def __init__(
        self, step: optim.Step, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], vote: Vote | None
    ) -> None:
        self.step = step
        self.optimizer = optimizer
        self._args = args
        self._kwargs = kwargs
        if args or kwargs:
            given = (*args, *kwargs.values())
            self.closure = self._real_closure = next(filter(callable, given), None)
            self.has_plain_arguments = all(type(x) in ATOMS or x is self.closure for x in given)
            if vote and self.closure and self.has_plain_arguments:
                self._real_closure = vote.paused_in(self.closure)

    def run_closure(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self.loss = self._real_closure(*args, **kwargs)  # type: ignore[misc]
        except Exception as error:
            self.error = error
        self.has_run_closure = True

    def run(self, optimizer: Optimizer, closure: Callable[..., Any] | None = None) -> Any:
        """Makes the step on the real optimizer or on its shadow. A `closure` takes the place of the user's."""
        if self.closure is None:
            return self.step(optimizer, *self._args, **self._kwargs)
        is_first = True

        def replay(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            if not is_first:
                runtime.load().fail_speculation(reasons.REPEATS_CLOSURE)  # which does nothing in a plain block
                return self._real_closure(*args, **kwargs)  # type: ignore[misc]
            is_first = False
            if self.error is not None:
                raise self.error
            return self.loss

        chosen = closure or (replay if self.has_run_closure else self._real_closure)
        args = [chosen if x is self.closure else x for x in self._args]
        kwargs = {name: chosen if x is self.closure else x for name, x in self._kwargs.items()}
        return self.step(optimizer, *args, **kwargs)
