"""Trials: recordings of a function on stand-ins, which can be dropped."""

from __future__ import annotations

import builtins
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from .. import report
from ..eager import block
from ..features import Feature
from ..jit import runtime
from ..private import aten

_RANDOM = "it draws random numbers"


class Failure(NamedTuple):
    reason: str
    file: str = ""
    line: int = 0

    def note(self, op: str, consequence: str) -> None:
        report.note_unfused({report.Unfused(op, f"{consequence}, since {self.reason}", self.file, self.line): 1})


def why_no_trial() -> Failure | None:
    if reason := block.why_off() or TRIALS.why_off():
        return Failure(reason)
    if aten.dynamo_is_watching():
        return Failure("it was called from a compiled function")
    # Comparing records may wait for the device, and a captured graph runs no Python in any case.
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return Failure("a CUDA graph is being captured")
    return None


def record(mapping: Any, body: Callable[[list[tuple[Any, ...]]], list[Any]]) -> Failure | None:
    """An error of the user's is a failure too: running the code plainly raises it at the right place."""
    _watch_numpy()
    spare_normal, raised = _shared_random.gauss_next, None
    try:
        mapping.record(body)
    except Exception as error:
        raised = Failure(f"it raised {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}")
    if failure := mapping.failure():
        raised = Failure(failure[0], *failure[1])
    # `gauss` draws two at a time, and NumPy loads its generators when they are first named.
    if _shared_random.gauss_next is not spare_normal or _watch_numpy():
        _shared_random.gauss_next = spare_normal
        return Failure(_RANDOM)
    return raised


def fail(reason: str) -> NoReturn:
    runtime.loaded().fail_trial(reason)
    raise RuntimeError(f"foreach_backend: an object of a dropped recording was used later ({reason})")


class _AttributeTrap(str):
    """As a key of a stand-in's `__dict__`, it has the hash of the real key, so a lookup has to compare with it."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        runtime.loaded().fail_trial(f"it uses the attribute `{self}` that is set on a row's tensor")
        return False


_shared_random: Any = random.gauss.__self__  # type: ignore[attr-defined]
_watched_modules: set[str] = set()


def _native_methods(*classes: type) -> Iterator[Any]:
    for owner in classes:
        for name, value in vars(owner).items():
            if not name.startswith("_") and type(value).__name__ in ("method_descriptor", "cython_function_or_method"):
                yield value


def _watch_numpy() -> bool:
    """True if it was not watched until now."""
    if _watched_modules or not hasattr(module := sys.modules.get("numpy.random"), "Generator"):
        return False
    assert module is not None
    for method in _native_methods(module.RandomState, module.Generator, module.BitGenerator):
        runtime.loaded().add_tripwire(method, _RANDOM, False)
    _watched_modules.add(module.__name__)
    return True


def _prepare() -> None:
    native = runtime.load()
    native.set_attribute_trap(_AttributeTrap)
    native.add_tripwire(builtins.id, "it hashes a row's tensor, or takes its `id`", True)
    for function in (*_native_methods(random.Random.__mro__[1]), os.urandom):
        native.add_tripwire(function, _RANDOM, False)
    for function in (torch.Generator.manual_seed, torch.Generator.seed):
        native.add_tripwire(function, "it seeds a generator", False)
    for name, descriptor in aten.tensor_properties().items():
        native.add_property_tripwire(descriptor, f"it uses `{name}`", name.lstrip("_") == "grad")
    # A stand-in does not lie where its row's tensor does.
    for name in ("storage_offset", "as_strided", "as_strided_", "as_strided_scatter", "as_strided_copy", "is_set_to"):
        for function in filter(None, (aten.native_function(name, method) for method in (True, False))):
            native.add_tripwire(function, f"it calls `{name}`", False)


def _probe() -> None:
    native = runtime.load()

    def failure(function: Callable[[torch.Tensor], Any]) -> Failure | None:
        parameter = torch.nn.Parameter(torch.ones(2, device="cpu"))
        vars(parameter)["rate"] = 1
        mapping = native.Mapping(native.Rows([[parameter]], None, [], False), False)
        return record(mapping, lambda rows: [function(*row) for row in rows])

    def probe() -> None:
        assert not (why := failure(lambda p: p.detach().shape)), f"a stand-in cannot be used: {why}"
        for use in (hash, lambda p: p.rate, lambda p: random.random(), lambda p: p.detach()[0].item()):
            assert failure(use), "a trial misses what it must notice"

    native.side_by_side([probe], 1)


TRIALS = Feature("running Python once per shape", _prepare, _probe)
