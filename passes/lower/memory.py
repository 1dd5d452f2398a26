"""Works out, from fake tensors, which tensors of a graph are one view of memory and which may overlap."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ...compat.aten import storage_key
from ...compat.fx import hint, is_ordinary, symbolic, tensors_in
from ...ir.dtypes import keeps_bits
from ...plan import Arrangement, View


@dataclass(eq=False)
class Region:
    """Memory that overlaps no other region: an allocation, or inputs that overlap one another."""

    fused: bool = False  # a fused op allocates it
    exact: bool = True  # views lie where the fake tensors say, relative to each other
    sure: bool = True  # and have the strides that they say
    views: list[int] = field(default_factory=list)
    size: int = 0  # in bytes, by the sizes that the graph was traced with


class Anchor(NamedTuple):
    """Views of one anchor keep their relative positions from call to call."""

    region: Region
    number: int = 0


class Window(NamedTuple):
    offset: Hashable
    sizes: tuple[Hashable, ...]
    strides: tuple[Hashable, ...]
    itemsize: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Window:
        sizes, strides = (tuple(map(symbolic, values)) for values in (tensor.shape, tensor.stride()))
        return cls(symbolic(tensor.storage_offset()), sizes, strides, tensor.element_size())

    def is_contiguous(self) -> bool:
        expected: Any = 1
        for size, stride in zip(reversed(self.sizes), reversed(self.strides)):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True

    def is_canonical(self) -> bool:
        """With the strides of `torch.empty`, also where a size is 1."""
        return self.strides == tuple(math.prod(self.sizes[dim + 1 :]) for dim in range(len(self.sizes)))  # type: ignore[arg-type]

    def is_dense(self) -> bool:
        """Contiguous in some order of its dimensions."""
        left = [(stride, size) for size, stride in zip(self.sizes, self.strides) if size != 1]
        expected: Any = 1
        while step := next((step for step in left if step[0] == expected), None):
            left.remove(step)
            expected *= step[1]
        return not left or 0 in self.sizes

    def without_repeats(self) -> Window:
        return self._replace(sizes=tuple(size if stride != 0 else 1 for size, stride in zip(self.sizes, self.strides)))

    def order(self) -> Hashable:
        """Equal for equal sizes that are laid out alike."""
        steps = (stride for size, stride in zip(self.sizes, self.strides) if size != 1 and 0 not in self.sizes)
        return self.sizes, *steps

    def byte_range(self) -> tuple[int, int] | None:
        """None if it depends on symbols."""
        numbers = [value for value in (self.offset, *self.sizes, *self.strides) if isinstance(value, int)]
        if len(numbers) != 1 + 2 * len(self.sizes):
            return None
        offset, sizes, strides = numbers[0], numbers[1 : 1 + len(self.sizes)], numbers[1 + len(self.sizes) :]
        span = 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
        return offset * self.itemsize, (offset + span) * self.itemsize


class Memory:
    def __init__(self, views: list[View]) -> None:
        self.views = views
        self.windows: dict[int, Window] = {}
        self.regions: dict[int, Region] = {}
        self.has_unusual_ones = False  # so far: strides of size-1 dimensions that `torch.empty` would not give
        self.kept: set[Region] = set()  # the graph's outputs lie there
        self._known: dict[Hashable, int] = {}
        self._anchors: dict[int, Anchor] = {}
        self._aliases: dict[Hashable, int] = {}

    def token(self) -> int:
        """A view that stands for hidden state, such as the random generator's."""
        return self._add(Region(), Window(0, (), (), 1), torch.bool, None)

    def view(self, anchor: Anchor, tensor: torch.Tensor) -> int:
        window, dtype = Window.of(tensor), tensor.dtype
        key = anchor, window, keeps_bits(dtype) or dtype
        if key not in self._known:
            at = self._known[key] = self._add(anchor.region, window, dtype, tensor.device)
            self._anchors[at] = anchor
            self.views[at].arrangement = _arrangement(window, self.is_sure(at))
            anchor.region.size = anchor.region.size or hint(tensor.untyped_storage().nbytes()) or 0
        return self._known[key]

    def alias_of(self, at: int, may_lead: bool = False) -> int | None:
        """The first view with the same elements that a kernel can be handed. With `may_lead`, this one can be."""
        view = self.views[at]
        dtype, expanded = view.dtype, view.arrangement.expanded
        if view.scalar or (view.arrangement.order is None and not expanded):
            return None
        key = self._anchors[at], self.windows[at].byte_range(), keeps_bits(dtype) or dtype, dtype.itemsize
        return self._aliases.setdefault(key, at) if may_lead and not expanded else self._aliases.get(key)

    def is_sure(self, at: int) -> bool:
        return self.regions[at].sure and self._anchors[at].number >= 0

    def may_overlap(self, a: int, b: int) -> bool:
        region = self.regions[a]
        if region is not self.regions[b]:
            return False
        first, second = self.windows[a].byte_range(), self.windows[b].byte_range()
        return not (region.exact and first and second) or (first[0] < second[1] and second[0] < first[1])

    def finish(self, outputs: Iterable[int]) -> None:
        """Cuts each region into segments at the ends of its views."""
        count = 0
        self.kept = {self.regions[at] for at in outputs}
        for region in dict.fromkeys(self.regions.values()):
            ranges = [self.windows[view].byte_range() for view in region.views]
            known = [found for found in ranges if found]
            if not region.exact or len(known) < len(ranges) or all(begin == end for begin, end in known):
                known = [(0, 1)] * len(ranges)
            cuts = {cut: count + index for index, cut in enumerate(sorted({end for found in known for end in found}))}
            count += len(cuts)
            for at, (begin, end) in zip(region.views, known):
                view = self.views[at]
                view.segments = range(cuts[begin], cuts[end])
                view.fresh = region.views[0] if region.fused else None
                view.live = not region.fused or region in self.kept

    def _add(self, region: Region, window: Window, dtype: torch.dtype, device: torch.device | None) -> int:
        at = len(self.views)
        self.views.append(View(dtype, (window.sizes, device), not window.sizes, range(0)))
        self.windows[at], self.regions[at] = window, region
        self.has_unusual_ones |= 1 in window.sizes and window.is_contiguous() and not window.is_canonical()
        region.views.append(at)
        return at


