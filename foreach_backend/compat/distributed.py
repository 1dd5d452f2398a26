"""What speculations need of DTensor and of torch's functional collectives."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch

# `to_local` asks for it, and every sharded parameter has it.
PARAMETER_MARK = "_is_param"
DTENSOR_MODULE = "torch.distributed.tensor"

_COLLECTIVES = {
    "_c10d_functional": ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"),
    "_dtensor": ("shard_dim_alltoall",),
}
_PLACEMENTS = frozenset(("Shard", "_StridedShard", "Replicate", "Partial", "_NormPartial"))


def dtensor_parts() -> tuple[type, Callable[[Any], int | None], CodeType, CodeType] | None:
    """DTensor, what names a field of its specs, the code that shards a new op, and the code that keeps a mask.

    None if DTensor is not as known.
    """
    try:
        kind = sys.modules[DTENSOR_MODULE].DTensor
        propagate = type(kind._op_dispatcher.sharding_propagator).propagate_op_sharding_non_cached.__code__
        keep_mask = sys.modules[f"{DTENSOR_MODULE}._ops._mask_buffer"].MaskBuffer.materialize_mask.__code__
    except (AttributeError, KeyError):
        return None
    is_as_known = sorted(kind.__slots__) == ["_local_tensor", "_spec"]
    return (kind, _name_of_field, propagate, keep_mask) if is_as_known else None


def _name_of_field(field: Any) -> int | None:
    return hash(repr(field)) if _shows_in_full(field) else None


def _shows_in_full(value: Any) -> bool:
    """True for what cannot change, and differs from others only as its `repr` does."""
    if isinstance(value, tuple):
        return all(map(_shows_in_full, value))
    is_placement = type(value).__name__ in _PLACEMENTS and type(value).__module__.startswith(DTENSOR_MODULE)
    return is_placement or type(value) in (int, bool, type(None), torch.dtype)


def sharding_types() -> tuple[type, ...]:
    """Their instances change only in the hash that they cache."""
    specs = sys.modules.get(f"{DTENSOR_MODULE}._dtensor_spec")
    return tuple(kind for name in ("DTensorSpec", "Placement") if (kind := getattr(specs, name, None)))


def local_parts(value: Any) -> tuple[Any, torch.Tensor] | None:
    """The spec and the local tensor, if it is a DTensor."""
    is_dtensor = type(value) is getattr(sys.modules.get(DTENSOR_MODULE), "DTensor", None)
    return (value._spec, value._local_tensor) if is_dtensor else None


def has_dtensor(values: Iterable[Any]) -> bool:
    kind = getattr(sys.modules.get(DTENSOR_MODULE), "DTensor", None)
    return kind is not None and kind in map(type, values)


def is_dtensor_method(code: CodeType) -> bool:
    """Like DTensor's handler, these call none of the user's code, and change nothing but caches."""
    names = ("to_local", "from_local", "redistribute", "full_tensor", "distribute_tensor")
    return code.co_name in names and code.co_filename.endswith("torch/distributed/tensor/_api.py")


def group_named(name: Any) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name)


def before_each_collective(callback: Callable[[str, torch.device], None], device_types: Iterable[str]) -> object:
    """Calls back with a group's name before each collective that could be batched, for as long as the result lives."""
    libraries = {space: torch.library.Library(space, "IMPL") for space in _COLLECTIVES}

    # `call_boxed` and `redispatch` keep the GIL, for which a thread of gloo's may be waiting with its queue locked.
    def kernel(op: Any, tensor: torch.Tensor, *arguments: Any) -> Any:
        if isinstance(arguments[-1], str):
            callback(arguments[-1], tensor.device)
        return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, tensor, *arguments)

    for key in map(torch._C._dispatch_key_for_device, device_types):
        for space, names in _COLLECTIVES.items():
            for name in names:
                op = getattr(getattr(torch.ops, space), name).default
                libraries[space].impl(name, functools.partial(kernel, op), key)
    return libraries
