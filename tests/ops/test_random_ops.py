"""Random numbers. On the CPU they are ATen's. The CUDA kernels run in the double, against a model of ATen's grid."""

import re
from unittest import mock

import pytest
import torch
from support import assert_same, check, cuda_double, fused, lists
from support.cuda_draws import GRID, SEED, Model, drawing_as_on_cuda, philox

import foreach_backend as fb
from foreach_backend.backends.cuda import codegen, nvrtc
from foreach_backend.backends.cuda.target import CudaTarget
from foreach_backend.ops.random import RandomOp

CALLS = {
    "rand": lambda p: torch.rand(p.shape, device=p.device),
    "randn": lambda p: torch.randn(*p.shape, device=p.device),
    "randint": lambda p: torch.randint(-3, 99, p.shape, device=p.device),
    "rand_like": torch.rand_like,
    "randn_like": lambda p: torch.randn_like(p * 2),
    "randint_like": lambda p: torch.randint_like(p.view(torch.int32) + 1, 1 << 16),
    "uniform_": lambda p: torch.empty_like(p).uniform_(-0.5, 2),
    "normal_": lambda p: torch.empty_like(p).normal_(1, std=0.3),
    "bernoulli": lambda p: torch.bernoulli(p, 0.3),
    "random_": lambda p: torch.empty_like(p).random_(7),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_values_and_the_generator_are_the_plain_loop_s(way, device, name):
    if (way, name) == ("compile", "random_"):
        pytest.skip("Dynamo does not trace it")

    def loop(ps, gs):
        for p, g in zip(ps, gs):
            g.mul_(0.5)
            p.add_(g * CALLS[name](p))
        return torch.rand(3, device=device)

    report = check(way, loop, lists(2, device=device), launches=None, unfused=None)
    assert 0 < report.launches <= 3 and report.unfused_ops <= 7, str(report)


@pytest.mark.parametrize(("low", "high"), [(0, 1 << 16), (-7, 1000), (5, 1 << 28), (0, 1 << 30)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_many_integers_on_the_cpu(dtype, low, high):
    def loop(ps):
        noise = [torch.randint_like(p + 1, low, high) for p in ps]
        kept = [p.clone().add_(1).random_(low, high) for p in ps]
        return [p.add_(x) for p, x in zip(ps, noise)], kept, [x._version for x in noise + kept], torch.randn(3)

    make = lambda: [
        [torch.zeros(shape, dtype=dtype) for shape in [(5000,), (70, 90)]] + [torch.zeros(70, 90, dtype=dtype).t()]
    ]
    assert check("eager", loop, make, launches=None, unfused=None).launches > 0


def test_a_generator_can_be_read_saved_and_seeded_inside_a_block(device):
    def loop(ps):
        own, seen = torch.Generator(device).manual_seed(3), []
        for at, p in enumerate(ps):
            seen.append(own.get_state())
            p.mul_(2).add_(torch.randn(p.shape, generator=own, device=device))
            own.manual_seed(9) if at == 1 else own.set_state(seen[0]) if at == 3 else None
        return seen

    assert check("eager", loop, lists(1, device=device), launches=None, unfused=None).launches > 0


COUNTS = [5, 700, 4 * GRID, 9 * GRID + 3]


def test_the_model_gives_philox_s_published_vector():
    ones = 0xFFFFFFFF
    assert philox([ones] * 4, [ones] * 2).tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.fixture
def stream(double):
    with drawing_as_on_cuda(double) as generator:
        yield generator


NUMBERS = {
    RandomOp.UNIFORM: (-0.5, 2),
    RandomOp.NORMAL: (1, 0.25),
    RandomOp.BERNOULLI: (0.3, 0),
    RandomOp.INTEGERS: (-3, 65533),
}


@pytest.mark.parametrize("draw", RandomOp, ids=lambda draw: draw.name)
def test_cuda_kernels_draw_as_aten_s_grid_does(way, stream, draw):
    if (way, draw) == ("compile", RandomOp.INTEGERS):
        pytest.skip("Dynamo does not trace `random_`")
    own = stream if way == "eager" else None
    ps, model = [torch.zeros(count) for count in COUNTS] + [torch.zeros(9 * GRID + 1)[1:]], Model()
    with fb.explain() as report:
        fused(way, lambda ps: [draw.fill(p, *NUMBERS[draw], own).mul_(2) for p in ps])(ps)
    want = [model.draw(draw, len(p), *NUMBERS[draw]) * 2 for p in ps]
    assert_same(ps, want, exact=draw is not RandomOp.NORMAL)
    assert (report.launches, report.unfused_ops, stream.get_offset()) == (1, 0, model.offset), str(report)


def test_new_random_tensors_are_temporaries_that_are_never_stored(way, stream, double):
    options = {"generator": stream} if way == "eager" else {}

    def loop(ps):
        for p in ps:
            p.add_(torch.randint(0, 100, p.shape, **options) + torch.randint(5, p.shape, dtype=torch.int16, **options))

    ps, model = [torch.zeros(count) for count in COUNTS], Model()
    with fb.explain() as report:
        fused(way, loop)(ps)
    assert_same(ps, [model.draw(RandomOp.INTEGERS, n, 0, 100) + model.draw(RandomOp.INTEGERS, n, 0, 5) for n in COUNTS])
    assert (report.launches, report.unfused_ops) == (1, 0), str(report)
    assert double.wide_bytes + double.narrow_bytes == 2 * 4 * sum(COUNTS)


def test_eight_lanes_share_their_calls_too(stream):
    ps, model = [torch.zeros(count, dtype=torch.int16) for count in COUNTS], Model()
    fb.fuse(lambda: [p.random_(999, generator=stream) for p in ps])()
    assert_same([p.float() for p in ps], [model.draw(RandomOp.INTEGERS, count, 0, 999) for count in COUNTS])


def test_compiled_noise_counts_as_no_memory(stream, double, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "1")
    ps = [torch.zeros(256, 256) for _ in range(24)]
    double.peak_bytes, double.dry = double.held_bytes, 1
    try:
        with fb.explain() as report:
            fused("compile", lambda ps: [p.add_(torch.randn(p.shape) + torch.rand_like(p)) for p in ps])(ps)
    finally:
        double.dry = 0
    assert report.launches == 1 and double.peak_bytes - double.held_bytes < ps[0].nbytes


def test_a_drawn_tensor_keeps_its_order_beside_another_layout(stream):
    ps, model = [torch.zeros(64, 80).t() for _ in range(2)], Model()
    with fb.explain() as report, fb.fuse():
        for p in ps:
            p.add_(torch.rand(p.shape, generator=stream))
    assert_same([p.flatten() for p in ps], [model.draw(RandomOp.UNIFORM, 64 * 80, 0, 1) for _ in ps])
    assert report.launches == 1


def test_the_generator_moves_on_at_the_call(stream):
    with fb.explain() as report, fb.fuse():
        noise = [torch.rand(5, generator=stream) for _ in range(2)]
        assert (stream.get_offset(), report.launches) == (8, 0)
        stream.manual_seed(SEED)
        noise.append(torch.rand(5, generator=stream))
    assert_same(noise[2], noise[0])


def test_captured_calls_and_odd_ones_are_left_to_aten(way, stream, double):
    loop = lambda ps: [p.add_(torch.rand_like(p)) for p in ps]
    # A capture loads no new kernel. A graph wants its own, and then runs in a block, which leaves the draws out.
    fused(way, loop)(*lists(1)())
    check("eager", lambda ps, xs: [p.add_(x) for p, x in zip(ps, xs)], lists(2))
    offset = stream.get_offset()
    double.capturing = 1
    try:
        check(way, loop, lists(1), unfused=6)
    finally:
        double.capturing = 0
    odd = lambda ps: [(p.t().uniform_().mul_(2), torch.randint(1 << 30, (3,)), p.bernoulli_(p * 0)) for p in ps]
    check(way, odd, lists(1, [(3, 4)] * 2), launches=None, unfused=None)
    assert stream.get_offset() == offset


@pytest.mark.skipif(not cuda_double.HAS_NVRTC, reason="only torch's CUDA builds bring NVRTC")
def test_four_passes_share_one_philox_call(stream):
    ps = [torch.ones(4), torch.ones(4)]
    with mock.patch.object(codegen, "source", wraps=codegen.source) as source, fb.fuse():
        [p.uniform_(generator=stream) for p in ps]
    options = CudaTarget(90, large_tables=False).options()[0]
    ptx = nvrtc.run(codegen.source(source.call_args.args[0]), options, "PTX")[0].decode()
    (shared,) = (run for run in re.split(r"\bbra\b|\$L__BB\w+:", ptx) if "shfl.sync.bfly" in run)
    products = re.findall(r"\bmul\.\w+\.[us]\d+\s[^;]*(?:3528531795|3449720151|-766435501|-845247145)", shared)
    assert round(len(products) / 20) == 1 and "st.global.v4" in ptx  # one call, of 20 products, for four elements
