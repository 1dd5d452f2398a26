"""Works out, from fake tensors, which tensors of a graph are one view of memory and which may overlap."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..dtypes import keeps_bits
from ..plan import Place
from ..private.fx import hint, storage_id, symbolic


@dataclass(eq=False)
class Region:
    """Memory that overlaps no other region: an allocation, or inputs that overlap one another."""

    fused: bool = False  # a fused op allocates it
    exact: bool = True  # views lie where the fake tensors say, relative to each other
    places: list[int] = field(default_factory=list)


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

    def is_dense(self) -> bool:
        """Contiguous in some order of its dimensions."""
        left = [(stride, size) for size, stride in zip(self.sizes, self.strides) if size != 1]
        expected: Any = 1
        while step := next((step for step in left if step[0] == expected), None):
            left.remove(step)
            expected *= step[1]
        return not left or 0 in self.sizes

    def byte_range(self) -> tuple[int, int] | None:
        """None if it depends on symbols."""
        numbers = [value for value in (self.offset, *self.sizes, *self.strides) if isinstance(value, int)]
        if len(numbers) != 1 + 2 * len(self.sizes):
            return None
        offset, sizes, strides = numbers[0], numbers[1 : 1 + len(self.sizes)], numbers[1 + len(self.sizes) :]
        span = 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
        return offset * self.itemsize, (offset + span) * self.itemsize


class Memory:
    def __init__(self, places: list[Place]) -> None:
        self.places = places
        self.views: dict[int, Window] = {}
        self.regions: dict[int, Region] = {}
        self.all_contiguous = True  # so far; otherwise a result's fake strides may differ from its real ones
        self._known: dict[Hashable, int] = {}

    def token(self) -> int:
        """A place that stands for hidden state, such as the random generator's."""
        return self._add(Region(), Window(0, (), (), 1), torch.bool, None)

    def place(self, anchor: Anchor, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> int:
        view, dtype = Window.of(tensor), dtype or tensor.dtype
        key = anchor, view, keeps_bits(dtype) or dtype
        if key not in self._known:
            self._known[key] = self._add(anchor.region, view, dtype, tensor.device)
        return self._known[key]

    def may_overlap(self, a: int, b: int) -> bool:
        region = self.regions[a]
        if region is not self.regions[b]:
            return False
        first, second = self.views[a].byte_range(), self.views[b].byte_range()
        return not (region.exact and first and second) or (first[0] < second[1] and second[0] < first[1])

    def finish(self, outputs: Iterable[int]) -> None:
        """Cuts each region into segments at the ends of its views."""
        count = 0
        for region in dict.fromkeys(self.regions.values()):
            ranges = [self.views[place].byte_range() for place in region.places]
            known = [found for found in ranges if found and found[0] < found[1]]
            if not region.exact or len(known) < len(ranges):
                known = [(0, 1)] * len(ranges)
            cuts = {cut: count + index for index, cut in enumerate(sorted({end for found in known for end in found}))}
            count += len(cuts)
            for at, (begin, end) in zip(region.places, known):
                place = self.places[at]
                place.segments = range(cuts[begin], cuts[end])
                place.temporary = region.fused and len(region.places) == 1
                place.live = not place.temporary
        for at in outputs:
            self.places[at].live = True

    def _add(self, region: Region, view: Window, dtype: torch.dtype, device: torch.device | None) -> int:
        at = len(self.places)
        self.places.append(Place(dtype, (view.sizes, device), not view.sizes, range(0)))
        self.views[at], self.regions[at] = view, region
        self.all_contiguous = self.all_contiguous and view.is_contiguous()
        region.places.append(at)
        return at


def anchor_inputs(tensors: Sequence[torch.Tensor]) -> list[Anchor]:
    """Inputs share a region only if they overlap now. The guard checks that no others do, at each call."""
    by_storage: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        sizes, strides = (tuple(map(hint, values)) for values in (tensor.shape, tensor.stride()))
        found = Window(hint(tensor.storage_offset()), sizes, strides, tensor.element_size()).byte_range()
        begin, end = found or (0, sys.maxsize)
        by_storage[storage_id(tensor)].append((begin, end, index))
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
