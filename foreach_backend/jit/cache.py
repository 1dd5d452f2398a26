"""The disk cache. An entry is a file and its checksum; one that fails the check is built again."""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock

from .. import config
from ..errors import BuildError


def digest(parts: Iterable[str | bytes]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hashed.hexdigest()[:32]


def fetch(name: str, build: Callable[[Path], Path]) -> tuple[Path, bool]:
    """The entry's path, and whether this call built it. `build` works in an empty folder and names its product."""
    try:
        path = _folder() / name
        if _is_whole(path):
            return path, False
        with FileLock(f"{path}.lock"):
            if _is_whole(path):
                return path, False
            with tempfile.TemporaryDirectory(prefix="building-", dir=path.parent) as scratch:
                product = build(Path(scratch))
                _checksum_file(path).write_text(digest([product.read_bytes()]))
                product.replace(path)
        return path, True
    except OSError as error:
        raise BuildError(
            f"cannot use the kernel cache ({error}); set FOREACH_BACKEND_CACHE_DIR to a writable folder"
        ) from None


def _folder() -> Path:
    """Code is loaded from here, so nobody else may be able to write to it."""
    folder = config.cache_dir() / f"user-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise BuildError(f"other users can write to {folder}; remove it, or set FOREACH_BACKEND_CACHE_DIR")
    return folder


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sum")


def _is_whole(path: Path) -> bool:
    try:
        return _checksum_file(path).read_bytes() == digest([path.read_bytes()]).encode()
    except FileNotFoundError:
        return False
