"""What only a real card can show: streams, graphs and several devices."""

import threading
from functools import partial

import pytest
import torch
from support import (
    FLOATS,
    adamw,
    adamw_inputs,
    assert_same,
    check,
    fell_back,
    fused,
    independent,
    lists,
    tensors,
    with_gradients,
)
from support.cuda_double import device
from support.cuda_rules import RULES
from support.exactness import CUDA_RULES, Inexact

import foreach_backend as fb
from foreach_backend.backends import random_ops
from foreach_backend.ops.random import RandomOp

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(device.IS_ON or not torch.cuda.is_available(), reason="no GPU")]


@pytest.mark.parametrize("draw", RandomOp, ids=lambda draw: draw.name)
def test_every_draw_passes_its_probe(draw):
    assert [
        dtype for dtype in random_ops.DTYPES[draw] if not random_ops.is_exact(draw, dtype, torch.device("cuda", 0))
    ] == []


def test_an_lstm_with_dropout_beside_fused_draws(way):
    def run(wrap):
        torch.manual_seed(0)
        lstm, ps = torch.nn.LSTM(8, 8, 2, dropout=0.5).cuda(), tensors(device="cuda")
        noise = wrap(lambda ps: [p.add_(torch.randn_like(p)) for p in ps])
        return [(lstm(torch.ones(5, 3, 8, device="cuda"))[0], noise(ps)) for _ in range(3)]

    with fb.explain() as report:
        assert_same(run(partial(fused, way)), run(lambda loop: loop))
    assert report.launches == 3


@pytest.mark.parametrize("capturable", [False, True])
def test_an_independent_step_never_waits(capturable):
    rate = torch.tensor(0.01, device="cuda") if capturable else 0.01
    optimizer = independent(torch.optim.AdamW(with_gradients(device="cuda"), lr=rate, capturable=capturable))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with fb.explain() as report:
            [optimizer.step() for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report.launches >= 4 and not fell_back(report), str(report)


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
    make = lambda: [[tensors([(77,)], name)[0] for name in devices * 2]]
    check(way, lambda ps: [p.mul_(2) + 1 for p in ps], make, launches=len(devices))


def test_a_fresh_thread():
    ps = [torch.ones(3, device="cuda") for _ in range(2)]
    thread = threading.Thread(target=fb.fuse()(lambda: [p.mul_(2) for p in ps]))
    thread.start()
    thread.join()
    assert ps[1].tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9)], ids=["AdamW", "SGD"])
def test_stock_optimizers_are_exact(kind, foreach, dtype):
    def run(wrap):
        torch.manual_seed(0)
        ps = tensors(device="cuda", dtype=dtype)
        step = wrap(kind(ps, lr=0.01, weight_decay=0.1, foreach=foreach).step)
        for _ in range(5):
            for p in ps:
                p.grad = torch.randn_like(p)
            step()
        return ps

    with fb.explain() as report:
        assert_same(run(fb.fuse()), run(lambda step: step), exact=CUDA_RULES)
    assert report.launches >= 5


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_calls_that_round_in_their_own_way_are_exact(dtype):
    def loop(rows):
        return [eval(call, {"torch": torch}, row | {"a": row["a"].clone()}) for row in rows for call in RULES]

    def make():
        scalars = {"s": torch.tensor(0.7, dtype=dtype, device="cuda"), "h": torch.tensor(0.7)}
        return [[dict(zip("abc", tensors([(999,)] * 3, "cuda", dtype))) | scalars for _ in range(2)]]

    # Our `_foreach_pow` calls the same `pow` as ATen's.
    check("eager", loop, make, exact=CUDA_RULES | Inexact.FUNCTIONS, launches=None)


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.nonzero])
def test_a_read_waits_for_all_that_its_stream_was_given(wait):
    ps, flag, side = tensors([(1 << 24,)] * 4, "cuda"), torch.ones((), device="cuda"), torch.cuda.Stream()
    want = [p * 2 for p in ps]
    torch.cuda.synchronize()
    with fb.explain() as report, fb.fuse():
        with torch.cuda.stream(side):
            [p.mul_(2) for p in ps]
            wait(flag)
            assert report.launches == 1
        got = [p.flip(0).flip(0) for p in ps]
    assert_same(got, want)


def test_a_jiterator_kernel_reads_current_values():
    negate = torch.cuda.jiterator._create_jit_fn("template <typename T> T negate(T x) { return -x; }")
    check("eager", lambda ps: [negate(x) for x in [p * 2 for p in ps]], lists(1, device="cuda"), unfused=None)


def test_a_block_that_is_open_when_capture_ends():
    ps, graph = [torch.zeros(3, device="cuda") for _ in range(2)], torch.cuda.CUDAGraph()
    with fb.fuse(), torch.cuda.graph(graph):
        [p.add_(1) for p in ps]
    graph.replay(), graph.replay()
    assert ps[1].tolist() == [2, 2, 2]


def test_pinned_tensors_fuse():
    check("eager", lambda ps: [p.mul_(2) for p in ps], lambda: [[p.pin_memory() for p in tensors()]])
