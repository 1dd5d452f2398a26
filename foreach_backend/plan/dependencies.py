"""Finds what each op must wait for, in one pass over the program."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..backends import backend_of
from ..policy import MAX_FAN_OUT
from .program import Op, Place, Program


@dataclass
class Links:
    """One op's place among the others."""

    waits: dict[int, bool] = field(default_factory=dict)  # earlier op: can one kernel do both?
    sources: dict[int, int | None] = field(default_factory=dict)  # input place: the op that last wrote just that
    overwriters: dict[int, list[int]] = field(default_factory=dict)  # input place: the next ops to write over it


def analyse(program: Program) -> list[Links]:
    ops, places = program.ops, program.places
    links, in_memory = [Links() for _ in ops], [frozenset(op.in_memory) for op in ops]
    writers: dict[int, tuple[int, int]] = {}  # segment: (op, place)
    readers: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    for index, op in enumerate(ops):
        link = links[index]

        def wait(earlier: int, shared: int | None, reads: bool = False, link: Links = link, index: int = index) -> None:
            """`shared` is the one place through which they meet, if there is one. `reads` is of the earlier op."""
            if earlier != index:
                fusable = shared not in in_memory[earlier] and shared not in in_memory[index]
                fusable = fusable or (reads and _scatters_what_was_gathered(ops[earlier], ops[index], shared))
                fusable = fusable and shared is not None and _same_loop(ops[earlier], ops[index], shared, places, reads)
                link.waits[earlier] = link.waits.get(earlier, True) and fusable

        for earlier in op.after:
            wait(earlier, None)
        for place in dict.fromkeys(op.inputs()):
            found = {writers.get(segment) for segment in places[place].segments}
            link.sources[place] = None
            for writer, written in filter(None, found):
                direct = written == place and len(found) == 1 and ops[writer].signature is not None
                if direct:
                    link.sources[place] = writer
                wait(writer, place if direct else None)
            for segment in places[place].segments:
                readers[segment].append((index, place))
        for place in op.outputs():
            for segment in places[place].segments:
                if segment in writers:
                    wait(writers[segment][0], place if writers[segment][1] == place else None)
                for reader, read in readers.pop(segment, ()):
                    links[reader].overwriters.setdefault(read, []).append(index)
                    wait(reader, place if read == place else None, reads=True)
                writers[segment] = index, place

    _detach_shared_values(links)
    return links


def _scatters_what_was_gathered(earlier: Op, later: Op, shared: int | None) -> bool:
    """One kernel can do both only where the host can see whether an index repeats."""
    if not all(
        op.signature and op.signature.shape.is_indexed and op.operands[0] == (shared,) for op in (earlier, later)
    ):
        return False
    assert later.signature is not None
    device, is_index = later.signature.device, (shared,) in (earlier.operands[2], later.operands[2])
    return earlier.output != shared and not is_index and backend_of(device).reads_indices_on_host


def _same_loop(earlier: Op, later: Op, shared: int, places: list[Place], reads: bool) -> bool:
    if earlier.signature is None or later.signature is None or later.detached or earlier.wave != later.wave:
        return False
    first, second = earlier.rows_at(shared), later.rows_at(shared)
    if first and second:
        return first.fits(second)
    if space := first or second:
        # A row's result can be spread over the row again, and can replace what the row has read.
        visitor = later if first else earlier
        spread = space.short and visitor.domain == space.domain and space.aligns(places[shared])
        return spread and bool(first or reads)
    gives_total = earlier.signature.reduces and not reads
    return (earlier.domain, earlier.scalar) == (later.domain, later.scalar) and not gives_total


def _detach_shared_values(links: list[Links]) -> None:
    fan_out = Counter(source for link in links for source in link.sources.values() if source is not None)
    for link in links:
        for source in link.sources.values():
            if source is not None and fan_out[source] > MAX_FAN_OUT:
                link.waits[source] = False
