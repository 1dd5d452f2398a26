"""Turns chains into stages, and decides which temporaries are stored and which are computed again."""

from __future__ import annotations

from ..policy import MAX_RECOMPUTED_ARRAYS, MAX_RECOMPUTED_OPS
from .alignment import is_cheap
from .bodies import write_body
from .chains import Chain
from .dependencies import Links
from .program import Program, Stage


class Stages:
    def __init__(self, program: Program, links: list[Links], chains: list[Chain]) -> None:
        self.program = program
        self.ops, self.views, self.links, self.chains = program.ops, program.views, links, chains
        self.times = {index: chain.time for chain in chains for index in chain.ops}
        # Ops whose result PyTorch reads. Unlike liveness, this is the same for every iteration.
        self.exposed = {
            source for op, link in zip(self.ops, links) if op.signature is None for source in link.sources.values()
        }

    def build(self) -> list[Stage]:
        last_writes = {view: index for index, op in enumerate(self.ops) for view in op.outputs()}
        wanted = self.exposed | {index for view, index in last_writes.items() if self.views[view].live}
        stages, unneeded = [], []
        for chain in reversed(self.chains):
            done = [covered for index in chain.ops for covered in self._covered(index)]
            stage = Stage(chain.time, done, self.ops[chain.ops[0]].opaque)
            if self.ops[chain.ops[0]].signature is not None:
                writes = {self.ops[index].output: index for index in chain.ops}
                stored = {view for view, i in writes.items() if i in wanted or not self.views[view].temporary}
                if not stored:
                    unneeded += done
                    continue
                wanted |= write_body(stage, self.program, self.links, chain.ops, self._recomputed(chain), stored)
            if done:
                stages.append(stage)
        stages.reverse()
        # They were recomputed elsewhere or never used; either way fusion dealt with them.
        if first := next((stage for stage in stages if stage.body), None):
            first.ops += unneeded
        return stages

    def _covered(self, index: int) -> tuple[int, ...]:
        covers = self.ops[index].covers
        return (index,) if covers is None else covers

    def _recomputed(self, chain: Chain) -> set[int]:
        """The ops of earlier chains that this one repeats, so that their results need no memory."""
        own = set(chain.ops)
        repeated: set[int] = set()
        for index in chain.ops:
            op = self.ops[index]
            in_memory = frozenset(op.in_memory)
            for view, source in self.links[index].sources.items():
                if source is not None and source not in own and view not in in_memory:
                    found: set[int] = set()
                    arrays: set[int] = set()
                    if self._repeat(source, index, chain, found, arrays) and len(arrays) <= MAX_RECOMPUTED_ARRAYS:
                        repeated |= found
        return repeated

    def _repeat(self, index: int, user: int, chain: Chain, found: set[int], arrays: set[int]) -> bool:
        """Add to `found` what it takes to redo op `index` inside `chain`, and to `arrays` what that loads."""
        if index in found:
            return True
        op, signature, wanted_by = self.ops[index], self.ops[index].signature, self.ops[user]
        assert signature is not None and wanted_by.signature is not None
        if not (op.is_elementwise and self.views[op.output].temporary) or index in self.exposed:
            return False
        if op.scalar:
            fits = signature.device == wanted_by.signature.device
        else:
            fits = not (wanted_by.per_slice or op.per_slice) and (op.domain == wanted_by.domain or is_cheap(op))
        if not fits or len(found) >= MAX_RECOMPUTED_OPS or wanted_by.reduces_scalar or op.epoch != wanted_by.epoch:
            return False
        found.add(index)
        for view, source in self.links[index].sources.items():
            attempt, loads = set(found), set(arrays)
            if source is not None and self._repeat(source, user, chain, attempt, loads):
                found |= attempt
                arrays |= loads
            elif all(self._leaves_intact(i, view, chain, user) for i in self.links[index].overwriters.get(view, ())):
                if not self.views[view].scalar:
                    arrays.add(view)
            else:
                return False
        return True

    def _leaves_intact(self, writer: int, view: int, chain: Chain, user: int) -> bool:
        """A chain loads each element before it stores that same element, but not those of another view or slice."""
        op = self.ops[writer]
        in_step = op.scalar or (op.domain == self.ops[user].domain and not (op.in_memory or op.per_slice))
        return self.times[writer] > chain.time or (writer in chain.ops and op.output == view and in_step)
