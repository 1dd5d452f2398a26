"""Finds what each op must wait for, in one pass over the program."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..backends import backend_of
from ..policy import MAX_FAN_OUT
from .program import Op, Program, View


@dataclass
class Links:
    """What one op reads from, and must keep its order with."""

    waits: dict[int, bool] = field(default_factory=dict)  # earlier op: can one kernel do both?
    sources: dict[int, int | None] = field(default_factory=dict)  # input view: the op that last wrote just that
    overwriters: dict[int, list[int]] = field(default_factory=dict)  # input view: the next ops to write over it


def analyse(program: Program) -> list[Links]:
    ops, views = program.ops, program.views
    links, in_memory = [Links() for _ in ops], [frozenset(op.in_memory) for op in ops]
    writers: dict[int, tuple[int, int]] = {}  # segment: (op, view)
    readers: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def wait(index: int, earlier: int, shared: int | None, reads: bool = False) -> None:
        """`shared` is the one view through which they meet, if there is one. `reads` is of the earlier op."""
        if earlier != index:
            fusable = shared not in in_memory[earlier] and shared not in in_memory[index]
            fusable = fusable or (reads and _scatters_what_was_gathered(ops[earlier], ops[index], shared))
            fusable = fusable and shared is not None and _same_loop(ops[earlier], ops[index], shared, views, reads)
            links[index].waits[earlier] = links[index].waits.get(earlier, True) and fusable

    for index, (op, link) in enumerate(zip(ops, links)):
        for earlier in op.after:
            wait(index, earlier, None)
        for view in dict.fromkeys(op.inputs()):
            found = {writers.get(segment) for segment in views[view].segments}
            link.sources[view] = None
            for writer, written in filter(None, found):
                direct = written == view and len(found) == 1 and ops[writer].signature is not None
                if direct:
                    link.sources[view] = writer
                wait(index, writer, view if direct else None)
            for segment in views[view].segments:
                readers[segment].append((index, view))
        for view in op.outputs():
            for segment in views[view].segments:
                if segment in writers:
                    wait(index, writers[segment][0], view if writers[segment][1] == view else None)
                for reader, read in readers.pop(segment, ()):
                    links[reader].overwriters.setdefault(read, []).append(index)
                    wait(index, reader, view if read == view else None, reads=True)
                writers[segment] = index, view

    _detach_shared_values(links)
    return links


def _scatters_what_was_gathered(earlier: Op, later: Op, shared: int | None) -> bool:
    """One kernel can do both only where the host can see whether an index repeats."""
    if not all(op.is_indexed and op.operands[0] == (shared,) for op in (earlier, later)):
        return False
    assert later.signature is not None
    device, is_index = later.signature.device, (shared,) in (earlier.operands[2], later.operands[2])
    return earlier.output != shared and not is_index and backend_of(device).reads_indices_on_host


def _same_loop(earlier: Op, later: Op, shared: int, views: list[View], reads: bool) -> bool:
    if earlier.signature is None or later.signature is None or later.detached or earlier.wave != later.wave:
        return False
    first, second = earlier.slices_at(shared), later.slices_at(shared)
    if first and second:
        return first.fits(second)
    if space := first or second:
        # A slice's result can be spread over the slice again, and can replace what the slice has read.
        visitor = later if first else earlier
        spread = space.short and visitor.domain == space.domain and space.aligns(views[shared])
        return spread and bool(first or reads)
    gives_total = earlier.signature.reduces and not reads
    return (earlier.domain, earlier.scalar) == (later.domain, later.scalar) and not gives_total


def _detach_shared_values(links: list[Links]) -> None:
    fan_out = Counter(source for link in links for source in link.sources.values() if source is not None)
    for link in links:
        for source in link.sources.values():
            if source is not None and fan_out[source] > MAX_FAN_OUT:
                link.waits[source] = False
