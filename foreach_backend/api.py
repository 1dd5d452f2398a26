"""`fuse`, in each of its forms."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import torch

from .frontends.eager.block import Block, new_block
from .frontends.optimizer import fuse_step, is_optimizer
from .frontends.optimizer.everywhere import FusingAll

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_NOTHING: Any = object()


class _Steps(Protocol):
    @property
    def param_groups(self) -> Any: ...
    @property
    def step(self) -> Any: ...


Optimizer = TypeVar("Optimizer", bound=_Steps)


@overload
def fuse() -> Block: ...
@overload
def fuse(target: Optimizer, /, *, independent: bool | None = None) -> Optimizer: ...
@overload
def fuse(target: Callable[Parameters, Result], /) -> Callable[Parameters, Result]: ...
def fuse(target: Any = _NOTHING, /, *, independent: bool | None = None) -> Any:
    """Records elementwise calls, and runs them as fused kernels when the block ends or a value is needed.

    `fuse(optimizer)` makes each of its steps such a block, and returns it. It takes any object with `step` and
    `param_groups`. `fuse(function)` is a decorator, and `fuse()` a context manager or a decorator.

    `independent=True` promises that like parameters are treated alike, whatever their position or number. The step's
    Python then runs for one parameter of each shape. A step that is seen to break the promise runs as without it.
    The unmodified classes of `torch.optim` run in that way unless `independent=False`.
    """
    if target is not _NOTHING and not isinstance(target, FunctionType) and is_optimizer(target):
        fuse_step(target, independent)
        return target
    if independent:
        raise TypeError("fuse() takes `independent=True` only with an optimizer; for a function, use foreach_map()")
    if target is _NOTHING:
        return new_block()
    if not callable(target) or isinstance(target, (type, torch.nn.Module)):
        raise TypeError(
            f"fuse() takes an optimizer or a function, not an object of type {type(target).__name__}; "
            "to fuse one of its methods, write `obj.update = fuse(obj.update)`"
        )
    return new_block()(target)


def fuse_all(independent: bool | None = None) -> AbstractContextManager[None]:
    """Gives each `torch.optim.Optimizer` that is made from now on to `fuse`, on any thread.

    As a context manager it stops doing so at its end. The optimizers that it has fused stay fused.
    """
    if not (independent is None or isinstance(independent, bool)):
        raise TypeError(
            f"fuse_all() takes True, False or None, not a {type(independent).__name__}; did you mean fuse()?"
        )
    return FusingAll(independent)
