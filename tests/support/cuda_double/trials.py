"""Keeps the checks of kernels and the probes of a device out of the double's counters, and counts them apart."""

import ctypes
from typing import NamedTuple

from foreach_backend.backends import trials

from . import Settings, driver

# What a test sets to get a fault or to save time. It is meant for the test's own launches.
_SUSPENDED = ("dry", "fail_next_launch", "most_bytes", "spoil_before_launch")
# These two say what is allocated now, so they stay true.
_LIVE = ("held_bytes", "placeholder_bytes")


class Cost(NamedTuple):
    failure: str | None
    launches: int
    waits: int
    peak_bytes: int


costs = []  # of each trial so far
run_counted = trials.run


def _run(trial, device):
    if not driver.cache_info().currsize:
        return run_counted(trial, device)
    settings, before = driver().double_settings().contents, Settings()
    ctypes.pointer(before)[0] = settings
    for name in _SUSPENDED:
        setattr(settings, name, 0)
    settings.peak_bytes = settings.held_bytes
    try:
        failure = run_counted(trial, device)
        used = settings.launches - before.launches, settings.waits - before.waits
        costs.append(Cost(failure, *used, settings.peak_bytes - before.held_bytes))
        return failure
    finally:
        for name, _ in Settings._fields_:
            if name not in _LIVE:
                setattr(settings, name, getattr(before, name))


def install():
    trials.run = _run
