"""Makes one optimizer's `step` run fused.

The wrapper goes on the class, as torch's own does, and passes other instances through. A method in the instance's
`__dict__` would make a cycle, and so keep the state alive until the collector runs.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from ... import reasons
from ...backends import streams_are_in_use
from ...compat import optim
from ...jit import runtime
from ..driver import PROMISED, PROMISED_STOCK, STOCK
from ..eager.block import new_block, why_off
from ..speculation import Failure
from ..vote import NO_VOTE, new_vote
from . import plain
from .independent import Stepper
from .stock import is_one_call_already, is_stock

# An observer is called in place of each step. It gets the optimizer, a function that makes the step from its positional
# and its keyword arguments, and those two. It gives the step's result.
Observer = Callable[[Optimizer, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

compiled_classes: weakref.WeakSet[type] = weakref.WeakSet()  # those whose wrapped step Dynamo has traced


@optim.run_while_tracing
def _note_compiled(kind: type) -> None:
    compiled_classes.add(kind)


class _Fusion:
    """How one optimizer is stepped. It holds no reference to the optimizer, which must be free to die."""

    def __init__(self, is_stock: bool) -> None:
        # The wrapper that fuses this optimizer's step. Those on its base classes pass it through.
        self.wrapper: optim.Step | None = None
        self.stepper = Stepper(STOCK if is_stock else PROMISED)
        self.is_once_per_shape = is_stock  # until the user passes `independent`
        self.observer: Observer | None = None

    def run(self, own: optim.Step, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step = functools.partial(self._run, own, optimizer)
        if not streams_are_in_use() or why_off():
            return plain.run_step(step, optimizer, args, kwargs)
        with runtime.load().StepRoom(optimizer.param_groups):
            return plain.run_step(step, optimizer, args, kwargs)

    def _run(self, own: optim.Step, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_once_per_shape or (self.stepper.policy is STOCK and _is_faster_in_a_block(optimizer)):
            with new_block():
                return own(optimizer, *args, **kwargs)
        if not optim.runs_hooks(own):
            return self.stepper.step(own, optimizer, *args, **kwargs)
        # Hooks must see the real optimizer, so torch's wrapper is taken off the step and put around the speculation.
        step = functools.partial(self.stepper.step, own.__wrapped__)  # type: ignore[attr-defined]
        return (optim.with_hooks(step) if optim.needs_wrapper(optimizer) else step)(optimizer, *args, **kwargs)


def _is_faster_in_a_block(optimizer: Optimizer) -> bool:
    """In the user's own block, pending work such as clipping shares one pass over memory with the step."""
    return is_one_call_already(optimizer) or bool((native := runtime.loaded()) and native.has_pending_work())


_identity = object.__hash__  # `id` of a shadow would drop its speculation
_fusions: dict[int, _Fusion] = {}  # by the optimizer's identity


def is_optimizer(target: object) -> bool:
    if isinstance(target, Optimizer):
        return True
    return not isinstance(target, type) and callable(getattr(target, "step", None)) and hasattr(target, "param_groups")


def fuse_step(optimizer: Any, independent: bool | None, observer: Observer | None = None) -> None:
    """Fuses the optimizer's step. A later call changes only the settings that are not None."""
    # A trainer's wrapper has no state of its own, so the promise is about the optimizer inside it.
    attributes = getattr(optimizer, "__dict__", {})
    inner = [] if "state" in attributes else [x for x in attributes.values() if isinstance(x, Optimizer)]
    for each in inner:
        fuse_step(each, independent)
    if not isinstance(optimizer, Optimizer) and not _can_wrap_on_class(type(optimizer)):
        only_delegates = "step" not in attributes and any(optimizer.step == each.step for each in inner)
        return None if only_delegates else _wrap_whatever_it_has(optimizer, bool(independent and not inner))
    if not (fusion := _fusions.get(_identity(optimizer))):
        fusion = _fusions[_identity(optimizer)] = _Fusion(is_stock(optimizer))
        weakref.finalize(optimizer, _fusions.pop, _identity(optimizer)).atexit = False
    _install(optimizer, fusion)
    fusion.observer = observer or fusion.observer
    if independent is not None:
        fusion.is_once_per_shape = independent and not inner
        if fusion.is_once_per_shape and fusion.stepper.policy is STOCK:
            fusion.stepper.policy = PROMISED_STOCK


