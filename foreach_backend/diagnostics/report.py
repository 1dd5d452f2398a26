"""`explain()`: what was fused, what was not, and why."""

from __future__ import annotations

import textwrap
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from ..jit import runtime
from ..reasons import Reason
from .findings import Findings, Line


class Unfused(NamedTuple):
    op: str
    reason: Reason
    file: str = ""
    line: int = 0
    size: int = 0  # the bytes of one call's operands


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
        lines = [
            f"launches: {self.launches}, fused ops: {self.fused_ops}, "
            f"unfused ops: {self.unfused_ops}, kernels built: {self.kernels_built}",
            "time: " + ", ".join(f"{name} {seconds * 1000:.1f} ms" for name, seconds in self._seconds.items()),
            *self._findings.lines(),
        ]
        for kernel, launches in self._launches.items():
            lines.append(f"fused: launches {launches}, tensors {self._tensors[kernel]}, ops {self._ops[kernel]}")
            lines += textwrap.wrap(_kernel_labels[kernel], 100, initial_indent="  ", subsequent_indent="    ")
        return "\n".join(lines)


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


runtime.on_load.append(connect)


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
                elif event.kind == "unfused":
                    lines = Line(*event.site), Line(*event.cause)
                    report._findings.add_unfused(event.op, Reason(*event.reason), *lines, event.ops, event.bytes)
                elif event.kind == "early":
                    report._findings.add_early(Line(*event.cause), event.calls, event.ops, event.bytes)
                else:
                    report._seconds["recording"] += event.nanoseconds / 1e9
