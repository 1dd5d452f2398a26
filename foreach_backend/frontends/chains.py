"""Gathers the operands of a chain of products on DTensors once, where DTensor would communicate around each product.

DTensor still runs every op, so it decides each placement as it does in the plain run. Beside that, each product, and
each op that goes on from one, gets a `Link`, which can compute the op's result from whole tensors. When DTensor wants
to redistribute a tensor that has a link, it gets its part of that whole, and makes no collective. DTensor's own ops
that are then of no use stay in the record, and the plan drops them.

Each rank decides this alone. So what it computes in place of a collective goes into the hash that the ranks vote on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..compat import distributed, redistribution
from ..jit import runtime

_Op = Callable[[list[Tensor]], Tensor]
# The Gram matrix of an embedding is far smaller than the embedding. Those of other layers are at most a few times so.
_MOST_GATHERED_PER_ELEMENT = 16


class Source:
    """A DTensor that is gathered, if its whole is ever needed."""

    def __init__(self, spec: Any, local: Tensor, name: str) -> None:
        self.spec = spec
        self.local = local
        self.name = name
        self.whole: Tensor | None = None
        self.digest = 0  # once it is computed: what it is, in terms that are the same on all ranks
        self.is_in_a_chain = False

    @property
    def sources(self) -> frozenset[Source]:
        """As an attribute this would be a cycle, and would keep a proxy alive past the recording."""
        return frozenset((self,))

    def compute(self) -> Tensor:
        if self.whole is None:
            self.digest = runtime.load().add_to_chain_digest(self.local, _text_of(self.spec))
            self.whole = redistribution.redistribute(self.local, self.spec, redistribution.replicated(self.spec))
        return self.whole

    def join_a_chain(self) -> bool:
        """Keeps a copy, since the step may overwrite the tensor before it is gathered. False if it has done so."""
        if not self.is_in_a_chain and runtime.load().name_contents(self.local) == self.name:
            self.local = self.local.clone()
            self.is_in_a_chain = True
        return self.is_in_a_chain


class Link:
    """The result of an op on DTensors."""

    def __init__(self, op: _Op, digest: int, operands: Sequence[Source | Link], local: Tensor) -> None:
        self.op = op
        self.digest = digest  # of the op and its numbers; once it is computed, of its operands too
        self.operands = operands
        self.local = local  # While this lives, no other tensor can get its name.
        self.whole: Tensor | None = None
        self.sources: frozenset[Source] = frozenset().union(*(x.sources for x in operands))

    def compute(self) -> Tensor:
        if self.whole is None:
            self.whole = self.op([x.compute() for x in self.operands])
            self.digest = hash((self.digest, *(x.digest for x in self.operands)))
        return self.whole


class Chains:
    """The links of one speculation, by the contents and the spec of the DTensors that they stand for."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, Any], Source | Link] = {}
        self._kept: list[Tensor] = []  # While these live, no other tensor can get their names.

    def follow(
        self,
        operands: list[Any],
        digest: int,
        multiplies: bool,
        is_view: bool,
        run_on_shards: Callable[[], Any],
        run_on_wholes: _Op,
    ) -> None:
        """The runtime calls this for an op whose tensors are all DTensors. It must call `run_on_shards` once."""
        links = self._links_for(operands, multiplies, is_view)
        result = run_on_shards()
        if not links or not (parts := distributed.local_parts(result)):
            return
        spec, local = parts
        link = Link(run_on_wholes, digest, links, local)
        # Once all is gathered, a rank's part of the whole result is cheaper to send than the operands that give it.
        is_new = not is_view and all(result is not x for x in operands)
        if is_new and _is_gathered(link) and not _is_partial(spec):
            part = redistribution.part_of(link.compute(), spec, local.is_contiguous())
            if part.shape == local.shape and (local.is_contiguous() or part.stride() == local.stride()):
                link.local = part
                redistribution.set_local(result, part)
        if name := runtime.load().name_contents(link.local):
            self._known[name, spec] = link

    def _links_for(self, operands: list[Any], multiplies: bool, is_view: bool) -> list[Source | Link] | None:
        """A product starts a chain, and a view may lead to one. Any other op joins a chain that has an operand."""
        mesh = operands[0].device_mesh
        if any(x.device_mesh != mesh for x in operands) or mesh.get_coordinate() is None:
            return None
        if multiplies:
            if _has_whole_matrices(operands):
                return None
            _watch_redistributions()
        parts: list[Any] = [distributed.local_parts(x) or (None, x) for x in operands]
        keys: list[Any] = [(runtime.load().name_contents(local), spec) for spec, local in parts]
        known = [self._known.get(key) for key in keys]
        joins = multiplies or (not is_view and any(link and _is_in_a_chain(link) for link in known))
        if not (joins or is_view) or not all(name and spec for name, spec in keys):
            return None
        links = []
        for (name, spec), (_, local) in zip(keys, parts):
            link = self._known.get((name, spec))
            if link is None or (joins and not all(source.join_a_chain() for source in link.sources)):
                self._kept.append(local)
                link = self._known[name, spec] = Source(spec, local, name)
                if joins:
                    link.join_a_chain()
            links.append(link)
        return links

    def redistribute(self, local: Tensor, spec: Any, target: Any, as_usual: Callable[[], Tensor]) -> Tensor:
        native = runtime.load()
        link = self._known.get((native.name_contents(local) or "", spec))
        if link is None or not _is_in_a_chain(link) or not (groups := _groups_for(local, spec, target)):
            return as_usual()
        # A rank that runs plainly votes in each group as it first communicates there. So this one must vote in the same
        # groups, in the same order, and may gather in no other.
        for group in groups:
            native.note_process_group(group, local)
        missing = [source for source in link.sources if source.whole is None]
        needed = [group for x in missing for group in _groups_for(x.local, x.spec, redistribution.replicated(x.spec))]
        is_costly = any(
            _is_spread(x) and x.spec.shape.numel() > _MOST_GATHERED_PER_ELEMENT * spec.shape.numel() for x in missing
        )
        # A rank's term of a partial sum cannot be told from the whole.
        if _is_partial(target) or is_costly or not all(map(native.has_process_group, needed)):
            return native.call_with_optional_collectives(as_usual)  # type: ignore[no-any-return]
        whole = link.compute()
        native.add_to_chain_digest(local, f"{link.digest} {_text_of(target)}")
        return redistribution.part_of(whole, target)


