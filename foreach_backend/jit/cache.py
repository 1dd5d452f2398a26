"""The disk cache. An entry is a file and its checksum; one that fails the check is built again.

Each user writes to a folder of their own. Root's is also read by everyone else, so that an image can bring it filled.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from .. import config
from ..errors import BuildError
from .progress import KERNELS, Notice

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_SCRATCH = "building-"


class UnwritableError(BuildError):
    """This user has no folder to build in."""


class BadLimitError(BuildError, ValueError):
    """Nothing can be built, since it is not known how much room there is."""


def size_limit() -> int:
    try:
        return config.cache_bytes()
    except ValueError as error:
        raise BadLimitError(str(error)) from None


def digest(parts: Iterable[str | bytes]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hashed.hexdigest()[:32]


def find(name: str) -> Path | None:
    for folder in readable_folders():
        if _is_whole(path := folder / name):
            with suppress(OSError):
                os.utime(path)  # for `_evict`
            return path
    return None


def fetch(name: str, build: Callable[[Path], Path], notice: Notice = KERNELS) -> tuple[Path, bool]:
    """The entry's path, and whether this call built it. `build` works in an empty folder and names its product."""
    if path := find(name):
        return path, False
    limit = size_limit()
    try:
        path = _own_folder() / name
        with notice.building(), open(f"{path}.lock", "w") as lock:
            with suppress(OSError):  # The lock only saves work, and some file systems have none.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if _is_whole(path):
                return path, False
            with tempfile.TemporaryDirectory(prefix=f"{_SCRATCH}{name}~", dir=path.parent) as scratch:
                product = build(Path(scratch))
                checksum = Path(scratch) / "checksum"
                checksum.write_text(digest([product.read_bytes()]))
                for made, final in ((checksum, _checksum_file(path)), (product, path)):
                    made.chmod(0o644)
                    made.replace(final)
    except BuildError as error:
        if os.path.exists(config.cache_dir() / "user-0" / name) and (refusal := _why_roots_folder_is_refused()):
            raise BuildError(f"{refusal}. Building it again has failed too: {error}") from None
        raise
    except OSError as error:
        if refusal := _why_roots_folder_is_refused():
            raise UnwritableError(refusal) from None
        raise UnwritableError(
            f"something has to be built, but the cache in {config.cache_dir()} cannot be written ({error.strerror}); "
            "fill it ahead with `python -m foreach_backend build` and a few steps, "
            "or set FOREACH_BACKEND_CACHE_DIR to a writable folder"
        ) from None
    _clear_killed_builds(path.parent)
    _evict(path, limit)
    return path, True


def fetch_bytes(name: str, make: Callable[[], bytes]) -> tuple[bytes, bool]:
    """For what needs no file, and so can also be made where the cache cannot be written."""

    def build(folder: Path) -> Path:
        (folder / "product").write_bytes(make())
        return folder / "product"

    try:
        path, built = fetch(name, build)
        return path.read_bytes(), built
    except (UnwritableError, FileNotFoundError):
        with KERNELS.building():
            return make(), True


def readable_folders() -> list[Path]:
    """Code is loaded from these, so no other ordinary user may be able to write to them."""
    root, user = config.cache_dir(), os.getuid()
    folders = [root / f"user-{user}"] * _is_guarded(root / f"user-{user}", (user,))
    if user and _is_guarded(shared := root / "user-0", (0,)) and not _open_parent(shared):
        folders.append(shared.resolve())
    return folders


def _open_parent(folder: Path) -> Path | None:
    """Whoever may rename a folder on the way could swap it between the check and the load."""
    parents = folder.resolve().parents
    return next((x for x in parents if not _is_guarded(x, (0, os.getuid()), sticky_will_do=True)), None)


def _why_roots_folder_is_refused() -> str | None:
    """What keeps this user from a cache that root has filled, if anything does."""
    shared = config.cache_dir() / "user-0"
    if not os.getuid() or not os.path.isdir(shared):
        return None
    parts = (shared, *(path for _, path in entries(shared)))
    opened = next((part for part in parts if not _is_guarded(part, (0,))), None) or _open_parent(shared)
    if not opened:
        return None
    return (
        f"the filled cache in {config.cache_dir()} is not used, because other users can write to {opened} and "
        "so could change its code; remove that right (chmod go-w), or set FOREACH_BACKEND_CACHE_DIR"
    )


def entries(folder: Path) -> list[tuple[os.stat_result, Path]]:
    """From the least recently used on."""
    found = []
    for checksum in folder.glob("*.sum"):
        with suppress(FileNotFoundError):
            found.append(((path := checksum.with_suffix("")).stat(), path))
    return sorted(found, key=lambda entry: entry[0].st_mtime_ns)


def _is_guarded(path: Path, owners: tuple[int, ...], sticky_will_do: bool = False) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    closed = not status.st_mode & _OTHERS_WRITE or (sticky_will_do and status.st_mode & stat.S_ISVTX)
    return path.is_absolute() and status.st_uid in owners and bool(closed)


def _own_folder() -> Path:
    user = os.getuid()
    folder = config.cache_dir() / f"user-{user}"
    if not folder.is_absolute():
        raise OSError(0, "this user has no home folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_guarded(folder, (user,)):
        raise BuildError(f"other users can write to {folder}; remove it, or set FOREACH_BACKEND_CACHE_DIR")
    if user == 0:
        folder.chmod(0o755)
    return folder


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sum")


def _is_whole(path: Path) -> bool:
    try:
        matches = _checksum_file(path).read_bytes() == digest([path.read_bytes()]).encode()
    except OSError:
        return False
    return matches and _is_guarded(path, (0, os.getuid()))


def _clear_killed_builds(folder: Path) -> None:
    """A live build holds its entry's lock. Where there are no locks, none can be told from a killed one."""
    for scratch in folder.glob(f"{_SCRATCH}*~*"):
        name = scratch.name.removeprefix(_SCRATCH).rpartition("~")[0]
        with suppress(OSError), (folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(scratch, ignore_errors=True)


def _evict(newest: Path, limit: int) -> None:
    """A process that has loaded an entry keeps it when the file goes."""
    found = entries(newest.parent)
    excess = sum(status.st_size for status, _ in found) - limit
    for status, path in found:
        if excess > 0 and path != newest and path.name not in pinned:
            excess -= status.st_size
            for file in (path, _checksum_file(path), Path(f"{path}.lock")):
                file.unlink(missing_ok=True)


# The runtime is loaded once, before any kernel, so it would always look the oldest.
pinned: set[str] = set()
