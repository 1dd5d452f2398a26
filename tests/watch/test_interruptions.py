"""Signals, other threads and forks that come in the middle of a speculation."""

import _thread
import collections
import copy
import gc
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import types

import pytest
import torch
from support import Each, assert_same, fell_back, independent, with_gradients
from support.state_places import WATCHED

import foreach_backend as fb
from foreach_backend.backends import kernels


@pytest.fixture
def meanwhile():
    """Gives a function for a step to call. Its first call spins while another thread does something.

    A lock or a pipe would drop the speculation, so the two speak by the sizes of files, which count as output.
    """
    threads, is_over = [], threading.Event()
    with tempfile.TemporaryFile() as orders, tempfile.TemporaryFile() as answers:
        order, answer = orders.fileno(), answers.fileno()

        def wait():
            os.write(order, b".")
            while not os.lseek(answer, 0, os.SEEK_CUR):
                pass
            return True

        def start(action):
            def serve():
                while not (os.lseek(order, 0, os.SEEK_CUR) or is_over.wait(0.001)):
                    pass
                try:
                    action()
                finally:
                    os.write(answer, b".")
                is_over.wait()

            threads.append(threading.Thread(target=serve))
            threads[0].start()
            return wait

        yield start
        is_over.set(), threads[0].join()


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    """A shell makes a background job ignore it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.fixture
def on_signal():
    earlier = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, lambda *_: handler())
    signal.signal(signal.SIGUSR1, earlier)


def send(number):
    signal.pthread_kill(threading.main_thread().ident, number)


def test_a_thread_sees_every_parameter(meanwhile):
    class Slow(torch.optim.SGD):
        wait = staticmethod(lambda: None)

        def step(self):
            self.wait()
            super().step()

    optimizer, saved = independent(Slow(ps := with_gradients(), momentum=0.5)), []
    optimizer.step()
    want = copy.deepcopy(optimizer.state_dict())
    optimizer.wait = meanwhile(lambda: saved.append(copy.deepcopy(optimizer.state_dict())))
    with fb.explain() as report:
        optimizer.step()
    assert_same(saved, [want])
    assert len(want["state"]) == len(ps) and not fell_back(report)


@pytest.mark.parametrize("dropped", [False, pytest.param(True, marks=pytest.mark.falls_back)])
def test_what_a_thread_sets_stays_set(meanwhile, dropped):
    flags, requests, settings, stop = {"stop": False, "steps": 0}, [], types.SimpleNamespace(stop=False), False

    def ask():
        nonlocal stop
        flags["stop"] = settings.stop = optimizer.stop = optimizer.param_groups[0]["stop"] = stop = True
        requests.append("stop")

    def begin(self):
        flags["steps"] += 1
        wait()
        return flags["stop"], requests, settings.stop, self.stop, stop

    wait = meanwhile(ask)
    optimizer = Each(with_gradients(), lambda self, p: dropped and p.tolist(), begin)
    optimizer.stop = False
    independent(optimizer).step()
    assert (flags, requests) == ({"stop": True, "steps": 1}, ["stop"])
    assert settings.stop and optimizer.stop and optimizer.param_groups[0]["stop"] and stop


@pytest.mark.parametrize("name", WATCHED)
def test_a_speculation_s_own_writes_are_undone_beside_another_thread(meanwhile, name):
    meanwhile(lambda: None)
    (add, read), ps = WATCHED[name](), with_gradients()
    before = read()
    fb.foreach_map(lambda p: add(1), ps)
    assert read() == before + len(ps)


ARRAYS = ("an ndarray", "an array", "a bytearray")


@pytest.mark.parametrize("name", WATCHED)
def test_own_writes_are_undone_though_another_thread_has_run_between_them(meanwhile, name):
    (add, read), ps = WATCHED[name](), with_gradients()
    wait, before = meanwhile(lambda: None), read()
    fb.foreach_map(lambda p: (add(1), wait(), add(2)) and None, ps)
    assert read() == before + 3 * len(ps)


@pytest.mark.parametrize("name", [name for name in WATCHED if name not in ARRAYS])
@pytest.mark.parametrize("also", [0, 1], ids=["is only read", "is written afterwards"])
def test_a_thread_s_single_write_stays(meanwhile, name, also):
    (add, read), ps = WATCHED[name](), with_gradients()
    add(0)
    wait, before = meanwhile(lambda: add(100)), read()
    with fb.explain() as report:
        fb.foreach_map(lambda p: (read(), wait(), also and add(also), p * 2)[-1], ps)
    assert read() == before + 100 + also * len(ps)
    assert fell_back(report) == bool(also), str(report)


@pytest.mark.parametrize("kind", [list, collections.deque])
def test_a_log_that_both_threads_append_to(meanwhile, kind):
    log, ps = kind(["old"]), with_gradients()
    wait = meanwhile(lambda: log.append("theirs"))
    fb.foreach_map(lambda p: (log.append("begin"), wait(), log.append("end")), ps)
    assert list(log) == ["old", "theirs", *["begin", "end"] * len(ps)]


def test_a_full_window_that_both_threads_append_to(meanwhile):
    window, ps = collections.deque(range(5), maxlen=5), with_gradients()[:3]
    wait = meanwhile(lambda: window.append("theirs"))
    fb.foreach_map(lambda p: (window.append("ours"), wait()), ps)
    assert list(window) == [4, "theirs", *["ours"] * 3]


def test_an_append_is_undone_though_an_earlier_item_has_gone(meanwhile):
    log, ps = ["old", "theirs"], with_gradients()
    wait = meanwhile(lambda: log.remove("theirs"))
    fb.foreach_map(lambda p: (log.append("ours"), wait()), ps)
    assert log == ["old", *["ours"] * len(ps)]


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_a_key_that_another_thread_adds_stays_last(meanwhile, kind):
    cache = kind(x=1, y=2)
    wait = meanwhile(lambda: cache.update(z=3))
    fb.foreach_map(lambda p: (cache.pop("x", 0), wait()), with_gradients())
    assert list(cache) == ["y", "z"]


def test_a_thread_s_write_stays_in_globals_with_an_odd_key(meanwhile):
    variables = {"n": 0, 1: 1}
    variables["wait"] = meanwhile(lambda: variables.update(n=5))
    fb.foreach_map(eval("lambda p: wait() and n", variables), with_gradients())
    assert variables["n"] == 5


def test_an_array_may_be_resized(meanwhile):
    numpy = pytest.importorskip("numpy")
    own, theirs = numpy.zeros(500_000), numpy.zeros(500_000)
    wait = meanwhile(lambda: theirs.resize(10, refcheck=False))
    shrink = lambda p: (theirs.ndim, wait(), own.resize(10, refcheck=False))
    with pytest.raises(RuntimeError, match="another thread"):
        fb.foreach_map(shrink, with_gradients())
    fb.foreach_map(shrink, with_gradients())
    assert len(own) == len(theirs) == 10


def test_a_request_that_a_dropped_speculation_has_taken_is_put_back(meanwhile):
    requests, served = {}, []
    wait = meanwhile(lambda: requests.update(save=True))
    fb.foreach_map(lambda p: wait() and requests.pop("save", False) and served.append("save"), with_gradients())
    assert (requests, served) == ({}, ["save"])


@pytest.mark.parametrize("name", ["a dict", "a list", "a closure", "slots", "a class's attribute", *ARRAYS])
def test_writes_that_cannot_be_told_apart_are_an_error(meanwhile, name):
    (add, _), others = WATCHED[name](), []
    wait = meanwhile(lambda: add(100))
    with pytest.raises(RuntimeError, match="another thread"):
        fb.foreach_map(lambda p: (add(1), others.append(0), wait()), with_gradients())
    assert others == []


def test_a_proxy_that_was_put_aside_while_another_thread_ran_is_not_kept(meanwhile):
    wait, aside = meanwhile(lambda: None), []
    with fb.explain() as report:
        fb.foreach_map(lambda p: (aside.append(p * 2), wait(), aside.pop() + 1)[-1], with_gradients())
    assert not fell_back(report), str(report)


def test_an_idle_thread_costs_no_fusion_and_no_recording(meanwhile, capsys):
    def run():
        history = []
        optimizer = independent(Each(with_gradients(), begin=lambda self: print("recorded") or history.append(0)))
        with fb.explain() as report:
            for _ in range(4):
                optimizer.step()
        return history, fell_back(report), capsys.readouterr().out

    want = run()
    meanwhile(lambda: None)
    assert run() == want and want[:2] == ([0] * 4, False)


def test_a_busy_thread_and_a_step_that_write_one_dict():
    stats, log, made, done = {"steps": 0, "seen": 0}, [], itertools.count(), threading.Event()

    def count():
        while not done.is_set():
            stats["seen"] += 1
            next(made)

    def begin(self):
        stats["steps"] += 1
        log.append(stats["steps"])
        all(True for _ in range(20_000))

    optimizer, interval = independent(Each(with_gradients(), begin=begin)), sys.getswitchinterval()
    optimizer.step()
    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=count)).start()
    try:
        for _ in range(10):
            optimizer.step()
            fb.foreach_map(begin, [torch.ones(1)] * 2)
    finally:
        done.set(), thread.join(), sys.setswitchinterval(interval)
    assert (stats, log) == ({"steps": 31, "seen": next(made)}, list(range(1, 32)))


def test_a_busy_thread_loses_no_write():
    stats, made, done = {"rate": 2, "seen": 0}, itertools.count(), threading.Event()

    def count():
        while not done.wait(0.0002):
            stats["seen"] += 1
            next(made)

    (thread := threading.Thread(target=count)).start()
    try:
        fb.foreach_map(lambda p: all(True for _ in range(100_000)) and p * stats["rate"], with_gradients([(2,)] * 3))
    finally:
        done.set(), thread.join()
    assert stats["seen"] == next(made) > 0


def test_a_list_that_a_thread_empties(meanwhile):
    ps, seen = with_gradients(), []
    wait = meanwhile(ps.clear)
    assert fb.foreach_map(lambda p: seen.append(wait()), ps) == seen == []


@pytest.mark.parametrize("way", ["step", "map"])
def test_a_handler_waits_for_the_end_of_the_call(meanwhile, on_signal, way):
    ps, seen = with_gradients(), []
    want = [p * 2 for p in ps]
    on_signal(lambda: seen.append([p.detach().clone() for p in ps]))
    wait = meanwhile(lambda: send(signal.SIGUSR1))
    with fb.explain() as report:
        if way == "map":
            fb.foreach_map(lambda p: wait() and p.mul_(2), ps)
        else:
            independent(Each(ps, lambda self, p: wait() and p.mul_(2))).step()
    assert_same(seen, [want])
    assert not fell_back(report)


@pytest.mark.parametrize("how", ["a signal", "two signals", "a simulated one", "raised by the planner"])
def test_ctrl_c_during_a_build_leaves_weights_and_state_in_step(how, monkeypatch):
    obtain = kernels.obtain

    def interrupted(requests):
        if how == "raised by the planner":
            raise KeyboardInterrupt
        for _ in range(1 + (how == "two signals")):
            _thread.interrupt_main() if how == "a simulated one" else send(signal.SIGINT)
            threading.Event().wait(0.01)
        return obtain(requests)

    plain, ours = (torch.optim.SGD(with_gradients(), lr=0.5, momentum=0.5) for _ in range(2))
    plain.step(), fb.fuse(lambda: None)()
    kernels.runtime.load().forget_schedules()
    monkeypatch.setattr(kernels, "obtain", interrupted)
    with pytest.raises(KeyboardInterrupt):
        independent(ours).step()
        threading.Event().wait(1)
    assert_same(*((x.param_groups[0]["params"], x.state_dict()["state"]) for x in (ours, plain)))


def test_a_second_ctrl_c_ends_a_function_that_never_would(meanwhile):
    def press_twice():
        send(signal.SIGINT), threading.Event().wait(0.05), send(signal.SIGINT)

    def forever(p):
        wait()
        while True:
            pass

    wait = meanwhile(press_twice)
    with pytest.raises(KeyboardInterrupt):
        fb.foreach_map(forever, with_gradients())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_that_is_forked_meanwhile_has_its_collector_and_its_signals(meanwhile, on_signal):
    statuses, seen = [], []

    def fork():
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGUSR1)
            os._exit(gc.isenabled() + 2 * len(seen))
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    on_signal(lambda: seen.append(0))
    wait = meanwhile(fork)
    fb.foreach_map(lambda p: wait() and p * 2, with_gradients())
    assert statuses == [3]


def test_another_thread_s_normal_numbers_are_left_alone(meanwhile):
    random.seed(0)
    want = [random.gauss(0, 1) for _ in range(2)]
    random.seed(0)
    got = []
    wait = meanwhile(lambda: got.append(random.gauss(0, 1)))
    with fb.explain() as report:
        fb.foreach_map(lambda p: wait() and p * 2, with_gradients())
    assert [*got, random.gauss(0, 1)] == want and not fell_back(report)


@pytest.mark.parametrize("leaves", [False, True], ids=["stays", "leaves meanwhile"])
def test_a_thread_in_a_compiled_function_hides_no_code(meanwhile, leaves):
    inside, leave, seen = threading.Event(), threading.Event(), []
    stay = torch._dynamo.run(lambda: (inside.set(), leave.wait()))
    (thread := threading.Thread(target=stay)).start()
    inside.wait()
    wait = meanwhile(lambda: leaves and (leave.set(), thread.join()))
    count = lambda: seen.append(0)
    with fb.explain() as report:
        fb.foreach_map(lambda p: p * 2, with_gradients())
    fb.foreach_map(lambda p: wait() and count(), with_gradients())
    leave.set(), thread.join()
    assert len(seen) == 18 and not fell_back(report)
