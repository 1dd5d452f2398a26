"""Finds what each op must wait for, in one pass over the program."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from ..ops.context import Kind
from .program import Op, Program

# A value with more users than this belongs to the loop, not to one of its iterations.
MAX_FAN_OUT = 8


@dataclass
class Links:
    """One op's place among the others."""

    waits: dict[int, bool] = field(default_factory=dict)  # earlier op: can one kernel do both?
    sources: dict[int, int | None] = field(default_factory=dict)  # input place: the op that last wrote just that
    overwriters: dict[int, list[int]] = field(default_factory=dict)  # input place: the next ops to write over it


def analyse(program: Program) -> list[Links]:
    ops, places = program.ops, program.places
    links = [Links() for _ in ops]
    writers: dict[int, tuple[int, int]] = {}  # segment: (op, place)
    readers: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    for index, op in enumerate(ops):
        link = links[index]

        def wait(earlier: int, fusable: bool, link: Links = link, index: int = index) -> None:
            if earlier != index:
                fusable = fusable and _same_loop(ops[earlier], ops[index])
                link.waits[earlier] = link.waits.get(earlier, True) and fusable

        for earlier in op.after:
            wait(earlier, False)
        listed = _listed_places(op)
        for place in dict.fromkeys(op.inputs()):
            found = {writers.get(segment) for segment in places[place].segments}
            link.sources[place] = None
            for writer, written in filter(None, found):
                signature = ops[writer].signature
                direct = written == place and len(found) == 1 and signature is not None
                if direct:
                    link.sources[place] = writer
                wait(writer, direct and signature is not None and not signature.reduces and place not in listed)
            for segment in places[place].segments:
                readers[segment].append((index, place))
        for place in op.outputs():
            for segment in places[place].segments:
                if segment in writers:
                    wait(writers[segment][0], writers[segment][1] == place)
                for reader, read in readers.pop(segment, ()):
                    links[reader].overwriters.setdefault(read, []).append(index)
                    wait(reader, read == place and place not in _listed_places(ops[reader]))
                writers[segment] = index, place

    _detach_shared_values(links)
    return links


def _same_loop(earlier: Op, later: Op) -> bool:
    both_fusable = earlier.signature is not None and later.signature is not None
    return both_fusable and (earlier.domain, earlier.scalar) == (later.domain, later.scalar) and not later.detached


def _listed_places(op: Op) -> frozenset[int]:
    """A list operand is read from memory."""
    if op.signature is None or op.signature.args[-1].kind is not Kind.LIST:
        return frozenset()
    return frozenset(op.operands[-1])


def _detach_shared_values(links: list[Links]) -> None:
    fan_out = Counter(source for link in links for source in link.sources.values() if source is not None)
    for link in links:
        for source in link.sources.values():
            if source is not None and fan_out[source] > MAX_FAN_OUT:
                link.waits[source] = False
