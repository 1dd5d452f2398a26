"""Sorts ops into chains, which one kernel can run for one tensor, and gives each chain a time."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from networkx.utils import UnionFind

from ..ops.context import Kind
from ..policy import MAX_CHAIN, MAX_FAN_OUT
from .dependencies import Links
from .program import Op, Program, Time
from .spaces import are_crossing


@dataclass
class Chain:
    time: Time
    ops: list[int]


def find_chains(program: Program, links: list[Links]) -> list[Chain]:
    """Every op is in one chain, and a plain op is alone in its own. Sorted by time."""
    while True:
        levels = _earliest_levels(program.ops, links)
        _postpone_array_work(program, links, levels)
        sets = _connect(program, links, levels)
        if not sum(_part_spaces(program, links, members) for members in sets):
            break
    chains = [
        Chain(Time(levels[i], 0 if op.opaque else -1), [i]) for i, op in enumerate(program.ops) if op.signature is None
    ]
    for members in sets:
        for piece, start in enumerate(range(0, len(members), MAX_CHAIN)):
            chains.append(Chain(Time(levels[members[0]], piece), members[start : start + MAX_CHAIN]))
    chains.sort(key=lambda chain: (chain.time, chain.ops[0]))
    return _append_epilogues(program, links, chains)


def _cross(program: Program, members: list[int]) -> bool:
    return len(members) <= MAX_CHAIN and are_crossing(program, members)


def _part_spaces(program: Program, links: list[Links], members: list[int]) -> bool:
    """A kernel has one set of axes. Cuts loose the ops that need another than the first, and says if there were any."""
    spaces = {index: space for index in members if (space := program.ops[index].space)}
    others = {index: space for index, space in spaces.items() if not space.fits(next(iter(spaces.values())))}
    if not others or _cross(program, members):
        return False
    for index in members:
        for earlier in links[index].waits:
            if index in others or earlier in others:
                together = index in others and earlier in others and others[index].fits(others[earlier])
                links[index].waits[earlier] &= together
    return True


def _gap(earlier: Op, fusable: bool) -> int:
    """Plain ops run first in their level, so their users need not wait for the next."""
    return 0 if fusable or not (earlier.signature or earlier.opaque) else 1


def _earliest_levels(ops: list[Op], links: list[Links]) -> list[int]:
    levels: list[int] = []
    wave = floor = highest = 0
    for op, link in zip(ops, links):
        if op.wave > wave:
            wave, floor = op.wave, highest + 1
        levels.append(max([floor, *(levels[i] + _gap(ops[i], fusable) for i, fusable in link.waits.items())]))
        highest = max(highest, levels[-1])
    return levels


def _postpone_array_work(program: Program, links: list[Links], levels: list[int]) -> None:
    """Move work that nothing waits for into its tensor's last pass, to save a trip through memory."""
    latest = list(levels)
    for family in _connect(program, links, [op.wave for op in program.ops]):
        horizon = max(levels[index] for index in family)
        for index in family:
            latest[index] = horizon
    if len({op.space.reduced for op in program.ops if op.space and op.space.reduced}) > 1:
        for members in _connect(program, links, levels):
            for index in members if _cross(program, members) else ():  # they would drift apart
                latest[index] = levels[index] if program.ops[index].space else latest[index]
    for index in reversed(range(len(levels))):
        op = program.ops[index]
        if op.signature is not None and not op.scalar:
            levels[index] = latest[index]
        for earlier, fusable in links[index].waits.items():
            latest[earlier] = min(latest[earlier], levels[index] - _gap(program.ops[earlier], fusable))


def _connect(program: Program, links: list[Links], levels: list[int]) -> list[list[int]]:
    """The sets of fusable ops, each of one level, that belong to one tensor."""
    fusable_ops = [index for index, op in enumerate(program.ops) if op.signature is not None]
    sets = UnionFind(fusable_ops)
    readers: defaultdict[tuple[int, int, bool], list[int]] = defaultdict(list)
    for index in fusable_ops:
        op = program.ops[index]
        for earlier, fusable in links[index].waits.items():
            if fusable and levels[earlier] == levels[index]:
                sets.union(earlier, index)
        for view in op.inputs():
            if not op.scalar and program.views[view].domain == op.domain and view not in op.in_memory:
                readers[view, levels[index], op.per_slice].append(index)

    def gather() -> dict[int, list[int]]:
        members = defaultdict(list)
        for index in fusable_ops:
            members[sets[index]].append(index)
        return members

    members = gather()
    rivals = [(key[0], dict.fromkeys(sets[index] for index in indices)) for key, indices in readers.items()]
    joined = dict(members)
    for view, roots in rivals:
        if 1 < len(roots) <= MAX_FAN_OUT and not _are_iterations(program, view, (members[root] for root in roots)):
            for a, b in itertools.combinations(roots, 2):
                if sets[a] != sets[b] and _can_join(program, joined[sets[a]], joined[sets[b]]):
                    both = sorted(joined[sets[a]] + joined[sets[b]])
                    sets.union(a, b)
                    joined[sets[a]] = both
    return list(gather().values())


def _can_join(program: Program, first: list[int], second: list[int]) -> bool:
    """Only a wait can be cut later, so a join must not be what brings two sets of axes together."""
    own, other = ([space for index in members if (space := program.ops[index].space)] for members in (first, second))
    if _cross(program, first) or _cross(program, second) or (own and other and not own[0].fits(other[0])):
        return _cross(program, sorted(first + second))
    return True


def _are_iterations(program: Program, shared: int, chains: Iterable[list[int]]) -> bool:
    """Chains that read one tensor are one iteration's, unless they repeat over tensors of their own."""
    seen: Counter[tuple[object, ...]] = Counter()
    for chain in chains:
        ops = [program.ops[index] for index in chain]
        if {view for op in ops for view in op.inputs()} - {op.output for op in ops if op.creates} - {shared}:
            seen[tuple(op.signature for op in ops)] += 1
    return any(count > 1 for count in seen.values())


def _append_epilogues(program: Program, links: list[Links], chains: list[Chain]) -> list[Chain]:
    """0-dim work that waits only for one tensor's reductions runs at the end of that kernel."""
    owner = {index: chain for chain in chains for index in chain.ops}
    kept = []
    for chain in chains:
        awaited = [owner[i] for index in chain.ops for i in links[index].waits if owner[i] is not chain]
        host = max(awaited, key=lambda other: other.time, default=None)
        alone = host is not None and all(other is host or other.time < host.time for other in awaited)
        if host and alone and program.ops[chain.ops[0]].scalar and _can_host(program, host, chain):
            host.ops = sorted(host.ops + chain.ops)
            owner.update(dict.fromkeys(chain.ops, host))
        else:
            kept.append(chain)
    return kept


def _can_host(program: Program, host: Chain, guest: Chain) -> bool:
    hosts, guests = ([program.ops[index] for index in chain.ops] for chain in (host, guest))
    totals = (op.signature for op in hosts if program.views[op.output].scalar)
    devices = {signature.device for signature in totals if signature is not None and signature.reduces}
    for op in guests:
        if op.signature is None or op.signature.device not in devices:
            return False
        if op.detached or op.signature.args[-1].kind is Kind.LIST:
            return False
    # Memory that the loop writes under another view is not yet visible to the epilogue.
    written = {segment: op.output for op in hosts for segment in program.views[op.output].segments}
    touched = {view for op in guests for view in (*op.inputs(), op.output)}
    apart = all(written.get(segment, view) == view for view in touched for segment in program.views[view].segments)
    return apart and len(hosts) + len(guests) <= MAX_CHAIN
