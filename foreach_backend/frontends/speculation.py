"""Speculations: recordings of a function on proxies, which can be dropped."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
import time
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from .. import reasons
from ..compat import aten, distributed
from ..diagnostics import report
from ..diagnostics.lines import Line
from ..jit import runtime
from ..jit.features import Feature
from ..reasons import Reason
from ..watch import changes, facts, traps
from ..watch.changes import Change
from . import numbers
from .eager import block, overrides

FIRST_TAGS = (distributed.PARAMETER_MARK,)  # the attributes of tensors that are part of a row from the start
NO_HOLD = contextlib.nullcontext()
_LONGEST_PAUSE = 0.2  # seconds


class DroppedSpeculation(BaseException):
    """Unwinds the user's code. It is no `Exception`, so that a retry loop or a fallback of theirs lets it through."""


class Failure(NamedTuple):
    reason: Reason
    line: Line = Line()

    def note(self, op: str | None, consequence: str) -> None:
        report.note_fallback(op, self.reason.after(f"{consequence}, since "), self.line)


class Speculation:
    """One recording. Until `undo`, what it has changed in Python's state stays changed."""

    failure: Failure | None = None
    changes: Sequence[Change] = ()

    def __init__(self, mapping: Any, record: Callable[..., Any], *arguments: Any) -> None:
        """An error of the user's is a failure too: running the code plainly raises it at the right place."""
        self.mapping = mapping
        self._start = time.perf_counter()
        try:
            findings = record(*arguments)
        except KeyboardInterrupt:
            self._read(mapping.findings())
            mapping.swap_kept_values()
            changes.undo(self.changes)
            raise
        except BaseException as error:
            self.failure = Failure(reasons.RAISED.format(type(error).__name__, str(error).partition("\n")[0][:200]))
            with contextlib.suppress(Exception):  # the error may come of a wrong guess; it has failed either way
                mapping.check_guards()
            findings = mapping.findings()
        if findings:
            self._read(findings)

    def _read(self, findings: Any) -> None:
        reason, line, found, codes = findings or (None, (), [], [])
        if reason:
            self.failure = Failure(Reason(*reason), Line.at(*line))
        self.changes = changes.read(found)
        if found and codes is not None and has_other_threads():
            self.changes = changes.by_this_thread(self.changes, codes)

    def undo(self, repeat: Callable[[], Speculation]) -> None:
        """Puts back what the recorded code has changed, and leaves in `changes` only that.

        Another thread may have written to a container meanwhile. A busy thread's writes go on while the code rests, and
        a single write does not recur when the code is repeated.
        """
        is_in_doubt = bool(self.changes) and has_other_threads()
        if is_in_doubt:
            time.sleep(min(2 * (time.perf_counter() - self._start), _LONGEST_PAUSE))
            self.changes = [x for x in self.changes if x.still_stands()]
        self.mapping.swap_kept_values()
        changes.undo(self.changes)
        if not is_in_doubt or not self.changes:
            return
        second = repeat()
        second.mapping.swap_kept_values()
        recurring = {x.recurs_as for x in self.changes} & {x.recurs_as for x in second.changes}
        changes.undo([x for x in second.changes if x.recurs_as in recurring])
        changes.redo([x for x in self.changes if x.recurs_as not in recurring])
        self.changes = [x for x in self.changes if x.recurs_as in recurring]

    def redo(self) -> None:
        self.mapping.swap_kept_values()
        changes.redo(self.changes)


def why_impossible() -> Failure | None:
    if reason := block.why_off() or SPECULATION.why_off():
        return Failure(reason)
    if not sys.modules.keys().isdisjoint(_unprepared):
        _prepare_for_imports()
    if aten.dynamo_is_watching():
        return Failure(reasons.IN_COMPILED_CODE)
    return None


def holding_signals() -> contextlib.AbstractContextManager[Any]:
    """Handlers, and Ctrl-C, wait until the end of the `with`. So they see whole steps, and their writes stay."""
    return runtime.loaded().SignalHold() if threading.get_ident() == _main_thread else NO_HOLD


