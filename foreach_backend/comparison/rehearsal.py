"""Steps a copy of an optimizer plainly, to learn whether that leaves everything else as it was."""

from __future__ import annotations

import inspect
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..compat import aten, subclasses
from ..frontends import speculation
from ..jit import runtime
from ..watch import changes
from .copying import Copy


class Generators:
    """Puts the generators that it has been given back to their first state."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._saved: dict[object, tuple[Callable[[Any], object], Any]] = {}
        self.add(torch.default_generator)
        self._saved[random] = random.setstate, random.getstate()
        if numpy := sys.modules.get("numpy.random"):
            self._saved[numpy] = numpy.set_state, numpy.get_state()
        for device in devices - {torch.device("cpu")}:
            module = torch.get_device_module(device)
            self._saved[device] = (lambda x, m=module, d=device: m.set_rng_state(x, d)), module.get_rng_state(device)  # type: ignore[misc]

    def add(self, value: Any) -> None:
        """Takes any object."""
        kind, numpy = type(value), sys.modules.get("numpy.random")
        if issubclass(kind, torch.Generator) or (numpy and issubclass(kind, numpy.RandomState)):
            self._saved.setdefault(id(value), (value.set_state, value.get_state()))
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self._saved.setdefault(id(value), (value.setstate, value.getstate()))
        elif numpy and issubclass(kind, numpy.Generator):
            bits = value.bit_generator
            self._saved.setdefault(id(value), (lambda state: setattr(bits, "state", state), bits.state))

    def restore(self) -> None:
        for put_back, state in reversed(self._saved.values()):
            put_back(state)


class _WriteBarrier(aten.DispatchMode):
    """Stops the step before it writes a tensor that is neither the copy's nor new."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.has_stopped = False
        self.epsilon = 0.0  # of the coarsest dtype that was computed in
        self._own = set(_storage_keys(tensors))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments, kwargs = aten.schema(op).arguments, kwargs or {}
        given = dict(zip((x.name for x in arguments), args)) | kwargs
        if not self._own.issuperset(_storage_keys([given.get(x.name) for x in arguments if _is_written(x)])):
            self.has_stopped = True
            raise speculation.DroppedSpeculation
        result = op(*args, **kwargs)
        # `torch.tensor` makes its result out of the mode's sight.
        operands = () if op is torch.ops.aten.lift_fresh.default else set(_storage_keys(given))
        self._own.update(key for key in _storage_keys(result) if key not in operands)
        for x in aten.leaves_of(result):
            if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()) and x.dim():
                self.epsilon = max(self.epsilon, torch.finfo(x.dtype).eps)
        return result


def _is_written(argument: torch.Argument) -> bool:
    return argument.is_write or argument.name.startswith("running_")  # a batch norm does not declare those


class _Bindings:
    """`x.data = ...` and `x.grad = ...` are no ops, so the tensors outside are looked at before and after."""

    def __init__(self) -> None:
        self._seen: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []

    def add(self, value: Any) -> None:
        if issubclass(type(value), torch.Tensor) and value.is_leaf:
            self._seen.append((value, value.data, value.grad))

    def restore(self) -> bool:
        """True if that was needed."""
        changed = False
        for tensor, data, grad in self._seen:
            if type(data) is torch.Tensor and data.layout is torch.strided and _view_of(tensor) != _view_of(data):
                tensor.data, changed = data, True
            if tensor.grad is not grad:
                tensor.grad, changed = grad, True
        return changed


def _view_of(x: torch.Tensor) -> tuple[Any, ...]:
    return aten.storage_key(x), x.storage_offset(), x.shape, x.stride(), x.dtype


def _storage_keys(values: Any) -> Iterator[int]:
    for x in aten.leaves_of(values):
        for part in subclasses.plain_parts(x) if isinstance(x, torch.Tensor) else ():
            yield aten.storage_key(part) if part.layout is torch.strided else id(part)


def rehearse(copy: Copy, steps: int, generators: Generators) -> float:
    """Gives the epsilon of the coarsest dtype that the steps compute in. Raises ValueError, with nothing changed."""
    errors: list[BaseException] = []
    name, barrier, step = type(copy.optimizer).__name__, _WriteBarrier(copy.tensors), copy.optimizer.step
    try:
        inspect.signature(step).bind()
    except TypeError:
        raise ValueError(f"compare() calls `step()` without arguments, and that of {name} needs some") from None

    def run() -> None:
        try:
            for _ in range(steps):
                copy.give_gradients(nudges=True)
                generators.restore()
                step()
        except BaseException as error:  # the changes must be undone first
            errors.append(error)

    def see(value: Any) -> None:
        generators.add(value)
        bindings.add(value)

    bindings = _Bindings()
    roots = [*copy.shared, getattr(step, "__func__", step)]
    with speculation.holding_signals():
        with barrier:
            stopped_by, found = runtime.load().run_watched(run, roots, see)
        writes = bindings.restore() or barrier.has_stopped
        changes.undo(changed := changes.read(found))
    if changed or writes:
        what = "writes a tensor" if writes else f"changes {changed[0]}"
        raise ValueError(f"compare() cannot step copies of {name}: its step {what} outside the optimizer")
    if stopped_by:
        raise ValueError(
            f"compare() cannot tell what the step of {name} changes outside the optimizer: {stopped_by[0]}"
        )
    if errors:
        raise errors[0]
    return barrier.epsilon