def _arrangement(window: Window, sure: bool) -> Arrangement:
    """Views are aligned only where their sizes and strides are constants."""
    fixed, dense = sure and window.byte_range() is not None, window.is_dense()
    return Arrangement(
        ones=tuple(size == 1 for size in window.sizes),
        order=window.order() if fixed and dense else None,
        contiguous=sure and window.is_contiguous(),
        expanded=fixed and not dense and window.without_repeats().is_dense(),
    )


def surely_contiguous(module: GraphModule, values: dict[Node, Any]) -> set[Node]:
    """The contiguous nodes that are made only from such nodes. Other fake strides may not be the real ones."""
    found: set[Node] = set()
    for node in module.graph.nodes:
        contiguous = (is_ordinary(x) and Window.of(x).is_contiguous() for x in tensors_in(values.get(node)))
        if found.issuperset(node.all_input_nodes) and all(contiguous):
            found.add(node)
    return found


def anchor_inputs(tensors: Sequence[torch.Tensor]) -> list[Anchor]:
    """Inputs share a region only if they overlap now. The graph's first node checks at each call that no others do."""
    by_storage: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        sizes, strides = (tuple(map(hint, values)) for values in (tensor.shape, tensor.stride()))
        found = Window(hint(tensor.storage_offset()), sizes, strides, tensor.element_size()).byte_range()
        begin, end = found or (0, sys.maxsize)
        by_storage[storage_key(tensor)].append((begin, end, index))
    anchors: dict[int, Anchor] = {}
    for ranges in by_storage.values():
        reach = 0
        for begin, end, index in sorted(ranges):
            if begin >= reach:
                region, distinct = Region(), dict[Hashable, int]()
            reach = max(reach, end)
            number = distinct.setdefault((Window.of(tensors[index]), tensors[index].dtype), len(distinct))
            region.exact = len(distinct) == 1
            anchors[index] = Anchor(region, number)
    return [anchors[index] for index in range(len(tensors))]
