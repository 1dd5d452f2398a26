"""Runs a check or a probe on a device, apart from the user's work, and keeps its pass in the cache."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from .. import reasons
from ..diagnostics import report
from ..errors import BuildError, Postponed
from ..jit import cache, runtime, toolchain
from . import backend_of


def why_failed(name: str, trial: Callable[[], object], device: torch.device) -> str | None:
    """Raises Postponed if the trial cannot run now. A failure is not kept, so each process finds it anew."""
    entry = f"pass-{toolchain.kernel_key(name, backend_of(device).target(device).model, _sources())}"
    if cache.find(entry):
        return None
    if runtime.load().is_capturing(device):
        raise Postponed(reasons.NEW_IN_CAPTURE)
    # No lock of the cache is held meanwhile: the trial may wait for the trace, whose holder may want the same entry.
    (cause,) = runtime.load().side_by_side([functools.partial(run, trial, device)], 1)
    if cause is None:
        with suppress(BuildError):  # the next process then tries again
            cache.fetch_bytes(entry, name.encode)
    return cause  # type: ignore[no-any-return]


def run(trial: Callable[[], object], device: torch.device) -> str | None:
    """On a new thread, which has none of the caller's modes. Its own report keeps the trial out of the user's."""
    runtime.load().try_features_on_this_thread()
    try:
        with report.explain(), backend_of(device).in_a_trial(device):
            trial()
    except (torch.OutOfMemoryError, MemoryError):
        raise Postponed(reasons.NO_ROOM_TO_CHECK) from None
    except Exception as error:
        kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
        return kind + str(error).partition("\n")[0]
    return None


@functools.cache
def _sources() -> str:
    """A pass also depends on the code that launches, and on the code that judges."""
    own = sorted(Path(__file__).parent.rglob("*.py"))
    return cache.digest([toolchain.sources_digest("runtime"), *map(Path.read_bytes, own)])