def _text_of(spec: Any) -> str:
    return f"{spec.shape} {spec.placements} {spec.tensor_meta.dtype}"


def _is_spread(source: Source) -> bool:
    return not all(placement.is_replicate() for placement in source.spec.placements)


def _is_in_a_chain(link: Source | Link) -> bool:
    return all(source.is_in_a_chain for source in link.sources)


def _is_gathered(link: Link) -> bool:
    spread = list(filter(_is_spread, link.sources))
    return bool(spread) and all(source.whole is not None for source in spread)


def _is_partial(spec: Any) -> bool:
    return any(placement.is_partial() for placement in spec.placements)


def _has_whole_matrices(operands: list[Any]) -> bool:
    """True for stacks of experts that are dealt out along some dimension of the mesh, which no rank should gather."""
    factors = operands[-2:]
    placements = zip(*(x.placements for x in factors), strict=True)
    return factors[0].ndim == 3 and any(all(x.is_shard(0) for x in each) for each in placements)


_known_groups: dict[tuple[Any, ...], list[str]] = {}
_MOST_KNOWN_GROUPS = 1 << 12


def _groups_for(local: Tensor, spec: Any, target: Any) -> list[str]:
    """Names the groups in which DTensor would communicate, in order."""
    key = spec, target, redistribution.routes_of(spec.mesh)
    if (groups := _known_groups.get(key)) is None:
        if len(_known_groups) > _MOST_KNOWN_GROUPS:
            _known_groups.clear()
        ask = functools.partial(redistribution.groups_of_redistribution, local.shape, local.dtype, spec, target)
        groups = _known_groups[key] = runtime.load().call_unrecorded(ask)
    return groups


@functools.cache
def _watch_redistributions() -> None:
    native = runtime.load()

    def redistribute(local: Tensor, spec: Any, target: Any, as_usual: Callable[[], Tensor]) -> Tensor:
        chains = native.chains()
        return chains.redistribute(local, spec, target, as_usual) if chains else as_usual()

    redistribution.offer_redistributions(redistribute)
