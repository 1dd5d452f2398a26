"""A program that has no race without us gives the same values with us."""

import asyncio
import logging
import logging.handlers
import multiprocessing
import os
import queue
import socket
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from support import Each, assert_same, check, fell_back, has_reason, independent, lists, with_gradients

import foreach_backend as fb
from foreach_backend import reasons
from foreach_backend.backends import kernels


def _held(lock):
    lock.acquire()
    return lock.release, lock.acquire


def _reentrant_lock():
    (lock := threading.RLock()).acquire()
    return lambda: lock.__exit__(None, None, None), lambda: (lock.acquire(), lock.release())


def _event():
    return (event := threading.Event()).set, event.wait


def _queue(made):
    return lambda: made.put(None), made.get


def _pipe(as_file):
    reading, writing = (open(end, mode) for end, mode in zip(os.pipe(), ("rb", "wb")))
    if as_file:
        return lambda: (writing.write(b"."), writing.flush()), lambda: reading.read(1)
    return lambda: os.write(writing.fileno(), b"."), lambda: os.read(reading.fileno(), 1)


def _closed_pipe():
    reading, writing = (open(end, mode) for end, mode in zip(os.pipe(), ("rb", "wb")))
    return writing.close, reading.read


def _socket():
    ours, theirs = socket.socketpair()
    return lambda: ours.sendall(b"."), lambda: theirs.recv(1)


def _future():
    future = torch.futures.Future()
    return lambda: future.set_result(0), future.wait


def _store():
    store = torch.distributed.HashStore()
    return lambda: store.set("go", "on"), lambda: store.get("go")


def _log_with_an_object():
    logger, records = logging.Logger("queued"), queue.SimpleQueue()
    logger.addHandler(logging.handlers.QueueHandler(records))
    return lambda: logger.warning("save", extra={"what": object()}), records.get


# Each gives what tells the other thread to go on, and what that thread waits with.
SIGNALS = {
    "lock": lambda: _held(threading.Lock()),
    "reentrant lock": _reentrant_lock,
    "semaphore": lambda: _held(threading.Semaphore()),
    "lock of processes": lambda: _held(multiprocessing.get_context("fork").Lock()),
    "event": _event,
    "queue": lambda: _queue(queue.Queue()),
    "simple queue": lambda: _queue(queue.SimpleQueue()),
    "pipe": lambda: _pipe(False),
    "pipe as a file": lambda: _pipe(True),
    "closed pipe": _closed_pipe,
    "socket": _socket,
    "store": _store,
    "log with an object": _log_with_an_object,
    "future of torch's": _future,
}


def beside(tell, listen, finish=lambda done: None):
    """The other thread saves the tensors and refills them. This one only spins meanwhile, which runs nothing."""

    def loop(ps):
        saved = []

        def save():
            saved.append([x.clone() for x in (*ps, *results)])
            torch._foreach_zero_(ps)
            saved.append("done")

        (thread := threading.Thread(target=lambda: (listen(), save()))).start()
        results = [p.add_(1) * 3 for p in ps]
        tell()
        while len(saved) < 2:
            finish(thread)
        thread.join()
        return saved, [result + p for p, result in zip(ps, results)]

    return loop


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("name", SIGNALS)
def test_a_thread_that_is_told_to_go_on(name):
    check("eager", lambda ps: beside(*SIGNALS[name]())(ps), lists(1), launches=2)


