"""The part of a report that says what to mend: work that was left unfused or ran early, and the line behind it."""

from __future__ import annotations

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

_BYTES_PER_CALL = 20_000  # what can be moved in the time that one call takes
_EARLY = "a value was needed before the block's end"
_SPLIT = "keep the decision in a tensor with `torch.where` or `clamp`, or compute for all tensors and read afterwards"

# The first pattern that is found in a reason gives its remedy.
_REMEDIES = {
    "compiler|cache|probe": "run `python -m foreach_backend info`",
    "in order": "nothing, as the work around the draws still batches",
    "random": "draw the numbers before the loop, and pass them in a list",
    "to the host|without an op": "keep the value in a tensor, and decide with `torch.where` or `clamp`",
    "several rows|position|all parameters": "move the work that joins tensors out of the step, or drop the promise",
    "hashes|attribute|an entry for each": "keep what belongs to one tensor in its row, or in `state[p]`",
    "watch|any variable|clock|input|another way": "use that object outside the call, and pass plain values",
    "shared tensor|container|keeps a|outside the rows": "return a value for each row, and combine them afterwards",
    "no other tensor": "put more tensors with the same ops in the block",
    "before the block's end": "move this line after the block, if other work could share these launches",
    "needs gradients": "put the loop under `torch.no_grad()`, or compile it",
    "no fused form|not an ATen op": "use ops from docs/ops.md, or give this op a loop of its own",
    "gains nothing": "nothing, as a product of this size keeps the device busy by itself",
    "memory allowance": "update the tensors in place, or raise FOREACH_BACKEND_MEMORY_MB",
    "values of its index": "nothing on a GPU; on the CPU, pass the index as a shared argument",
    "NumPy": "clone the tensor, or compile the loop",
    "dispatch mode": "move the loop out of the mode, or unwrap the tensors",
    "overlap": "clone the operand",
    "DISABLE": "unset that variable",
    "": "write the call in a form that docs/ops.md lists",
}


class Event(IntEnum):
    """What the runtime counts besides launches."""

    UNFUSED = 0
    EARLY = 1
    RECORDING_TIME = 2


class Line(NamedTuple):
    file: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {linecache.getline(self.file, self.number).strip()}"


@dataclass
class _Finding:
    ops: Counter[str] = field(default_factory=Counter)
    size: int = 0
    stranded: dict[Line, None] = field(default_factory=dict)  # the ops' own lines, if another forced them
    times: int = 0


class Findings:
    def __init__(self) -> None:
        self.unfused_ops = 0
        self._found: defaultdict[tuple[str, Line], _Finding] = defaultdict(_Finding)

    def add_unfused(self, op: str, reason: str, site: Line, cause: Line, count: int, size: int) -> None:
        self.unfused_ops += count
        finding = self._found[reason, cause if cause.file else site]
        finding.ops[op] += count
        finding.size += size
        if cause.file:
            finding.stranded[site] = None

    def add_early(self, cause: Line, times: int, count: int, size: int) -> None:
        finding = self._found[_EARLY, cause]
        finding.ops["fused ops"] += count
        finding.size += size
        finding.times += times

    def lines(self) -> Iterator[str]:
        for (reason, line), finding in sorted(self._found.items(), key=lambda item: -_cost(item[1])):
            ops = ", ".join(f"{op} x{count}" for op, count in finding.ops.most_common())
            yield f"{'early' if finding.times else 'unfused'}: {ops}: {reason} ({finding.size:,} bytes)"
            if line.file:
                yield f"  {'forced by ' * bool(finding.stranded or finding.times)}{line}"
            yield from (f"  recorded at {site}" for site in finding.stranded if site.file and site != line)
            remedy = next(remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, reason))
            yield f"  change: {_SPLIT if finding.stranded else remedy}"


def _cost(finding: _Finding) -> int:
    """Early work is still fused, so it costs only its extra launches."""
    return _BYTES_PER_CALL * finding.times or _BYTES_PER_CALL * finding.ops.total() + finding.size