def _note_main_thread() -> None:
    global _main_thread
    _main_thread = threading.get_ident()


_main_thread = threading.main_thread().ident
os.register_at_fork(after_in_child=_note_main_thread)


def fail(reason: Reason) -> NoReturn:
    runtime.loaded().fail_speculation(reason)
    raise RuntimeError(f"foreach_backend: an object of a dropped recording was used later ({reason})")


def has_other_threads() -> bool:
    """True if another thread may run Python."""
    return len(sys._current_frames()) > 1


class Trap:
    """Any use of it fails the speculation."""

    __slots__ = ("attribute", "reason")

    def __init__(self, reason: Reason, attribute: str | None = None) -> None:
        """With `attribute`, it stands for that attribute of a tensor, which the next speculation can take in."""
        object.__setattr__(self, "attribute", attribute)
        object.__setattr__(self, "reason", reason)

    def __getattribute__(self, *args: Any, **kwargs: Any) -> NoReturn:
        if (attribute := object.__getattribute__(self, "attribute")) is not None:
            runtime.loaded().want_attribute(attribute)
        fail(object.__getattribute__(self, "reason"))


# Operators that are missing raise, which fails the speculation too. These would have an answer.
for _name in "setattr bool eq ne hash repr str format len iter contains getitem setitem call".split():
    setattr(Trap, f"__{_name}__", Trap.__getattribute__)


class _AttributeTrap(str):
    """As a key of a proxy's `__dict__`, it has the hash of the real key, so a lookup has to compare with it."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return runtime.loaded().in_speculation() and bool(self.value)

    @property
    def value(self) -> Trap:
        return Trap(reasons.USES_ATTRIBUTE.format(self), str(self))


_unprepared = {"numpy.random", distributed.DTENSOR_MODULE}  # modules that a program may import later


def _prepare_for_imports() -> None:
    native, modules = runtime.loaded(), sys.modules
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
    native.prepare_speculation(facts, DroppedSpeculation, _AttributeTrap)
    for power in facts.powers():
        native.add_power(*power)
    for trap in traps.of_python_and_torch():
        native.add_trap(*trap)
    native.prepare_numbers(numbers.LazyFloat, numbers.LazyInt)
    for replacement in numbers.replacements():
        if isinstance(replacement[0], (type, types.BuiltinFunctionType)):  # not what a test helper has put there
            native.add_replacement(*replacement)
    native.allow_tensor_hash(torch.Tensor.__hash__.__code__)
    for trap in traps.of_properties():
        native.add_property_trap(*trap)
    os.register_at_fork(after_in_child=native.forget_other_threads)


def _probe() -> None:
    overrides.require_building_blocks()
    native = runtime.load()

    def record(function: Callable[[torch.Tensor], Any]) -> Speculation:
        parameter = torch.nn.Parameter(torch.ones(2, device="cpu"))
        vars(parameter)["rate"] = 1
        mapping = native.Mapping(native.Rows([[parameter]], None, (), False))
        return Speculation(mapping, mapping.record_function, function, {})

    def probe() -> None:
        assert not (why := record(lambda p: p.detach().shape).failure), f"a proxy cannot be used: {why}"
        for use in (hash, lambda p: p.rate, lambda p: random.random(), lambda p: str(p.detach()[0].item())):
            assert record(use).failure, "a speculation misses what it must notice"
        scaled = record(lambda p: torch.sub(x := p.detach(), x, alpha=float(x[0])) * x[1].item())
        assert not scaled.failure, f"a lazy number cannot be passed to an op: {scaled.failure}"
        # A function in a string belongs to no library.
        assert record(eval("lambda p: seen.append(0)", {"seen": []})).changes, (
            "a speculation misses a change to a global"
        )

    native.side_by_side([probe], 1)


SPECULATION = Feature("running Python once per shape", _prepare, _probe)
