"""A long wait for builds is announced once."""

import sys
import time

import pytest
import torch

from foreach_backend.backends import kernels
from foreach_backend.jit import progress, runtime


@pytest.fixture
def notice(monkeypatch):
    monkeypatch.setattr(progress, "_TICK", 0.001)
    monkeypatch.setattr(
        progress, "time", clock := type("Clock", (), {"now": 100.0, "monotonic": lambda self: self.now})()
    )

    own, shown = progress.Notice("building"), []
    show = own._show
    own._show = lambda seconds: (show(seconds), shown.append(seconds))

    def build(seconds):
        with own.building():
            clock.now += seconds
            wanted = len(shown) + 2  # one tick may have read the clock already
            while len(shown) < wanted:
                time.sleep(0.001)

    return build, clock


def test_short_builds_add_up_to_one_wait(notice, capsys):
    build, clock = notice
    build(1.5)
    clock.now += 5
    build(1.5)
    assert capsys.readouterr().err == ""
    build(1.5), build(3)
    clock.now += 5
    build(3)
    assert capsys.readouterr().err == "foreach_backend: building\n"


def test_a_terminal_shows_progress(notice, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    notice[0](3), notice[0](4)
    text = capsys.readouterr().err
    assert text.count("building") == 1 and "7 s, 1 built" in text and text.endswith("\r\x1b[K")


def test_builds_use_the_cores_whatever_torch_may(monkeypatch):
    asked = []
    monkeypatch.setattr(runtime.load(), "side_by_side", lambda jobs, threads: asked.append(threads) or ())
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(24))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(kernels, "_find", lambda request: "a kernel" if asked else None)
    monkeypatch.setattr(kernels, "_is_captured", lambda request: False)
    monkeypatch.setattr(kernels, "_admit", lambda kernel: kernel)
    assert kernels.obtain(["a request"]) == ["a kernel"] and asked == [24]
