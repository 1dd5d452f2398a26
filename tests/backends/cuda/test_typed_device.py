"""What the typed device can count: waits, streams, placeholders, launches and memory. `make test` turns it on."""

import re
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from support import (
    LLAMA_7B,
    ROOT,
    Each,
    assert_same,
    check,
    fell_back,
    independent,
    lists,
    python,
    tensors,
    with_gradients,
)
from support.cuda_double import device
from torch.optim import SGD, Adafactor, Adam, AdamW, NAdam

import foreach_backend as fb
from foreach_backend.backends import random_ops

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not device.IS_ON, reason="the typed device is off")]
WAYS = {"a block": fb.fuse, "once per shape": independent}


@pytest.fixture
def counts():
    yield (settings := device.settings())
    settings.dry = 0


def on_device(rate):
    return torch.tensor(rate, device="cuda")


OPTIMIZERS = {
    "loop": partial(AdamW, foreach=False),
    "foreach": partial(AdamW, foreach=True),
    "fused": partial(AdamW, fused=True),
    "capturable loop": partial(Adam, capturable=True, foreach=False),
    "capturable foreach": partial(NAdam, capturable=True, foreach=True),
    "a tensor rate": lambda ps: AdamW(ps, lr=on_device(0.01), capturable=True, foreach=False),
    "a tensor rate, foreach": lambda ps: AdamW(ps, lr=on_device(0.01), capturable=True, foreach=True),
    "a rate on the host": lambda ps: AdamW(ps, lr=torch.tensor(0.01), foreach=False),
    "momentum": partial(SGD, lr=0.1, momentum=0.9),
}


