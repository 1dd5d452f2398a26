"""The part of a report that says what to mend: work that was left unfused or ran early, and the line behind it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import reasons
from ..reasons import Reason
from .lines import Line

_MOST_NAMED_OPS = 3
_BYTES_PER_CALL = 20_000  # what can be moved in the time that one call takes
_ABOUT_A_VALUE = (reasons.FORCED_ALONE.remedy, reasons.EARLY.remedy, reasons.KEEP_IN_A_TENSOR)


@dataclass
class _Finding:
    ops: Counter[str] = field(default_factory=Counter)
    size: int = 0
    recorded_at: dict[Line, None] = field(default_factory=dict)  # the ops' own lines, if another line forced them
    times: int = 0


class Fallback(NamedTuple):
    ops: str
    reason: Reason
    line: Line

    def __str__(self) -> str:
        return f"{self.ops}: {self.reason}" + f", at {self.line}" * bool(self.line.file)


class Findings:
    def __init__(self) -> None:
        self.unfused_ops = 0
        self.notes: dict[tuple[Reason, Line], None] = {}
        self.fallbacks: list[Fallback] = []  # of steps and maps that could not run once per shape
        self._found: defaultdict[tuple[Reason, Line], _Finding] = defaultdict(_Finding)

    def __bool__(self) -> bool:
        return bool(self._found or self.notes)

    def add_unfused(self, op: str, reason: Reason, site: Line, cause: Line, count: int, size: int) -> None:
        self.unfused_ops += count
        finding = self._found[(reasons.FORCED_ALONE, cause) if cause.file else (reason, site)]
        finding.ops[op] += count
        finding.size += size
        if cause.file:
            finding.recorded_at[site] = None

    def add_early(self, cause: Line, times: int, count: int, size: int) -> None:
        finding = self._found[reasons.EARLY, cause]
        finding.ops["fused ops"] += count
        finding.size += size
        finding.times += times

    def first_fallback(self) -> Fallback | None:
        """Why a call fell back, or else why the costliest ops were left to PyTorch."""
        unfused = (
            Fallback(", ".join(op for op, _ in finding.ops.most_common(_MOST_NAMED_OPS)), reason, line)
            for (reason, line), finding in self._by_cost()
            if not finding.times
        )
        return next(iter(self.fallbacks), None) or next(unfused, None)

    def lines(self, more_notes: Iterable[tuple[Reason, Line]]) -> Iterator[str]:
        for (reason, line), finding in self._by_cost():
            ops = ", ".join(f"{op} x{count}" for op, count in finding.ops.most_common())
            yield f"{'early' if finding.times else 'unfused'}: {ops}: {reason} ({finding.size:,} bytes)"
            is_forced = bool(finding.recorded_at or finding.times)
            if line.file:
                yield f"  {'forced by ' * is_forced}{line}"
            others = dict.fromkeys(str(site) for site in finding.recorded_at if site.file and site[:2] != line[:2])
            yield from (f"  recorded at {site}" for site in others)
            yield f"  change: {self._remedy(reason, line, is_forced)}"
        for reason, line in (*self.notes, *more_notes):
            yield f"note: {reason}"
            yield from [f"  {line}"] * bool(line.file)
            yield f"  change: {self._remedy(reason, line, False)}"

    def _by_cost(self) -> list[tuple[tuple[Reason, Line], _Finding]]:
        return sorted(self._found.items(), key=lambda item: -_cost(item[1]))

    def _remedy(self, reason: Reason, line: Line, is_forced: bool) -> str:
        """A reason's own remedy may not suit the line."""
        if reason == reasons.COLLECTIVE or (is_forced and (reasons.COLLECTIVE, line) in self._found):
            return reasons.MEND_THE_FALLBACK if self.fallbacks else reasons.COLLECTIVE.remedy
        if reason.remedy not in _ABOUT_A_VALUE:
            return reason.remedy
        if line.is_in_optimizer:
            return reasons.INSIDE_AN_OPTIMIZER if self.fallbacks else reasons.FUSE_THE_OPTIMIZER
        return reasons.DECIDE_IN_A_TENSOR if line.decides else reason.remedy


def _cost(finding: _Finding) -> int:
    """Early work is still fused, so it costs only its extra launches."""
    return _BYTES_PER_CALL * finding.times or _BYTES_PER_CALL * finding.ops.total() + finding.size
