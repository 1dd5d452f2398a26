"""What differs between devices on the way from a body to a loaded kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from ..ir import Body


class Target(ABC):
    @abstractmethod
    def source(self, body: Body) -> str: ...

    @abstractmethod
    def compile(self, source: str) -> tuple[Path, bool]:
        """The cache entry, and whether this call built it."""

    @abstractmethod
    def load(self, native: Any, path: Path, body: Body) -> None:
        """Gives the runtime's kernel its code, and the device's way to launch it."""
