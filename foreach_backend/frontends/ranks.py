"""Answers the runtime's questions about process groups and DTensors. `speculate/ir/ranks.h` holds this module."""

from __future__ import annotations

from typing import Any

from ..compat import distributed, redistribution
from .chains import Chains

__all__ = ["Chains", "place_in", "replicating_groups"]


def place_in(name: str) -> tuple[int, int]:
    """Gives this rank's place in the group, and the group's size."""
    group = distributed.group_named(name)
    return group.rank(), group.size()


def replicating_groups(tensor: Any) -> list[str]:
    """Names the groups in which all ranks have the same local tensor, if DTensor is to be believed."""
    names = redistribution.group_names(tensor.device_mesh)
    return [name for name, placement in zip(names, tensor.placements) if placement.is_replicate()]
