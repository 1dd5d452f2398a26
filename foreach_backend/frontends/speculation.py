"""A speculation is one run of the user's code on proxies, which can be undone. This file reads and undoes one.

It also says whether a speculation can begin now, and sets the runtime up for the first one.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch

from .. import reasons
from ..compat import aten, distributed
from ..diagnostics.lines import Line
from ..jit import runtime
from ..jit.features import Feature
from ..policy import Merging
from ..reasons import Reason
from ..watch import changes, facts, traps
from ..watch.changes import Change
from . import group_numbers, numbers, ranks
from .eager import block, overrides

if TYPE_CHECKING:
    from ..jit.native import Record, Recording

NO_HOLD = contextlib.nullcontext()


class DroppedSpeculation(BaseException):
    """Unwinds the user's code. It is no `Exception`, so that a retry loop or a fallback of theirs lets it through."""


class Failure(NamedTuple):
    """Why a call cannot run once per shape, and the user's line that is to blame, if there is one."""

    reason: Reason
    line: Line = Line()


class CannotSpeculate(Exception):
    """The call must run on every row. Whoever raises this has undone all that was recorded."""

    def __init__(self, failure: Failure | Reason) -> None:
        self.failure = Failure(failure) if isinstance(failure, Reason) else failure


@dataclass(slots=True)
class Speculation:
    """A run that has ended. What it has changed in Python's state and in counters stays changed until `undo`."""

    recording: Recording
    failure: Failure | None
    changes: Sequence[Change]

    @property
    def record(self) -> Record:
        """Only a speculation without a failure has a record."""
        record = self.recording.record
        assert record is not None
        return record

    def undo(self) -> None:
        self.recording.swap_counters()
        changes.undo(self.changes)

    def redo(self) -> None:
        self.recording.swap_counters()
        changes.redo(self.changes)

    def commit(self, agreement: object) -> Any:
        """Runs the record on all rows, and gives the result of the user's call. `vote.agree_on` gives the agreement."""
        return self.recording.commit(None, agreement)


def examine(recording: Recording) -> Speculation:
    """Reads what the runtime has found. Every recording passes through here.

    An error in the user's code is only a failure, because the plain run that follows raises it at the right row. A
    KeyboardInterrupt would not come again, so it is raised here, after the undo.
    """
    error = recording.take_error()
    made = Speculation(recording, None, ())
    if found := recording.changes:
        made.changes = tuple(changes.read(found))
        found.clear()  # `Shadow.has_escaped` would count the references in this list
    if isinstance(error, KeyboardInterrupt):
        try:
            made.undo()
            raise error
        finally:
            del error  # Its traceback holds this frame, which would make a cycle.
    if reason := recording.reason:
        made.failure = Failure(Reason(*reason), Line.at(*recording.site))
    elif error is not None:
        message = ""
        with contextlib.suppress(Exception):  # The message may hold a proxy, which cannot be printed.
            message = str(error).partition("\n")[0][:200]
        made.failure = Failure(reasons.RAISED.format(type(error).__name__, message))
    return made


def why_impossible() -> Failure | None:
    """Gives the reason why no speculation can begin now, if there is one. Otherwise the runtime is ready for one."""
    if reason := block.why_off() or SPECULATION.why_off():
        return Failure(reason)
    if not sys.modules.keys().isdisjoint(_unprepared):
        _prepare_for_imports()
    if aten.dynamo_is_watching():
        return Failure(reasons.IN_COMPILED_CODE)
    # Coverage tools and profilers trace too, but never stop.
    if (tracer := sys.gettrace()) and _is_a_debugger(getattr(tracer, "__self__", tracer)):
        return Failure(reasons.BREAKPOINT)
    return None


def _is_a_debugger(tracer: object) -> bool:
    """`pdb` and its kin derive from the standard library's `bdb`, and those of VS Code and PyCharm use `pydevd`."""
    return any(kind.__module__ == "bdb" or "pydevd" in kind.__module__ for kind in type(tracer).__mro__)


def holding_signals() -> contextlib.AbstractContextManager[Any]:
    """Makes signal handlers and Ctrl-C wait until the end of the `with`.

    A handler then never sees half a step, and an undo never takes back what a handler has written. Python runs
    handlers only on the main thread, so other threads have nothing to hold.
    """
    return runtime.load().SignalHold() if threading.get_ident() == _main_thread else NO_HOLD


def _note_main_thread() -> None:
    global _main_thread
    _main_thread = threading.get_ident()


_main_thread = threading.main_thread().ident
os.register_at_fork(after_in_child=_note_main_thread)


def fail(reason: Reason) -> NoReturn:
    """Drops the speculation that is running. If none is, the user's code has kept an object of an earlier one."""
    runtime.load().fail_speculation(reason)
    raise RuntimeError(f"foreach_backend: an object of a dropped recording was used later ({reason})")


