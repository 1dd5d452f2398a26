"""`explain()`: what was fused, what was not, and why."""

from __future__ import annotations

import linecache
import textwrap
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from .jit import runtime


class Unfused(NamedTuple):
    op: str
    reason: str
    file: str = ""
    line: int = 0


class Report:
    """What ran in an `explain()` block. It can be read inside the block too."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._launches: Counter[int] = Counter()  # these three by kernel
        self._tensors: Counter[int] = Counter()
        self._ops: Counter[int] = Counter()
        self._unfused: Counter[Unfused] = Counter()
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
        return self._unfused.total()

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
            f"unfused ops: {self.unfused_ops}, kernels built: {self.kernels_built}"
        ]
        for kernel, launches in self._launches.items():
            lines.append(f"fused: launches {launches}, tensors {self._tensors[kernel]}, ops {self._ops[kernel]}")
            lines += textwrap.wrap(_kernel_labels[kernel], 100, initial_indent="  ", subsequent_indent="    ")
        for (op, reason, file, line), count in self._unfused.most_common():
            lines.append(f"unfused: {op} x{count}: {reason}")
            if file:
                lines.append(f"  {file}:{line}: {linecache.getline(file, line).strip()}")
        return "\n".join(lines)


_open: list[Report] = []
_kernel_labels: dict[int, str] = {}
_lock = threading.RLock()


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
                report._unfused.update(counts)


def _audience(thread: int) -> list[Report]:
    """A thread with no report of its own, such as autograd's, works for whoever has one."""
    return [report for report in _open if report._thread == thread] or list(_open)


def _collect() -> None:
    native = runtime.loaded()
    with _lock:
        for thread, kernel, op, reason, code, line, calls, tensors, ops in native.drain_events() if native else ():
            for report in _audience(thread):
                if kernel < 0:
                    report._unfused[Unfused(op, reason, code.co_filename if code else "", line)] += ops
                else:
                    report._launches[kernel] += calls
                    report._tensors[kernel] += tensors
                    report._ops[kernel] += ops
