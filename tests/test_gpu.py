"""What only a real card can show: streams, graphs and several devices."""

import threading

import pytest
import torch
from support import adamw, adamw_inputs, assert_same, check, fused, lists, tensors

import foreach_backend as fb

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


def test_a_side_stream_and_its_events(way):
    ps, side = tensors([(1 << 22,)] * 4, "cuda"), torch.cuda.Stream()
    want = [p * 2 + 1 for p in ps]
    step = fused(way, lambda ps: [p.mul_(2) for p in ps])
    with fb.explain() as report, fb.fuse():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            step(ps)
            done = side.record_event()
        done.wait()
        got = [p + 1 for p in ps]
    assert_same(got, want)
    assert report.launches == 2


def test_graph_capture_and_replay_with_a_device_learning_rate(way):
    def loop(ps, gs, rate):
        for p, g in zip(ps, gs):
            p.sub_(g * (rate / g.abs().max()))

    (ps, gs), rate = lists(2, [(70001,), (5,)], "cuda")(), torch.tensor(0.0, device="cuda")
    want, step, graph = [p.clone() for p in ps], fused(way, loop), torch.cuda.CUDAGraph()
    step(ps, gs, rate)
    with fb.explain() as report, torch.cuda.graph(graph):
        step(ps, gs, rate)
    for value in (0.5, 0.25):
        rate.fill_(value)
        graph.replay()
        loop(want, gs, rate)
    assert_same(ps, want)
    assert report.launches == 2


def test_a_step_does_not_wait_for_the_device(way):
    step, inputs = fused(way, adamw), adamw_inputs(device="cuda")()
    step(*inputs)
    torch.cuda._sleep(2_000_000_000)
    step(*inputs)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_a_list_over_every_device(way):
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    make = lambda: [[tensors([(77,)], device)[0] for device in devices * 2]]
    check(way, lambda ps: [p.mul_(2) + 1 for p in ps], make, launches=len(devices))


def test_a_fresh_thread():
    ps = [torch.ones(3, device="cuda") for _ in range(2)]
    thread = threading.Thread(target=fb.fuse()(lambda: [p.mul_(2) for p in ps]))
    thread.start()
    thread.join()
    assert ps[1].tolist() == [2, 2, 2]
