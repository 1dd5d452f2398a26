"""Gathers the stages that one kernel call can run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from ..backends import backend_of
from ..ir.body import Body, Request
from .program import Stage, Time

Owner = TypeVar("Owner")


@dataclass
class Group(Generic[Owner]):
    """Independent stages with one body or of one opaque op, or else one plain op."""

    time: Time
    body: Body | None
    members: list[tuple[Owner, Stage]] = field(default_factory=list)

    def request(self) -> Request:
        assert self.body is not None
        first = self.members[0][1]
        stores = tuple(map(any, zip(*(stage.stores for _, stage in self.members), strict=True)))
        splats = frozenset().union(*(stage.splats for _, stage in self.members))
        body = self.body.splatting(splats) if splats and backend_of(first.device).takes_splats else self.body
        return Request(body, stores, first.device, first.names)


def group_stages(stages: Iterable[tuple[Owner, Stage]]) -> list[Group[Owner]]:
    """In the order to run them. Plain ops of one time keep the order that they are given in."""
    plain: list[Group[Owner]] = []
    fused: dict[tuple[Time, torch.device, Body], Group[Owner]] = {}
    opaque: dict[tuple[Time, str], Group[Owner]] = {}
    for owner, stage in stages:
        if stage.opaque:
            opaque.setdefault((stage.time, stage.opaque), Group(stage.time, None)).members.append((owner, stage))
        elif stage.body is None:
            plain.append(Group(stage.time, None, [(owner, stage)]))
        else:
            key = stage.time, stage.device, stage.body
            fused.setdefault(key, Group(stage.time, stage.body)).members.append((owner, stage))
    # A 0-dim parameter joins the kernel of its larger fellows, as an array of one.
    for (time, device, body), group in list(fused.items()):
        if body.has_loop and not body.has_slices and (on_scalars := body.on_scalars()) != body:
            if guests := fused.pop((time, device, on_scalars), None):
                group.members += guests.members
    return sorted([*plain, *opaque.values(), *fused.values()], key=lambda group: group.time)
