"""DTensor's redistribution of local tensors: making one, asking where it would communicate, and taking its place."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from .aten import DispatchMode
from .distributed import DTENSOR_MODULE


def _module(name: str) -> Any:
    return sys.modules[f"{DTENSOR_MODULE}.{name}"]


def redistribute(local: torch.Tensor, spec: Any, target: Any) -> torch.Tensor:
    return inspect.unwrap(_module("_redistribute").redistribute_local_tensor)(local, spec, target)


def offer_redistributions(take: Callable[[torch.Tensor, Any, Any, Callable[[], Any]], torch.Tensor]) -> None:
    """From now on DTensor calls `take`, and gives it a function that redistributes as usual."""
    own = _module("_redistribute").redistribute_local_tensor

    @functools.wraps(own)
    def offering(local_tensor: torch.Tensor, current_spec: Any, target_spec: Any, **options: Any) -> torch.Tensor:
        arguments = local_tensor, current_spec, target_spec
        return take(*arguments, functools.partial(own, *arguments, **options))

    for name in ("_redistribute", "_dispatch"):
        _module(name).redistribute_local_tensor = offering


def replicated(spec: Any) -> Any:
    placements = (sys.modules[DTENSOR_MODULE].Replicate(),) * spec.mesh.ndim
    return type(spec)(spec.mesh, placements, tensor_meta=spec.tensor_meta)


def part_of(whole: torch.Tensor, spec: Any, contiguous: bool = True) -> torch.Tensor:
    """Gives a copy of this rank's part. Unless it is `contiguous`, its dimensions lie in memory as the whole's do."""
    shard = sys.modules[DTENSOR_MODULE].Shard
    is_a_box = spec.is_default_device_order(spec.shard_order) and all(
        type(x) is shard or x.is_replicate() for x in spec.placements
    )
    if not is_a_box:
        whole = redistribute(whole, replicated(spec), spec)
    # DTensor would give the same, but it makes every rank's part in order to take one.
    for ranks, rank, placement in zip(spec.mesh.shape, spec.mesh.get_coordinate(), spec.placements) if is_a_box else ():
        if type(placement) is shard:
            size = whole.shape[placement.dim]
            each = -(-size // ranks)
            begin = min(rank * each, size)
            whole = whole.narrow(placement.dim, begin, min(each, size - begin))
    return whole.clone(memory_format=torch.contiguous_format if contiguous else torch.preserve_format)


def set_local(tensor: Any, local: torch.Tensor) -> None:
    tensor._local_tensor = local


def group_names(mesh: Any) -> tuple[str, ...]:
    """It gives none on a rank that is no part of the mesh."""
    return tuple(getattr(mesh, "_dim_group_names", ()))


def routes_of(mesh: Any) -> tuple[Any, ...]:
    """All that decides a redistribution's groups, beside its specs. DTensor takes a flattened mesh if there is one."""
    return group_names(mesh), len(mesh._get_root_mesh()._flatten_mapping)


def groups_of_redistribution(shape: torch.Size, dtype: torch.dtype, spec: Any, target: Any) -> list[str]:
    """Makes the redistribution on a tensor without memory, and names the group of each of its collectives."""
    groups: list[str] = []

    class Listening(DispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op.namespace != "aten" and not isinstance(args[-1], torch.Tensor):
                groups.append(getattr(args[-1], "group_name", args[-1]))
            return op(*args, **kwargs or {})

    with Listening():
        redistribute(torch.empty(shape, dtype=dtype, device="meta"), spec, target)
    return groups
