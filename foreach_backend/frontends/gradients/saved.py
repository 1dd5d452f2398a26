"""Holds a tensor for a backward pass, with the checks that autograd makes on a saved tensor."""

from __future__ import annotations

from typing import Any

import torch

from ...compat import aten, autograd


class Saved:
    """Takes the place of `save_for_backward`, which frees all of a node's tensors in its first backward pass.

    Eager's graph frees only those that the pass has used, so `first.backward()` may be followed by `second.backward()`.
    """

    __slots__ = ("_packed", "_unpack", "_version")

    def __init__(self, tensor: torch.Tensor, hooks: tuple[autograd.Hook, autograd.Hook] | None) -> None:
        self._version: int | None = aten.version(tensor)
        self._packed: Any = hooks[0](tensor) if hooks else tensor
        self._unpack = hooks[1] if hooks else None

    def take(self, keep: bool) -> torch.Tensor:
        if self._version is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors have been freed. "
                "Give retain_graph=True to the earlier call."
            )
        tensor = self._unpack(self._packed) if self._unpack else self._packed
        if not self._unpack and aten.version(tensor) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a tensor of size {list(tensor.shape)} is at version {aten.version(tensor)}, not {self._version}"
            )
        if not keep:
            self._packed = self._version = None
        return tensor
