"""Matrix products need no code of ours on any device: the runtime hands them to torch's batched calls."""

from __future__ import annotations

from typing import Any

from ..ir.body import Body
from ..jit import runtime
from .target import Target


class ProductTarget(Target[None]):
    def source(self, body: Body) -> str:
        return ""

    def compile(self, source: str) -> tuple[None, bool]:
        return None, False

    def load(self, native: Any, code: None, body: Body) -> None:
        runtime.load().load_product_kernel(native)