def train(optimizer, counts, scaler=None):
    """Gives all that the steps leave, and how often each has waited."""
    ps, waits = optimizer.param_groups[0]["params"], []
    if scaler:
        scaler.scale(torch.ones((), device="cuda"))
    for step in range(4):
        if scaler:
            ps[3].grad.fill_(torch.inf if step == 1 else 1)
        before = counts.waits
        (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
        waits.append(counts.waits - before)
    return (ps, optimizer.state_dict()["state"]), waits


@pytest.mark.parametrize("scaled", [False, True], ids=["unscaled", "GradScaler"])
@pytest.mark.parametrize("wrap", WAYS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stock_optimizers_match_and_wait_no_more(counts, name, wrap, scaled):
    def run(wrap):
        optimizer = wrap(OPTIMIZERS[name](with_gradients(device="cuda")))
        return train(optimizer, counts, scaled and torch.amp.GradScaler("cuda", init_scale=1.0))

    want, plain_waits = run(lambda optimizer: optimizer)
    with fb.explain() as report:
        got, waits = run(WAYS[wrap])
    assert_same(got, want, exact=False)
    assert all(ours <= plain for ours, plain in zip(waits, plain_waits)), (waits, plain_waits)
    assert name == "fused" or (report.launches >= 3 and not fell_back(report)), str(report)


@pytest.mark.parametrize("foreach", [False, True])
def test_adafactor_never_waits(counts, foreach):
    make = lambda: Adafactor(with_gradients(device="cuda"), foreach=foreach)
    (got, waits), (want, _) = train(independent(make()), counts), train(make(), counts)
    assert_same(got, want, exact=False)
    assert waits == [0] * 4


def test_numbers_and_guards_of_all_rows_take_one_wait(counts):
    def update(self, p):
        if p.grad.max() > 4:
            p.sub_(p.grad)

    assert train(independent(Each(with_gradients(device="cuda"), update)), counts)[1] == [2, 1, 1, 1]
    xs, before = tensors([(3,), (4, 2)] * 9, "cuda"), counts.waits
    peaks = fb.foreach_map(lambda x: (x.max().item(), x.min().item()), xs)
    assert counts.waits == before + 1 and peaks == [(x.max().item(), x.min().item()) for x in xs]


def test_new_state_on_the_device_is_told_apart_without_a_wait(counts):
    def update(self, p):
        if not (state := self.state[p]):
            state["rows"] = torch.full(p.shape[:1], 1.0, device="cuda").mul_(self.rate * 2)
        p.sub_(state["rows"].add_(p.grad.sum()).mean())

    def run(wrap):
        optimizer = wrap(Each(with_gradients(device="cuda"), update))
        optimizer.rate = rate
        return train(optimizer, counts)

    rate = on_device(0.5)
    with fb.explain() as report:
        got = run(independent)
    assert_same(got, run(lambda optimizer: optimizer), exact=False)
    assert got[1] == [0] * 4 and not fell_back(report), str(report)


@pytest.mark.parametrize("make", [partial(torch.full, (), device="cuda"), on_device], ids=["filled", "copied"])
@pytest.mark.falls_back
def test_rows_whose_device_values_differ_are_not_taken_for_alike(make):
    def update(self, p):
        self.position += 1
        p.mul_(make(1.0 + (self.position == 7)))

    def run(wrap):
        wrap(Each(ps := with_gradients(device="cuda"), update, lambda self: setattr(self, "position", 0))).step()
        return ps

    assert_same(run(independent), run(lambda optimizer: optimizer))


def test_no_way_in_waits_even_in_its_first_call(counts):
    def update(p, g):
        return p.sub_(torch.atan2(g, p.abs().amax(0)) / g.norm()) @ g.T

    loop = lambda *columns: list(map(update, *columns))
    for way in (fb.fuse(loop), partial(fb.foreach_map, update), torch.compile(loop, backend="foreach")):
        inputs = lists(2, [(6, 4)] * 4, "cuda")()
        before = counts.waits
        with fb.explain() as report:
            way(*inputs)
        assert counts.waits == before and report.launches > 0


def test_only_a_draw_s_probe_waits(counts):
    noise = fb.fuse(lambda ps: [p.add_(torch.randn_like(p)) for p in ps])
    noise(ps := tensors(device="cuda"))
    before = counts.waits
    with fb.explain() as report:
        noise(ps)
    assert (counts.waits, report.launches, report.unfused_ops) == (before, 1, 0)


def test_launches_go_to_the_stream_of_the_call(counts):
    ps, side = tensors(device="cuda"), torch.Stream("cuda")
    double = lambda ps: [p.mul_(2) for p in ps]
    for way in (double, partial(fb.foreach_map, torch.Tensor.neg_), torch.compile(double, backend="foreach")):
        with fb.fuse():
            with side:
                way(ps)
            negated = [-p for p in ps]
            assert counts.last_stream == side.stream_id != 0
        assert counts.last_stream == 0 and negated


def test_pending_results_have_placeholder_memory(counts):
    xs = tensors([(1 << 16,)] * 3, "cuda")
    held = counts.held_bytes
    with fb.fuse():
        doubled = [x * 2 for x in xs]
        assert all(x.is_cuda for x in doubled) and counts.held_bytes == held
        assert 0 < counts.placeholder_bytes <= 32 << 20
    assert counts.held_bytes == held + sum(x.nbytes for x in xs)
    assert_same(doubled, [x * 2 for x in xs])


def test_a_driver_without_free_pages_costs_no_launch_and_one_result_at_most():
    python("import runpy; runpy.run_path('backends/cuda/without_free_pages.py')", cwd=ROOT / "tests")


def test_draws_do_not_make_cudnn_seed_its_dropout_again(counts, way):
    def loop(ps):
        return [p.add_(torch.randn_like(p)) for p in ps], torch.rand(3, device="cuda")

    before = counts.reseeds
    assert check(way, loop, lists(1, device="cuda"), launches=None, unfused=None).launches > 0
    assert counts.reseeds == before + 2  # `check` seeds twice


def test_a_draw_that_stays_alone_runs_no_python():
    loop = lambda ps: [torch.randn_like(p).cumsum(0) for p in ps]
    check("eager", loop, lists(1, device="cuda"), launches=None, unfused=None)
    ps, ran = tensors(device="cuda"), []
    threading.setprofile(lambda *_: ran.append("a thread"))
    try:
        with (
            mock.patch.object(random_ops.RandomOp, "fill"),
            mock.patch.object(random_ops.runtime, "load", wraps=random_ops.runtime.load) as load,
            fb.fuse(),
        ):
            load.reset_mock()
            loop(ps)
            assert not load.called and not ran
    finally:
        threading.setprofile(None)


def _clipped(ps):
    optimizer = fb.fuse(AdamW(ps))
    return fb.fuse(lambda: (torch.nn.utils.clip_grad_norm_(ps, 1.0), optimizer.step()))


def _factored(ps):
    def update(p, rows, columns):
        squares = p.grad * p.grad
        rows.lerp_(squares.mean(1, keepdim=True), 0.1), columns.lerp_(squares.mean(0), 0.1)
        p.sub_(p.grad * (rows / rows.mean() * columns).rsqrt(), alpha=0.01)

    matrices = [p for p in ps if p.dim() == 2]
    state = [p.new_empty(len(p), 1) for p in matrices], [p.new_empty(p.shape[1]) for p in matrices]
    return partial(fb.foreach_map, update, matrices, *state)


LARGE_STEPS = {
    "AdamW, `fuse(optimizer)`": lambda ps: fb.fuse(AdamW(ps, foreach=False)).step,
    "AdamW, `independent=True`": lambda ps: independent(AdamW(ps)).step,
    "clipping and AdamW in one block": _clipped,
    "factored moments, `foreach_map`": _factored,
    "Adafactor, `fuse(optimizer)`": lambda ps: fb.fuse(Adafactor(ps, foreach=False)).step,
    "Adafactor with `foreach=True`": lambda ps: fb.fuse(Adafactor(ps, foreach=True)).step,
    "noise, in a block": lambda ps: fb.fuse(lambda: [p.add_(torch.randn_like(p), alpha=0.01) for p in ps]),
}


@pytest.mark.parametrize("name", LARGE_STEPS)
def test_a_7b_model_takes_the_launches_and_the_memory_that_the_manual_states(counts, name):
    if name.startswith("noise"):  # its probe needs values
        fb.fuse(torch.randn)(3, device="cuda")
    counts.dry = 1
    ps = [torch.nn.Parameter(torch.empty(shape, device="cuda")) for shape in LLAMA_7B]
    for p in ps:
        p.grad = torch.empty_like(p)
    step = LARGE_STEPS[name](ps)
    for _ in range(3):
        launches, counts.peak_bytes = counts.launches, counts.held_bytes
        step()
    row = f"| {name} | {counts.launches - launches} | {(counts.peak_bytes - counts.held_bytes) / 2**20:.0f} MB |"
    assert row in re.sub(" +", " ", (ROOT / "docs/cuda.md").read_text())
