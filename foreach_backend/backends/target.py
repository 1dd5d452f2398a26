"""What differs between devices on the way from a body to a loaded kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from ..ir.body import Body

Code = TypeVar("Code")


class Target(ABC, Generic[Code]):
    @abstractmethod
    def source(self, body: Body) -> str: ...

    @abstractmethod
    def compile(self, source: str) -> tuple[Code, bool]:
        """The compiled code, and whether this call built it."""

    @abstractmethod
    def load(self, native: Any, code: Code, body: Body) -> None:
        """Gives the runtime's kernel its code, and the device's way to launch it."""