def has_other_threads() -> bool:
    """True if another thread may run Python."""
    return len(sys._current_frames()) > 1


class Trap:
    """Takes the place of a value that the user's code must not use. Any use of a trap fails the speculation."""

    __slots__ = ("attribute", "reason")

    def __init__(self, reason: Reason, attribute: str | None = None) -> None:
        """`attribute` names the tensor attribute that the trap hides, so that a retry can make it part of each row."""
        object.__setattr__(self, "attribute", attribute)
        object.__setattr__(self, "reason", reason)

    def __getattribute__(self, *args: Any, **kwargs: Any) -> NoReturn:
        if (attribute := object.__getattribute__(self, "attribute")) is not None:
            runtime.load().want_attribute(attribute)
        fail(object.__getattribute__(self, "reason"))


# Python looks special methods up on the class, past `__getattribute__`. Most of them raise if they are missing, which
# fails the speculation too. These have a default, or are commonly tried inside a `try`.
for _name in "setattr bool eq ne hash repr str format len iter contains getitem setitem call".split():
    setattr(Trap, f"__{_name}__", Trap.__getattribute__)


class _AttributeTrap(str):
    """A key in a proxy's `__dict__`, for an attribute that the real tensor has and the row does not include.

    It has the hash of the attribute's name. So any lookup of that name calls `__eq__`, which fails the speculation.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return runtime.load().in_speculation() and bool(self.value)

    @property
    def value(self) -> Trap:
        return Trap(reasons.USES_ATTRIBUTE.format(self), str(self))


_unprepared = {"numpy.random", distributed.DTENSOR_MODULE}  # the program may import these after the first speculation


def _prepare_for_imports() -> None:
    native = runtime.load()
    modules = sys.modules
    if "numpy.random" in _unprepared and hasattr(modules.get("numpy.random"), "Generator"):
        for trap in traps.of_numpy(modules["numpy.random"]):
            native.add_trap(*trap)
        _unprepared.discard("numpy.random")
    if distributed.DTENSOR_MODULE in _unprepared and distributed.DTENSOR_MODULE in modules:
        if parts := distributed.dtensor_parts():
            native.prepare_dtensors(*parts)
            _unprepared.discard(distributed.DTENSOR_MODULE)


def _prepare() -> None:
    native = runtime.load()
    native.prepare_speculation(facts, DroppedSpeculation, _AttributeTrap, ranks)
    for power in facts.powers():
        native.add_power(*power)
    for trap in traps.of_python_and_torch():
        native.add_trap(*trap)
    native.prepare_numbers(numbers.LazyFloat, numbers.LazyInt, group_numbers.GroupNumber)
    for replacement in numbers.replacements():
        if isinstance(replacement[0], (type, types.BuiltinFunctionType)):  # a mock may have taken its place
            native.add_replacement(*replacement)
    native.allow_tensor_hash(torch.Tensor.__hash__.__code__)
    for trap in traps.of_properties():
        native.add_property_trap(*trap)
    os.register_at_fork(after_in_child=native.forget_other_threads)


def _probe() -> None:
    """Checks that the proxies, the traps and the watcher work on this build of torch."""
    overrides.require_building_blocks()
    native = runtime.load()

    def record(function: Callable[[torch.Tensor], Any], sizes: Sequence[int] = (2,)) -> Speculation:
        parameters = [torch.nn.Parameter(torch.ones(size, device="cpu")) for size in sizes]
        vars(parameters[0])["rate"] = 1
        rows = native.Rows([parameters], None, (), False, False)
        rows.sort(Merging.ALIKE, Merging.NONE, False, None, [])
        return examine(native.record_function(rows, function, {}))

    def probe() -> None:
        assert not (why := record(lambda p: p.detach().shape).failure), f"a tensor without values cannot be used: {why}"
        for use in (hash, lambda p: p.rate, lambda p: random.random(), lambda p: str(p.detach()[0].item())):
            assert record(use).failure, "a recording misses what it must notice"
        for read in (
            len,
            torch.numel,
            torch.Tensor.dim,
            lambda p: p.data.size(0),
            lambda p: (p.detach() * 2).view(-1, 1).stride(),
        ):
            assert record(read, (2, 4, 6)).failure, "a recording misses that a size is read"
        scaled = record(lambda p: torch.sub(x := p.detach(), x, alpha=float(x[0])) * x[1].item())
        assert not scaled.failure, f"a lazy number cannot be passed to an op: {scaled.failure}"
        # The watcher trusts the globals of this package. Code that is compiled from a string counts as the user's.
        assert record(eval("lambda p: seen.append(0)", {"seen": []})).changes, "a recording misses a change to a global"

    native.side_by_side([probe], 1)  # a new thread has none of the caller's modes


SPECULATION = Feature("running Python once per shape", _prepare, _probe)
