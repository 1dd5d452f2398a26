"""The native functions by which one thread tells another that it may go on, or waits for it."""

from __future__ import annotations

import _multiprocessing
import _socket
import _thread
import fcntl
import fnmatch
import inspect
import io
import posix
import queue
import select
import signal
import time
from collections.abc import Iterator
from enum import IntEnum

import torch


class Handoff(IntEnum):
    SIGNALS = 0
    WAITS = 1
    # These two hand off only on a pipe or a socket, and not on a file.
    WRITES = 2
    READS = 3


# The locks of these modules guard only their own tables. Some are taken only the first time that a line runs, so a
# flush there would also make a block's bits depend on earlier blocks.
MODULES_WITH_PRIVATE_LOCKS = frozenset(
    (
        *("logging", "warnings", "_py_warnings", "functools", "importlib._bootstrap", "_frozen_importlib"),
        "foreach_backend.diagnostics.report",
    )
)

# Events, conditions, semaphores, barriers, futures, pools and asyncio are all made of these.
_LOCKS = (_thread.LockType, _thread.RLock, _multiprocessing.SemLock)  # type: ignore[attr-defined]
_PATTERNS: dict[Handoff, list[tuple[object, str]]] = {
    Handoff.SIGNALS: [
        *((lock, "release* _release_save __exit__") for lock in _LOCKS),
        (_thread, "start_*"),
        (queue.SimpleQueue, "put*"),
        (_socket.socket, "send* connect* shutdown close"),
        (posix, "eventfd_write kill"),
        (signal, "pthread_kill"),
        (fcntl, "flock lockf"),
        (torch._C.Future, "set_result"),
    ],
    Handoff.WAITS: [
        *((lock, "acquire* __enter__") for lock in _LOCKS),
        (getattr(_thread, "_ThreadHandle", object), "join"),  # from Python 3.13 on
        (queue.SimpleQueue, "get*"),
        (_socket.socket, "recv* _accept"),
        (posix, "eventfd_read sched_yield wait*"),
        (time, "sleep"),
        (select, "select"),
        (type(select.poll()), "poll"),
        (select.epoll, "poll"),
        (torch._C.Future, "wait"),
    ],
    Handoff.WRITES: [(posix, "write writev close"), (io.FileIO, "write close")],
    Handoff.READS: [(posix, "read readv readinto"), (io.FileIO, "read readall readinto")],
}


def handoffs() -> Iterator[tuple[object, Handoff]]:
    for kind, owners in _PATTERNS.items():
        for owner, patterns in owners:
            for name in (name for pattern in patterns.split() for name in fnmatch.filter(vars(owner), pattern)):
                function = inspect.unwrap(getattr(owner, name))
                # What gevent or a test helper has put there is Python, and hands off by calling one of the others.
                if inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
                    yield function, kind
