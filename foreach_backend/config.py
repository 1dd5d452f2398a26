"""The environment variables, read at each use so that a running program can change them."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def _flag(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def disabled() -> bool:
    return _flag("FOREACH_BACKEND_DISABLE")


def strict() -> bool:
    return _flag("FOREACH_BACKEND_STRICT")


def print_source() -> bool:
    return _flag("FOREACH_BACKEND_PRINT_SOURCE")


def _bytes(name: str, megabytes: int) -> int:
    text = os.environ.get(name) or str(megabytes)
    if not text.isdecimal():
        raise ValueError(f"{name} must be a whole number of megabytes, not {text!r}")
    return min(int(text), 1 << 36) << 20


def cache_bytes() -> int:
    return _bytes("FOREACH_BACKEND_CACHE_MB", 1024)


def memory_allowance() -> int:
    """How far the peak may lie above the plain loop's."""
    return _bytes("FOREACH_BACKEND_MEMORY_MB", 64)


def cache_dir() -> Path:
    chosen = os.environ.get("FOREACH_BACKEND_CACHE_DIR")
    try:
        return Path(chosen).expanduser().absolute() if chosen else user_cache_path("foreach_backend")
    except RuntimeError:  # there is no home folder, and a relative path says so
        return Path("~")
