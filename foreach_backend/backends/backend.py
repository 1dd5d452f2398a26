"""All that the rest of the package may know of a type of device. The runtime's half is csrc/runtime/core/backend.h."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..ops.kernel_rules import KernelRules
from ..reasons import Reason
from .target import Target


class Backend(ABC):
    rules: KernelRules
    max_product_work: int
    # The host reads an index before a launch, so it knows whether a position repeats and which write must win.
    reads_indices_on_host = False
    # Divisions and math functions cost little beside memory, so they may be repeated for each element of a broadcast.
    has_cheap_math = False
    # Waves are cut to fit the processor's cache.
    has_cached_waves = False
    # Its kernels can keep in a register an operand that is broadcast along the innermost dimension.
    takes_splats = False
    has_streams = False

    @abstractmethod
    def devices(self) -> list[torch.device]:
        """Those of this machine that kernels can run on."""

    @abstractmethod
    def describe(self, device: torch.device) -> str:
        """For `python -m foreach_backend info`. It builds nothing."""

    @abstractmethod
    def target(self, device: torch.device) -> Target[Any]: ...

    def why_unsupported(self) -> Reason | None:
        return None

    def prepare(self) -> None:  # noqa: B027
        """Comes before an op is recorded on one of its devices. Raises BuildError."""

    def is_in_use(self) -> bool:
        """False if no tensor can be on one of its devices yet."""
        return True

    def is_capturing(self) -> bool:
        """True while launches go into a graph, and do not run."""
        return False

    def in_a_trial(self, device: torch.device) -> AbstractContextManager[None]:
        """Readies a new thread for a check or a probe. Inside, the host may wait even if torch is to refuse that."""
        return nullcontext()

    def random_probe(self, device: torch.device) -> tuple[str, list[int]] | None:
        """If its kernels can draw random numbers: the model of the device, and the sizes to compare with ATen's."""
        return None
