"""Makes the closure and the hooks of a fused step run as plain PyTorch.

A closure is the user's whole model, and a hook can be anything, so neither belongs in the step's block.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...compat import optim
from ...jit import runtime
from ..eager.block import new_block, plain_block

_NOTHING_TO_DO = contextlib.nullcontext()
_OTHER_PROTOCOLS = ("__enter__", "__iter__", "__len__", "__getitem__")


class Plain:
    """Wraps a callable so that nothing in it is recorded. A step may use its attributes too, so those pass through."""

    __slots__ = ("__call", "__weakref__", "__wrapped__")
    __wrapped__: Any

    def __init__(self, function: Callable[..., Any], call: Callable[..., Any] | None = None) -> None:
        """`call` is called in place of the function, if it is given."""
        object.__setattr__(self, "__wrapped__", function)
        object.__setattr__(self, "_Plain__call", function if call is None else call)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        native = None if torch.compiler.is_dynamo_compiling() else runtime.loaded()
        # In a speculation, an inner step's closure only replays the outer step's, so there is nothing to switch off.
        with plain_block() if native and native.is_recording() and not native.in_speculation() else _NOTHING_TO_DO:
            return self.__call(*args, **kwargs)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance` takes this for the callable
        return self.__wrapped__.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """A step may keep its closure, and a copy of the optimizer then gets the callable itself."""
        return operator.getitem, ((self.__wrapped__,), 0)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def run_step(step: Callable[..., Any], optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives `step(*args, **kwargs)`. Any closure among the arguments, and the optimizer's hooks, run plainly."""
    if torch.compiler.is_dynamo_compiling():
        return step(*args, **kwargs)
    if args or kwargs:
        args = tuple(map(_plain_if_closure, args))
        kwargs = {name: _plain_if_closure(x) for name, x in kwargs.items()}
    if not (tables := optim.step_hooks(optimizer)):
        return step(*args, **kwargs)
    with _plain_hooks(tables):
        return step(*args, **kwargs)


def step_in_a_block(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with new_block():
        return run_step(step, getattr(step, "__self__", None), args, kwargs)


def is_closure(argument: Any) -> bool:
    """False for a model, a class, a context manager or a container, since a step does more than call those."""
    kind = type(argument)
    is_more = issubclass(kind, (Plain, type, torch.nn.Module)) or any(hasattr(kind, name) for name in _OTHER_PROTOCOLS)
    return callable(argument) and not is_more


def _plain_if_closure(argument: Any) -> Any:
    return Plain(argument) if is_closure(argument) else argument


@contextlib.contextmanager
def _plain_hooks(tables: list[dict[int, Any]]) -> Iterator[None]:
    """Wraps each hook in its table, because torch may call it from anywhere in the step, such as a base class's."""
    own = [(table, key, Plain(x)) for table in tables for key, x in list(table.items()) if type(x) is not Plain]
    try:
        for table, key, hook in own:
            table[key] = hook
        yield
    finally:
        for table, key, hook in own:
            if table.get(key) is hook:  # unless it has removed itself
                table[key] = hook.__wrapped__
