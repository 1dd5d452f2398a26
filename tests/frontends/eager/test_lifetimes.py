"""Blocks beside the interpreter's own events: signals, finalizers, forks, generators, and threads that end."""

import gc
import threading
import weakref

import pytest
import torch
from support import python

import foreach_backend as fb

START = "import os, signal, threading, torch, foreach_backend as fb\nsignal.alarm(300)\n"


@pytest.mark.parametrize(
    "install",
    [
        "signal.signal(signal.SIGVTALRM, read); signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4, 1e-3)",
        "import gc; gc.callbacks.append(read); gc.set_threshold(20)",
    ],
    ids=["signal", "collector"],
)
def test_a_callback_at_any_moment_reads_current_weights(install):
    code = f"""
ps, xs, seen, want = [torch.zeros(3) for _ in range(2)], [torch.ones(99) for _ in range(2)], [], [None]
read = lambda *_: want[0] and seen.append((ps[0][0].item(), ps[1].tolist()[0]) == (want[0], want[0]))
with fb.explain() as report, fb.fuse():
    {install}
    for count, dtype in enumerate([torch.float64, torch.bfloat16, torch.int32], 1):
        want[0] = None
        [p.add_(1) for p in ps]
        want[0] = count
        [x.copy_(x.to(dtype).abs().neg().clamp(min=-2)) for x in xs]
        [x.view(-1, 1).tolist() for x in xs]
want[0] = None
signal.setitimer(signal.ITIMER_VIRTUAL, 0)
print(all(seen), len(seen) > 0, report.launches > 0)
"""
    assert python(START + code).stdout.split() == ["True"] * 3


def test_a_storage_s_finalizer_reads_current_weights():
    ps, seen = [torch.zeros(3) for _ in range(2)], []
    with fb.explain() as report, fb.fuse():
        gs = [torch.ones(3) for _ in ps]
        weakref.finalize(gs[0].untyped_storage(), lambda: seen.append(ps[1].tolist()))
        for p in ps:
            p.add_(gs.pop(0))
    assert seen == [[1, 1, 1]] and report.launches == 1


def test_the_collector_is_left_as_it_was():
    for enabled in (False, True):
        (gc.enable if enabled else gc.disable)()
        with fb.explain(), fb.fuse():
            [x.add(1).tolist() for x in [torch.ones(2).mul(3) for _ in range(2)]]
        assert gc.isenabled() == enabled


def test_a_child_whose_parent_used_threads_but_never_fused():
    code = """
torch.set_num_threads(2)
torch.ones(1 << 22).add_(1)
ps = [torch.zeros(4000) for _ in range(400)]
if os.fork() == 0:
    signal.alarm(120)
    with fb.explain() as report, fb.fuse():
        [p.add_(1) for p in ps]
    os._exit(int(ps[-1][0]) + report.launches)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(START + code).stdout.strip() == "2"


def test_a_thread_that_needs_a_kernel_after_the_main_thread_has_returned():
    code = """
def work():
    threading.main_thread().join()
    with fb.explain() as report, fb.fuse():
        ps = [torch.ones(3).mul_(3) for _ in range(2)]
    print(ps[1].tolist(), report.launches)
with fb.fuse():
    threading.Thread(target=work).start()
"""
    assert python(START + code).stdout.strip() == "[3.0, 3.0, 3.0] 1"


def suspended(ps):
    with fb.fuse():
        for p in ps:
            p.add_(1)
        yield


def test_a_generator_that_is_still_in_a_block_at_exit():
    code = """
import atexit, ctypes
ps = [torch.zeros(3) for _ in range(2)]
cell = ctypes.c_float.from_address(ps[0].data_ptr())
atexit.register(lambda: print(cell.value))
def steps():
    try:
        with fb.fuse():
            [p.add_(1) for p in ps]
            yield
    finally:
        with fb.fuse():
            [p.sub_(1).neg_() for p in ps]
next(generator := steps())
"""
    done = python(START + code)
    assert done.stdout.strip() == "1.0" and "Error" not in done.stderr, done.stderr


def test_a_generator_whose_thread_has_ended():
    ps = [torch.zeros(3) for _ in range(2)]
    thread = threading.Thread(target=next, args=[generator := suspended(ps)])
    with fb.explain() as report:
        thread.start()
        thread.join()
    assert [p.sum().item() for p in ps] == [3, 3] and report.launches == 1
    with fb.explain() as report, fb.fuse():
        generator.close()  # which must not close this thread's block
        [p.add_(1) for p in ps]
    assert [p.sum().item() for p in ps] == [6, 6] and report.launches == 1


def test_a_generator_that_another_thread_finishes():
    ps = [torch.zeros(3) for _ in range(2)]
    next(generator := suspended(ps))
    thread = threading.Thread(target=generator.close)
    thread.start()
    thread.join()
    with fb.explain() as report:
        assert [p.add_(1).sum().item() for p in ps] == [6, 6]
    assert (report.launches, report.unfused_ops) == (0, 0)
    with fb.fuse():
        pass


def test_blocks_that_close_out_of_order():
    ps = [torch.zeros(3) for _ in range(2)]
    first, second = suspended(ps), suspended(ps)
    with fb.explain() as report:
        next(first), next(second), first.close()
        [p.add_(1) for p in ps]
        second.close()
        [p.add_(1) for p in ps]
    assert [p[0].item() for p in ps] == [4, 4] and (report.fused_ops, report.unfused_ops) == (6, 0)
