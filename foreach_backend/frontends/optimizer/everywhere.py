"""Fuses each optimizer as it is made, for `fuse_all` and for `python -m foreach_backend run`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .step import Observer, fuse_step


class FusingAll:
    """It is in force from when it is made. As a context manager it ends with the `with`."""

    def __init__(self, independent: bool | None, observer_for: Callable[[Optimizer], Observer] | None = None) -> None:
        self.independent = independent
        self.observer_for = observer_for
        _watch_new_optimizers()
        _in_force.append(self)

    def __enter__(self) -> None:
        if self not in _in_force:
            _in_force.append(self)

    def __exit__(self, *exception: object) -> None:
        _in_force.remove(self)


_in_force: list[FusingAll] = []  # where they disagree, the last one decides


def _fuse(optimizer: Optimizer) -> None:
    for each in tuple(_in_force):
        fuse_step(optimizer, each.independent, each.observer_for(optimizer) if each.observer_for else None)


@functools.cache
def _watch_new_optimizers() -> None:
    """The wrappers stay for good, since other code may wrap them in turn."""
    construct, restore = Optimizer.__init__, Optimizer.__setstate__

    @functools.wraps(construct)
    def constructed(self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        _fuse(self)

    @functools.wraps(restore)
    def restored(self: Optimizer, state: dict[str, Any]) -> None:
        is_new = "param_groups" not in vars(self)  # `load_state_dict` calls this too
        restore(self, state)
        if is_new:
            _fuse(self)

    Optimizer.__init__, Optimizer.__setstate__ = constructed, restored  # type: ignore[method-assign,assignment]
