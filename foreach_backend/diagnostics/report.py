"""`explain()`: what was fused, what was not, and why."""

from __future__ import annotations

import textwrap
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

from .. import reasons
from ..jit import runtime
from ..reasons import Reason
from ..watch.authors import LIBRARY_PREFIXES
from . import lines
from .findings import Fallback, Findings
from .lines import Line

_LOOP_OF_GRAPHS = 3  # a graph that runs this often in one report is taken for the body of a loop


class Unfused(NamedTuple):
    op: str
    reason: Reason
    file: str = ""
    line: int = 0
    size: int = 0  # the bytes of one call's operands


class Mention(Enum):
    """How a report tells of a call that fell back. `first_reason` knows of the call in any case."""

    COUNTED = 0  # as an unfused op
    NOTE = 1  # as a note, which counts nothing
    SILENT = 2


class Report:
    """What ran in an `explain()` block. It can be read inside the block too."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._launches: Counter[int] = Counter()  # these three by kernel
        self._tensors: Counter[int] = Counter()
        self._ops: Counter[int] = Counter()
        self._findings = Findings()
        self._seconds = dict.fromkeys(("recording", "planning", "building"), 0.0)
        self._built = 0
        self._owned = self._shared = 0  # the matrices that this rank worked on, of those that were dealt out
        self._graphs: Counter[tuple[object, Line]] = Counter()  # how often each ran

    @property
    def launches(self) -> int:
        """Fused kernel calls."""
        _collect()
        return self._launches.total()

    @property
    def fused_ops(self) -> int:
        """Tensor ops that those calls stood for. A foreach op counts once per tensor."""
        _collect()
        return self._ops.total()

    @property
    def unfused_ops(self) -> int:
        """Tensor computations left to PyTorch."""
        _collect()
        return self._findings.unfused_ops

    @property
    def kernels_built(self) -> int:
        """Kernels compiled, as opposed to found in a cache."""
        return self._built

    def __repr__(self) -> str:
        names = ("launches", "fused_ops", "unfused_ops", "kernels_built")
        return f"Report({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def __str__(self) -> str:
        text = [
            f"launches: {self.launches}, fused ops: {self.fused_ops}, "
            f"unfused ops: {self.unfused_ops}, kernels built: {self.kernels_built}",
            "time: " + ", ".join(f"{name} {seconds * 1000:.1f} ms" for name, seconds in self._seconds.items()),
            *[f"this rank owned {self._owned} of {self._shared} matrices"] * bool(self._shared),
            *self._findings.lines(self._notes()),
        ]
        for kernel, launches in self._launches.items():
            text.append(f"fused: launches {launches}, tensors {self._tensors[kernel]}, ops {self._ops[kernel]}")
            text += textwrap.wrap(_kernel_labels[kernel], 100, initial_indent="  ", subsequent_indent="    ")
        return "\n".join(text)

    def _notes(self) -> Iterator[tuple[Reason, Line]]:
        if not (self._launches or self._findings or self._graphs or self._seconds["recording"]):
            yield reasons.NOTHING_RAN, Line()
        for (_, line), times in self._graphs.most_common(1):
            if times >= _LOOP_OF_GRAPHS and self._tensors.total() <= self._launches.total():
                yield reasons.LAUNCH_PER_TENSOR.format(times), line


def has_fallen_back(report: Report) -> bool:
    return bool(report._findings.fallbacks)


def first_reason(report: Report) -> Reason | None:
    _collect()
    return first.reason if (first := report._findings.first_fallback()) else None


def first_fallback(report: Report) -> str:
    """Gives `first_reason` with its ops and its line, or nothing."""
    _collect()
    return str(report._findings.first_fallback() or "")


def has_noted(report: Report, reason: Reason) -> bool:
    _collect()
    return any(own == reason for own, _ in report._findings.notes)


_open: list[Report] = []
_kernel_labels: dict[int, str] = {}
_lock = threading.RLock()
_inner = threading.local()


@contextmanager
def explain() -> Iterator[Report]:
    """Gives a report on the compiled graphs and `fuse()` blocks that run inside."""
    report = Report()
    with _lock:
        _collect()
        _open.append(report)
        connect()
    try:
        yield report
    finally:
        with _lock:
            _collect()
            _open.remove(report)
            connect()


def connect() -> None:
    if native := runtime.loaded():
        native.listen(bool(_open))


def _name_the_libraries() -> None:
    runtime.load().set_library_folders(list(LIBRARY_PREFIXES), lines.OPTIMIZER_FOLDER)


runtime.on_load += (_name_the_libraries, connect)


def note_kernel(number: int, label: str, built: bool) -> None:
    _kernel_labels[number] = label
    for report in _audience(threading.get_ident()):
        report._built += built


def note_unfused(counts: Mapping[Unfused, int]) -> None:
    if _open:
        with _lock:
            for report in _audience(threading.get_ident()):
                for (op, reason, file, line, size), count in counts.items():
                    report._findings.add_unfused(op, reason, Line(file, line), Line(), count, count * size)


def note_fallback(op: str, reason: Reason, line: Line, mention: Mention = Mention.COUNTED) -> None:
    """`op` names the call that fell back. If `line` is empty, the user's innermost line is taken."""
    if _open:
        line = line if line.file else Line.current()
        with _lock:
            for report in _audience(threading.get_ident()):
                report._findings.fallbacks.append(Fallback(op, reason, line))
                if mention is Mention.COUNTED:
                    report._findings.add_unfused(op, reason, line, Line(), 1, 0)
                elif mention is Mention.NOTE:
                    report._findings.notes[reason, line] = None


def note(reason: Reason) -> None:
    for report in _audience(threading.get_ident()):
        report._findings.notes[reason, Line()] = None


def note_owned(owned: int, shared: int) -> None:
    for report in _audience(threading.get_ident()):
        report._owned += owned
        report._shared += shared


def note_graph(graph: object) -> None:
    if _open:
        with _lock:
            for report in _audience(threading.get_ident()):
                report._graphs[graph, Line.current()] += 1


@contextmanager
def timed(activity: str) -> Iterator[None]:
    """Adds the time inside to the open reports, less that of other such blocks inside."""
    if not _open:
        yield
        return
    start, before = time.perf_counter(), getattr(_inner, "seconds", 0.0)
    try:
        yield
    finally:
        whole = time.perf_counter() - start
        own, _inner.seconds = whole - (getattr(_inner, "seconds", 0.0) - before), before + whole
        for report in _audience(threading.get_ident()):
            report._seconds[activity] += own


def _audience(thread: int) -> list[Report]:
    """A thread with no report of its own, such as autograd's, works for whoever has one."""
    return [report for report in _open if report._thread == thread] or list(_open)


def _collect() -> None:
    native = runtime.loaded()
    with _lock:
        for event in native.drain_events() if native else ():
            for report in _audience(event.thread):
                if event.kind == "launch":
                    report._launches[event.kernel] += event.calls
                    report._tensors[event.kernel] += event.tensors
                    report._ops[event.kernel] += event.ops
                elif event.kind == "unfused" and not event.op:  # code ran whose ops cannot be counted
                    report._findings.notes[Reason(*event.reason), Line.at(*event.site)] = None
                elif event.kind == "unfused":
                    where = Line.at(*event.site), Line.at(*event.cause)
                    report._findings.add_unfused(event.op, Reason(*event.reason), *where, event.ops, event.bytes)
                elif event.kind == "early":
                    report._findings.add_early(Line.at(*event.cause), event.calls, event.ops, event.bytes)
                else:
                    report._seconds["recording"] += event.nanoseconds / 1e9
