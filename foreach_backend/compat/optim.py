"""How `torch.optim` wraps a step: once to run hooks, and once more for a scheduler."""

from __future__ import annotations

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Step = Callable[..., Any]

STEP_HOOKS = frozenset(("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"))

# No attribute of these types is an inner optimizer.
PLAIN_TYPES = frozenset((type(None), bool, int, float, str, tuple, list, dict, defaultdict, OrderedDict))

_STEP_CODE = Optimizer._optimizer_step_code
_WRAPPER_CODE = Optimizer.profile_hook_step(lambda: None).__code__


def runs_hooks(step: Step) -> bool:
    return getattr(step, "__code__", None) is _WRAPPER_CODE


def with_hooks(step: Step) -> Step:
    return Optimizer.profile_hook_step(step)


def has_global_hooks() -> bool:
    return bool(_global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def step_hooks(optimizer: object) -> list[dict[int, Any]]:
    """The tables with hooks that a step may run: the global ones, its own, and those of inner optimizers."""
    tables: list[Any] = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    for each in (holders := [optimizer]):
        attributes = getattr(each, "__dict__", {})
        tables += map(attributes.get, STEP_HOOKS)
        if not PLAIN_TYPES.issuperset(map(type, attributes.values())):
            holders += (x for x in attributes.values() if issubclass(type(x), Optimizer) and x not in holders)
    return list(filter(None, tables))


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    tables: tuple[Any, ...] = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    hooks = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, own in zip(tables, hooks):
            table.update(own)


def is_bound_to_its_optimizer(step: Any) -> bool:
    """True for a scheduler's wrapper and for ours, which would step the original from a copy."""
    return hasattr(step, "_wrapped_by_lr_sched") or hasattr(step, "_fusion")


def needs_wrapper(optimizer: Optimizer) -> bool:
    """False if it would run no hook and no profiler would see it."""
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    watched = torch.autograd._profiler_enabled() or type(optimizer)._optimizer_step_code is not _STEP_CODE
    return bool(hooks or watched or has_global_hooks())


def only_tells_a_scheduler(wrapper: Any, step: Step) -> bool:
    """True for a scheduler's wrapper around the class's `step`, or around what we have since wrapped there."""
    if getattr(wrapper, "__globals__", {}).get("__name__") != "torch.optim.lr_scheduler":
        return False
    return wrapper.__wrapped__ is step or (hasattr(step, "_fusing_wrapper") and wrapper.__wrapped__ is step.__wrapped__)  # type: ignore[attr-defined]


def mark_as_wrapped_by_scheduler(step: Step) -> None:
    """Schedulers then leave this step alone, and count on it to call `tell_scheduler_for`."""
    vars(step)["_wrapped_by_lr_sched"] = True


def tell_scheduler_for(step: Step, optimizer: Optimizer) -> None:
    if not hasattr(step, "_wrapped_by_lr_sched"):
        return
    if torch.compiler.is_dynamo_compiling():
        _tell_schedulers_of(type(optimizer))
    else:
        optimizer._opt_called = True  # type: ignore[attr-defined]


def run_while_tracing(function: Callable[[Any], None]) -> Callable[[Any], None]:
    """This is `torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_tracing
def _tell_schedulers_of(kind: Any) -> None:
    """Dynamo cannot set an optimizer's attribute, but runs this as it traces. The flag only turns a warning off."""
    kind._opt_called = True


def step_and_tell_scheduler(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    optimizer._opt_called = True  # type: ignore[attr-defined]
    return type(optimizer).step(optimizer, *args, **kwargs)
