"""Takes subclasses of Tensor apart, and makes them again, without running their constructors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch


def is_a_wrapper(tensor: torch.Tensor) -> bool:
    """True for a subclass that keeps its values in inner tensors and names those, as DTensor does."""
    return hasattr(type(tensor), "__tensor_flatten__")


def has_own_memory(tensor: torch.Tensor) -> bool:
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not dispatches and not tensor.is_quantized


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()


def plain_parts(tensor: Any) -> Iterator[torch.Tensor]:
    if is_a_wrapper(tensor):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from plain_parts(inner)
    else:
        yield as_plain(tensor) if has_own_memory(tensor) else tensor


def with_class_of(model: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
    return torch.Tensor._make_subclass(type(model), plain, model.requires_grad)


def rewrapped(model: Any, replace: Callable[[Any], Any]) -> torch.Tensor:
    """Makes a wrapper like `model` around what `replace` gives for each of its inner tensors."""
    names, context = model.__tensor_flatten__()
    inner = {name: replace(getattr(model, name)) for name in names}
    made: torch.Tensor = type(model).__tensor_unflatten__(inner, context, model.shape, model.stride())
    return made.requires_grad_(model.requires_grad)
