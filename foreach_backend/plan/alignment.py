"""Merges the views of one value, so that a reshaped temporary needs no store.

An op is flat if all its tensors have one layout with no gaps. It does not matter then which sizes and strides they are
seen through, so flat ops can take those of a view that another op needs.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace

from networkx.utils import UnionFind

from ..backends import backend_of
from ..ir.opcodes import COSTLY
from .program import Op, Program, Source, View


def align_views(program: Program) -> Program:
    """Also finds the views that may never exist."""
    views, ops = [replace(view) for view in program.views], program.ops
    if any(view.alias not in (None, at) for at, view in enumerate(views)):
        ops = _Aligner(views, ops).run()
    used = {at for op in ops for at in (*op.inputs(), *op.outputs())}
    counts = Counter(views[at].fresh for at in used)
    needed = {at for op in ops if op.is_indexed for at in op.in_memory}
    needed.update(at for op in ops if op.opaque for at in (*op.reads, *op.writes))
    for at in used:
        views[at].temporary = views[at].fresh is not None and counts[views[at].fresh] == 1 and at not in needed
    return Program(views, ops)


def is_cheap(op: Op) -> bool:
    """It may be done again for every element that its result is broadcast to."""
    assert op.signature is not None
    return backend_of(op.signature.device).has_cheap_math or COSTLY.isdisjoint(x.opcode for x in op.signature.instrs)


class _Aligner:
    """A family is a set of written views that flat ops link. All of it is seen through one geometry."""

    def __init__(self, views: list[View], ops: list[Op]) -> None:
        self.views, self.ops = views, ops
        self.memories = [at if view.alias is None else view.alias for at, view in enumerate(views)]
        self.written = {self.memories[op.output] for op in ops if op.signature is not None}
        self.families = UnionFind()
        self.pinned: list[int] = []  # views that an op needs as they are
        self.stored: set[int] = set()  # those of them that it needs in memory
        self.slice_results: list[int] = []  # these may take any contiguous geometry
        self.owners: dict[int, int] = {}  # flat op: a view of its family
        self.geometries: dict[int, int] = {}  # family: the view that it is seen like
        self.made: dict[tuple[int, Hashable], int] = {}

    def run(self) -> list[Op]:
        for index, op in enumerate(self.ops):
            self._scan(index, op)
        self._choose_geometries()
        return [op if op.signature is None else self._rewrite(index, op) for index, op in enumerate(self.ops)]

    def _arrays(self, op: Op) -> list[int]:
        return [at for at in (*op.inputs(), *op.outputs()) if not self.views[at].scalar]

    def _is_flat(self, op: Op) -> bool:
        whole = op.signature is not None and op.signature.reduces and self.views[op.output].scalar
        orders = {self.views[at].arrangement.order for at in self._arrays(op)}
        return (op.is_elementwise or whole) and len(orders) == 1 and None not in orders

    def _scan(self, index: int, op: Op) -> None:
        own = [at for at in self._arrays(op) if self.memories[at] in self.written]
        if own and self._is_flat(op):
            self.families.union(*own)
            self.owners[index] = own[0]
            return
        self.stored.update(own if op.signature is None else op.in_memory)
        for at in own:
            (self.slice_results if op.reduces_into(at) else self.pinned).append(at)

    def _choose_geometries(self) -> None:
        members, aliases = defaultdict(list), defaultdict(list)
        for at in dict.fromkeys((*self.pinned, *self.slice_results, *self.families)):
            members[self.families[at]].append(at)
            aliases[self.memories[at]].append(at)
        in_order = {self.families[at] for at in self.slice_results}
        flat_ops = defaultdict(list)
        for index, at in self.owners.items():
            flat_ops[self.families[at]].append(self.ops[index])

        def may_take(family: int, like: int) -> bool:
            own, new = (self.views[at].arrangement for at in (members[family][0], like))
            if new.expanded:
                alone = all(set(aliases[self.memories[at]]) <= {at, like} for at in members[family])
                dead = all(self.views[at].fresh == at and not self.views[at].live for at in members[family])
                pure = all(op.is_elementwise and op.output == self.views[op.output].fresh for op in flat_ops[family])
                once = len({op.output for op in flat_ops[family]}) == len(flat_ops[family]) == len(members[family])
                stays_in_registers = alone and dead and like not in self.stored
                return stays_in_registers and pure and once and all(map(is_cheap, flat_ops[family]))
            return None not in (own.order, new.order) and (family not in in_order or new.contiguous)

        def spread(queue: list[int]) -> None:
            for family in queue:
                like = self.geometries[family]
                for alias in (alias for at in members[family] for alias in aliases[self.memories[at]]):
                    if (other := self.families[alias]) not in self.geometries and may_take(other, like):
                        self.geometries[other] = like
                        queue.append(other)

        for at in self.pinned:
            self.geometries.setdefault(self.families[at], at)
        spread(list(self.geometries))
        for family, own in members.items():
            if family not in self.geometries:
                self.geometries[family] = own[0]
                spread([family])

    def _rewrite(self, index: int, op: Op) -> Op:
        flat = self.geometries[self.families[self.owners[index]]] if index in self.owners else None

        def seen(at: int) -> int:
            if self.views[at].scalar:
                return at
            if flat is not None:
                return self._seen_like(at, flat)
            return self._seen_like(at, self.geometries[self.families[at]] if op.reduces_into(at) else at)

        operands = tuple(tuple(map(seen, views)) for views in op.operands)
        domain = op.domain if flat is None else self.views[flat].domain
        return replace(op, operands=operands, output=seen(op.output), domain=domain, given=op)

    def _seen_like(self, at: int, like: int) -> int:
        memory, model = self.memories[at], self.views[like]
        order = model.arrangement.order
        is_alone = at == like == memory  # nothing else has that memory
        if order is None and (is_alone or not model.arrangement.expanded):
            return at
        if order is not None and self.views[memory].arrangement.order == order:  # the memory's first view will do
            return memory
        key = memory, ("as", like) if order is None else order
        if key not in self.made:
            self.made[key] = len(self.views)
            seen = replace(self.views[memory], domain=model.domain, arrangement=model.arrangement)
            self.views.append(replace(seen, source=Source(memory, like)))
        return self.made[key]