@pytest.fixture
def no_preemption():
    """Threads then take turns only where one of them waits, so that nothing comes between a flag and a sleep."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("wait", [lambda thread: time.sleep(0.001), threading.Thread.join], ids=["sleep", "join"])
def test_a_thread_that_polls_while_this_one_waits(wait, no_preemption, monkeypatch):
    def loop(ps):
        flag = []

        def poll():
            while not flag:
                time.sleep(0.001)

        return beside(lambda: flag.append(0), poll, wait)(ps)

    # The other thread finds its flag while the work is still being planned.
    fb.fuse(lambda: fb.jit.runtime.load().forget_schedules())()
    monkeypatch.setattr(kernels, "obtain", lambda requests, own=kernels.obtain: time.sleep(0.05) or own(requests))
    check("eager", loop, lists(1), launches=2)


def test_a_thread_that_is_started():
    def loop(ps):
        results, saved = [p * 3 for p in ps], []
        (thread := threading.Thread(target=lambda: saved.extend(x.clone() for x in results))).start()
        thread.join()
        return saved

    check("eager", loop, lists(1))


def test_work_for_an_event_loop():
    async def copy(xs):
        return await asyncio.to_thread(torch.cat, xs)

    check("eager", lambda ps: asyncio.run(copy([p * 3 for p in ps])), lists(1, [(3,)] * 4))


@pytest.mark.parametrize("wrap", [fb.fuse, pytest.param(independent, marks=pytest.mark.falls_back)])
def test_a_step_that_hands_work_to_a_pool(wrap):
    def train(wrap):
        optimizer = wrap(Each(ps := with_gradients(), lambda self, p: p.sub_(pool.submit(torch.neg, p * 3).result())))
        return [optimizer.step() for _ in range(3)], ps

    with ThreadPoolExecutor(1) as pool:
        assert_same(train(wrap), train(lambda optimizer: optimizer))


def test_a_speculation_tells_no_thread():
    """The thread must hear of each row once, and only when that row is done."""
    (reading, writing), ps = os.pipe(), with_gradients()
    with fb.explain() as report:
        fb.foreach_map(lambda p: (p.mul_(2), os.write(writing, b".")), ps)
    assert os.read(reading, 99) == b"." * len(ps) and has_reason(report, reasons.HANDS_OFF)
    os.close(reading), os.close(writing)


def output_to(path):
    logger = logging.getLogger(f"{__name__}.{path.parent.name}")
    logger.addHandler(handler := logging.FileHandler(path))
    logger.addHandler(logging.handlers.QueueHandler(queue.Queue()))

    def update(p):
        p.mul_(2)
        logger.warning("stepping"), warnings.warn("stepping", stacklevel=1), print("stepping", flush=True)
        return p.add_(1)

    return update, handler


@pytest.mark.filterwarnings("ignore:stepping")
def test_output_neither_flushes_nor_drops_a_record(tmp_path):
    update, handler = output_to(tmp_path / "log")
    check("eager", lambda ps: list(map(update, ps)), lists(1))
    with fb.explain() as report:
        fb.foreach_map(update, with_gradients())
    handler.close()
    assert report.launches == 1 and not fell_back(report), str(report)


def test_numpy_s_draws_flush_nothing():
    check("eager", lambda ps: [p.mul_(2 + 0 * numpy.random.rand()) for p in ps], lists(1))


def test_a_thread_with_tensors_of_its_own_does_not_wait_for_a_build(monkeypatch):
    """It may hold a lock that the build needs."""

    def build(requests, own=kernels.obtain):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.ones(2).sum).result(timeout=60) and own(requests)

    fb.fuse(lambda: fb.jit.runtime.load().forget_schedules())()
    monkeypatch.setattr(kernels, "obtain", build)
    check("eager", lambda ps: ([p * 3 for p in ps], time.sleep(0)), lists(1))


def test_a_report_that_is_read_flushes_nothing():
    ps = [torch.ones(2), torch.ones(2)]
    with fb.explain() as report, fb.fuse():
        torch._foreach_mul_(ps, 2)
        assert report.launches == 0


def test_a_lock_is_released_even_if_the_work_is_interrupted(monkeypatch):
    def interrupt(requests):
        raise KeyboardInterrupt

    lock, ps = threading.Lock(), [torch.ones(2), torch.ones(2)]
    with fb.fuse():
        fb.jit.runtime.load().forget_schedules()
        monkeypatch.setattr(kernels, "obtain", interrupt)
        with pytest.raises(KeyboardInterrupt), lock:
            torch._foreach_mul_(ps, 2)
    assert not lock.locked() and torch.cat(ps).tolist() == [2] * 4
