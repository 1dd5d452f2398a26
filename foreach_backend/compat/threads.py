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
import sys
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


# The locks of these modules protect only their own tables. Some are taken only the first time that a line runs, so a
# flush there would also make a block's bits depend on earlier blocks.
_WITH_PRIVATE_LOCKS = """
    logging warnings _py_warnings functools importlib._bootstrap _frozen_importlib foreach_backend.diagnostics.report
""".split()
_QUEUES = ("queue", "threading", "multiprocessing.queues", "multiprocessing.synchronize")
_PLAIN_VALUES = frozenset((type(None), bool, int, float, str))

# Events, conditions, semaphores, barriers, futures, pools and asyncio are all made of these.
_LOCKS = (_thread.LockType, _thread.RLock, _multiprocessing.SemLock)  # type: ignore[attr-defined]
_STORE = getattr(torch.distributed, "Store", object)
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
        (_STORE, "set multi_set compare_set add append delete_key queue_push"),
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
        (_STORE, "get multi_get wait queue_pop barrier"),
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


def is_private(subject: object) -> bool:
    """True if the call that is about to be made on this lock or queue tells no thread about any tensor."""
    frame = sys._getframe().f_back
    if frame is None or frame.f_globals.get("__name__") in _WITH_PRIVATE_LOCKS:
        return frame is not None
    # NumPy's own generator takes a lock for each draw.
    get_generator = getattr(sys.modules.get("numpy.random"), "get_bit_generator", None)
    if get_generator and subject is get_generator().lock:
        return True
    while frame.f_back and frame.f_globals.get("__name__") in _QUEUES:
        frame = frame.f_back
    # A log that goes through a queue is text by now, unless it was given objects to take along.
    record = frame.f_locals.get("record") if frame.f_globals.get("__name__") == "logging.handlers" else None
    return record is not None and _PLAIN_VALUES.issuperset(map(type, vars(record).values()))
