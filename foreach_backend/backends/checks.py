"""Keeps a kernel from the user's tensors until it has passed its check on their device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import reasons
from ..errors import BuildError, Declined, Postponed, fall_back
from ..ir.body import Body
from ..jit import cache
from ..reasons import Reason
from . import backend_of, device_features, trials
from .target import Target

# One fault may spoil many kernels, so only the first on each device is warned of. Reports name them all.
_first_failures: dict[torch.device, Reason] = {}


class Check:
    def __init__(self, target: Target[Any], code: Any, native: Any, body: Body, device: torch.device, name: str):
        self._run: Callable[..., None] = partial(target.check, native, body, device)
        self._key = cache.digest([bytes(code), str(body)])
        self._device, self._name, self._model = device, name, target.model
        self._is_done = False
        self._failure: Declined | None = None
        self.needs_default_stream = False

    def why_barred(self) -> BuildError | None:
        """From the current stream. It runs the check if that is still to do, and tells the user of a failure."""
        try:
            if not self._is_done:
                self._settle()
        except Postponed as error:
            return error
        if self._failure:
            fall_back(_first_failures.setdefault(self._device, self._failure.reason))
        elif self.needs_default_stream and torch.accelerator.current_stream(self._device).stream_id:
            return Postponed(reasons.ON_A_SIDE_STREAM)
        return self._failure

    def _settle(self) -> None:
        if cause := trials.why_failed(self._key, partial(self._run, lambda memory: None), self._device):
            where = f"{self._model}, with torch {torch.__version__}"
            self._failure = Declined(reasons.FAILED_CHECK.format(self._name, where, cause))
        elif backend_of(self._device).has_streams:
            self.needs_default_stream = not device_features.takes_side_streams(self._run, self._device)
        self._is_done = True
