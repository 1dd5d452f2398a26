"""The parts that lean on torch's private API. Each is on only if this torch passes its probe."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

import torch

from .. import reasons
from ..errors import BuildError, Unfusable, fall_back
from ..reasons import Reason
from . import cache, toolchain

_COMPAT = Path(__file__).parent.parent / "compat"


class Feature:
    """`prepare` runs once in each process, and `probe` until it has passed once for this build of torch.

    A probe that cannot be made now raises Unfusable. The feature is then off until it is asked for again.
    """

    def __init__(self, name: str, prepare: Callable[[], object], probe: Callable[[], object]) -> None:
        self.name, self._prepare, self._probe = name, functools.cache(prepare), probe

    def why_off(self) -> Reason | None:
        """Also tells the user, if it is off for good."""
        try:
            if self._failure:
                fall_back(self._failure)
        except Unfusable as obstacle:
            return obstacle.reason
        return self._failure

    def check(self) -> Reason | None:
        """Why it is off, without a word to the user."""
        try:
            return self._failure
        except Unfusable as obstacle:
            return obstacle.reason

    @functools.cached_property
    def _failure(self) -> Reason | None:
        try:
            self._prepare()
            cache.fetch_bytes(f"probe-{toolchain.build_key(self.name, _sources())}", self._pass_probe)
        except BuildError as error:
            return error.reason
        except Unfusable:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return reasons.FAILED_PROBE.format(self.name, torch.__version__, cause)
        return None

    def _pass_probe(self) -> bytes:
        self._probe()
        return self.name.encode()


@functools.cache
def _sources() -> str:
    return cache.digest(
        [*map(toolchain.sources_digest, ("runtime", "kernel")), *map(Path.read_bytes, sorted(_COMPAT.glob("*.py")))]
    )
