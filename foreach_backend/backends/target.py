"""What differs between devices on the way from a body to a loaded kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from ..ir.body import Body

Code = TypeVar("Code")


class Target(ABC, Generic[Code]):
    # The model of device, with its driver, on which a kernel must pass `check` before use. Empty if none must.
    model = ""

    @abstractmethod
    def source(self, body: Body) -> str: ...

    @abstractmethod
    def compile(self, source: str) -> tuple[Code, bool]:
        """The compiled code, and whether this call built it."""

    @abstractmethod
    def load(self, native: Any, code: Code, body: Body) -> None:
        """Gives the runtime's kernel its code, and the device's way to launch it."""

    def check(
        self, native: Any, body: Body, device: torch.device, before_launch: Callable[[torch.Tensor], object]
    ) -> None:
        """Runs a loaded kernel on memory of its own, which `before_launch` is shown. Raises if a value is wrong."""