def _can_wrap_on_class(kind: type) -> bool:
    has_method = inspect.isfunction(inspect.getattr_static(kind, "step", None))
    return has_method and kind.__dictoffset__ != 0 and kind.__weakrefoffset__ != 0


def _wrap_whatever_it_has(optimizer: Any, independent: bool) -> None:
    """Puts a block around the `step` of an object whose class cannot take our wrapper."""
    name = type(optimizer).__name__
    if independent:
        raise TypeError(f"fuse() takes `independent=True` only where `step` is an ordinary method, unlike in {name}")
    if getattr(optimizer.step, "func", None) is not plain.step_in_a_block:
        try:
            # A partial, unlike a closure, follows the optimizer through `deepcopy` and `pickle`.
            optimizer.step = functools.partial(plain.step_in_a_block, optimizer.step)
        except AttributeError:
            raise TypeError(f"fuse() cannot replace the step of a {name}; call `fuse(obj.step)()` instead") from None


def _install(optimizer: Optimizer, fusion: _Fusion) -> None:
    earlier = vars(optimizer).get("step")
    if getattr(earlier, "_fusion", None) is fusion:
        return
    if earlier is None or optim.only_tells_a_scheduler(earlier, type(optimizer).step):
        fusion.wrapper = _wrapper_on(next(base for base in type(optimizer).__mro__ if "step" in vars(base)))
        if earlier:  # a scheduler's wrapper would go on calling the unfused step, so ours takes over its job
            optim.mark_as_wrapped_by_scheduler(fusion.wrapper)
            del vars(optimizer)["step"]
    else:
        _wrap_on_instance(optimizer, fusion, earlier)


def _wrapper_on(owner: Any) -> optim.Step:
    """Wraps the `step` of this class, unless that has been done, and gives the wrapper."""
    own: optim.Step = vars(owner)["step"]
    if getattr(own, "_fusing_wrapper", None) is own:
        return own

    @functools.wraps(own)
    def step(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        optim.tell_scheduler_for(step, self)
        if torch.compiler.is_dynamo_compiling():
            _note_compiled(type(self))
            return own(self, *args, **kwargs)
        fusion = _fusions.get(_identity(self))
        if fusion is None or fusion.wrapper is not step:
            return own(self, *args, **kwargs)
        if fusion.observer:
            return fusion.observer(self, functools.partial(fusion.run, own, self), args, kwargs)
        return fusion.run(own, self, args, kwargs)

    step.__name__ = "step"  # a method is pickled by its name
    vars(step)["_fusing_wrapper"] = owner.step = step
    return step


def _wrap_on_instance(optimizer: Optimizer, fusion: _Fusion, earlier: Any) -> None:
    """Puts a block around a step that other code has set on the instance, and that may do anything."""

    # The wrapper must be a bound method, because a scheduler takes it apart and binds it again. A copy of the
    # optimizer may bring the wrapper along, and then steps plainly.
    @functools.wraps(getattr(earlier, "__func__", earlier))
    def step(self: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if self is not optimizer:
            return type(self).step(self, *args, **kwargs)
        # Unless the earlier step calls our wrapper on the class, nothing can act on the user's promise.
        is_promised = fusion.is_once_per_shape and fusion.stepper.policy.is_requested
        is_out_of_reach = is_promised and not fusion.wrapper and not torch.compiler.is_dynamo_compiling()
        if is_out_of_reach:
            PROMISED.note(Failure(reasons.WRAPPED_STEP), "the step ran on every parameter")
        with new_vote() if is_out_of_reach else NO_VOTE, new_block():
            return plain.run_step(earlier, optimizer, args, kwargs)

    step.__name__ = "step"
    vars(step)["_fusion"] = fusion
    vars(optimizer)["step"] = MethodType(step, optimizer)
