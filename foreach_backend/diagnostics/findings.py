"""The part of a report that says what to mend: work that was left unfused or ran early, and the line behind it."""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .. import reasons
from ..reasons import Reason

_BYTES_PER_CALL = 20_000  # what can be moved in the time that one call takes


class Line(NamedTuple):
    file: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {linecache.getline(self.file, self.number).strip()}"


@dataclass
class _Finding:
    ops: Counter[str] = field(default_factory=Counter)
    size: int = 0
    recorded_at: dict[Line, None] = field(default_factory=dict)  # the ops' own lines, if another line forced them
    times: int = 0


class Findings:
    def __init__(self) -> None:
        self.unfused_ops = 0
        self._found: defaultdict[tuple[Reason, Line], _Finding] = defaultdict(_Finding)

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

    def lines(self) -> Iterator[str]:
        for (reason, line), finding in sorted(self._found.items(), key=lambda item: -_cost(item[1])):
            ops = ", ".join(f"{op} x{count}" for op, count in finding.ops.most_common())
            yield f"{'early' if finding.times else 'unfused'}: {ops}: {reason} ({finding.size:,} bytes)"
            if line.file:
                yield f"  {'forced by ' * bool(finding.recorded_at or finding.times)}{line}"
            yield from (f"  recorded at {site}" for site in finding.recorded_at if site.file and site != line)
            yield f"  change: {reason.remedy}"


def _cost(finding: _Finding) -> int:
    """Early work is still fused, so it costs only its extra launches."""
    return _BYTES_PER_CALL * finding.times or _BYTES_PER_CALL * finding.ops.total() + finding.size
