"""A CUDA kernel must pass its check before it touches a user's tensor. Here faults are put into kernels."""

import itertools
import re
import types
import warnings
from collections import defaultdict
from functools import partial
from unittest import mock

import pytest
import torch
from support import (
    ROOT,
    assert_same,
    check,
    cuda_double,
    fused,
    independent,
    lists,
    python,
    tensors,
    whole_numbers,
    with_gradients,
)
from support.cuda_double import device as typed_device
from support.cuda_double import trials as counted
from support.exactness import SAME_KERNELS, WHOLE_NUMBERS

import foreach_backend as fb
from foreach_backend import errors, reasons
from foreach_backend.backends import checks, device_features, kernels, random_ops, trials
from foreach_backend.backends.cuda import check as cuda_check
from foreach_backend.backends.cuda.target import CudaTarget
from foreach_backend.diagnostics.report import first_reason
from foreach_backend.jit import cache, runtime, toolchain

on_the_typed_device = [pytest.mark.cuda, pytest.mark.skipif(not typed_device.IS_ON, reason="the typed device is off")]
TYPED = pytest.param("cuda", marks=on_the_typed_device)
typed_only = pytest.mark.parametrize("card", [TYPED], indirect=True)


def forget():
    """As a new process would."""
    kernels._kernels.clear()
    checks._first_failures.clear()
    device_features._failures.clear()
    runtime.load().forget_schedules()
    runtime.load().forget_features()
    errors._warn.cache_clear()
    torch.compiler.reset()


@pytest.fixture
def passes():
    """The cache's passes, which start out empty."""
    kept = set()
    own = types.SimpleNamespace(find=kept.__contains__, fetch_bytes=lambda name, _: kept.add(name), digest=cache.digest)
    with mock.patch.object(trials, "cache", own):
        yield kept


@pytest.fixture(params=["cpu", TYPED], ids=["double", "cuda"])
def card(request, passes):
    if request.param == "cpu":
        request.getfixturevalue("double")
    with fb.fuse():
        pass
    with mock.patch.object(kernels, "_kernels", defaultdict(list)), mock.patch.object(cuda_double, "HAS_NVRTC", False):
        forget()
        counted.costs.clear()
        yield request.param
        forget()


@pytest.fixture
def settings():
    own = cuda_double.driver().double_settings().contents
    yield own
    own.capturing = 0


def with_source(edit):
    source = CudaTarget.source
    return mock.patch.object(CudaTarget, "source", lambda self, body: edit(source(self, body)))


def skipping_a_lane():
    return with_source(lambda text: text.replace("i < at.kLanes; ++i)", "i < at.kLanes - (at.kLanes > 1); ++i)"))


def is_from(reason, pattern):
    return reason is not None and reason.remedy == pattern.remedy


def halve(ps):
    return [p.mul_(0.5) for p in ps]


def train(wrap, device):
    optimizer = wrap(torch.optim.AdamW(ps := with_gradients(device=device), foreach=False))
    for _ in range(5):
        optimizer.step()
    return ps


@pytest.mark.parametrize("wrap", [fb.fuse, partial(fb.fuse, independent=False), independent])
def test_a_skipped_lane_gives_one_warning_and_the_plain_run_s_weights(card, wrap):
    with skipping_a_lane(), pytest.warns(RuntimeWarning, match="failed its check.*please report") as caught:
        got = train(wrap, card)
    assert_same(got, train(lambda optimizer: optimizer, card), SAME_KERNELS)
    assert len(caught) == 1


def test_every_way_in_falls_back_and_keeps_no_pass(card, passes):
    ways = [fused("eager", halve), fused("compile", halve), partial(fb.foreach_map, lambda p: p.mul_(0.5))]
    with skipping_a_lane(), pytest.warns(RuntimeWarning, match="failed its check") as caught:
        for way in ways * 2:
            ps = tensors([(64,)] * 4, card)
            want = halve([p.clone() for p in ps])
            with fb.explain() as report:
                way(ps)
            assert_same(ps, want)
            assert report.launches == 0 and is_from(first_reason(report), reasons.FAILED_CHECK)
    assert len(caught) == 1 and [bool(cost.failure) for cost in counted.costs].count(True) == 1
    assert len(passes) == len(counted.costs) - 1


def test_strict_raises_each_time(card, way, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_STRICT", "1")
    loop = fused(way, halve)
    for _ in range(2):
        with skipping_a_lane(), pytest.raises(RuntimeError, match="failed its check"):
            loop(tensors(device=card))


def test_a_kernel_that_stops_in_its_check_is_not_used(card):
    stops = with_source(lambda text: text.replace("chunk.for_each", "FB_ASSERT(false); chunk.for_each"))
    with stops, pytest.warns(RuntimeWarning, match="failed its check.*cuLaunchKernel failed"):
        check("eager", halve, lists(1, device=card), launches=0, unfused=6)


def updates(ps, gs):
    return [p.mul_(0.5).add_(g.sqrt(), alpha=0.3) for p, g in zip(ps, gs)], [g.mul_(2) for g in gs]


def totals(ps, gs):
    return [p.sum() for p in ps]


def rows(ps, gs):
    return [p.sum(1) for p in ps]


def rows_and_columns(ps, gs):
    return [(p.sum(1), p.sum(0)) for p in ps]


def subscripts(ps, gs):
    index = torch.arange(2, device=ps[0].device)
    return [p[index] for p in ps]


def stacks(ps, gs):
    return torch.stack([p[0, at].neg() for p in ps for at in range(6)])


def draws(ps, gs):
    return [p.uniform_() for p in ps]


# Each has a loop whose kernel it spoils, a piece of the source, and what that becomes while `FAULT` is true.
FAULTS = {
    "a lane is skipped": (updates, "i < at.kLanes; ++i)", "i < at.kLanes - (FAULT && at.kLanes > 1); ++i)"),
    "the last element is skipped": (updates, "k < loose;", "k < loose - FAULT;"),
    "a store runs past the end": (updates, "int(end - last);", "int(end - last) + (FAULT && end == count);"),
    "later blocks forget the head": (updates, "begin ? begin + head : 0", "begin ? begin + head * !FAULT : 0"),
    "a shifted load is off": (updates, "bytes & 4 ? words", "bytes & 4 * !FAULT ? words"),
    "a shifted store drops an edge": (updates, "thread == 0 ||", "(thread == 0 && !FAULT) ||"),
    "a strided load ignores its stride": (
        updates,
        "lanes[i] = *global<T>(address + i *",
        "lanes[i] = *global<T>(address + i * !FAULT *",
    ),
    "a third dimension is dropped": (updates, "dim < int(layout[0]);", "dim < int(layout[0]) && !(FAULT && dim > 1);"),
    "tensors share the first one's numbers": (
        updates,
        "numbers = extra + links.",
        "numbers = extra + (FAULT ? links_of(0).numbers - links.numbers : 0) + links.",
    ),
    "a large table is read like a small one": (updates, "links.numbers;", "links.numbers % (FAULT ? 512 : 4096);"),
    "a large chunk ends after one step": (
        updates,
        "for (; at < end; at += step)",
        "for (; at < end; at += step << 9 * FAULT)",
    ),
    "an FMA rounds twice": (
        updates,
        "return FB_LIBM(fmaf)(a, b, c);",
        "return FAULT ? a * b + c : FB_LIBM(fmaf)(a, b, c);",
    ),
    "a warp's total is lost": (totals, "int warp = 1;", "int warp = 1 + FAULT;"),
    "a block's total is lost": (totals, "block < end_block;", "block < end_block - FAULT;"),
    "a step that was loaded ahead is lost": (totals, "work(), later();", "work(), FAULT ? void() : later();"),
    "a segment is lost": (rows, "segment < slices.segments;", "segment < slices.segments - FAULT;"),
    "wide columns are read from one row": (
        rows,
        "DenseCursor<N>{data_, extra_, first + r * inner}",
        "DenseCursor<N>{data_, extra_, first + r * inner * !FAULT}",
    ),
    "a band's last row is lost": (
        rows_and_columns,
        "has_columns && slice < height_",
        "has_columns && slice < height_ - FAULT",
    ),
    "a tall band is cut short": (
        rows_and_columns,
        "int(threadIdx.x) < height_",
        "int(threadIdx.x) < height_ && !(FAULT && threadIdx.x > 200)",
    ),
    "a negative index is mirrored": (
        subscripts,
        "position += along[1];",
        "position = FAULT ? ~position : position + along[1];",
    ),
    "a long list is read out of order": (
        stacks,
        "to[i] = words[table::kUploadWords + i]",
        "to[i] = words[table::kUploadWords + i - (FAULT && i == 9)]",
    ),
    "neighbours swap the wrong draws": (
        draws,
        "is_upper = threadIdx.x & bit;",
        "is_upper = (threadIdx.x & bit) && !FAULT;",
    ),
    "Philox takes nine rounds": (draws, "turn < 10;", "turn < 10 - FAULT;"),
}


def with_all_faults(source):
    """The environment chooses among them at each launch, so that one build serves all faults of a kernel."""
    seen = set()

    def included(match):
        if match[1] in seen:
            return ""
        seen.add(match[1])
        return expanded((toolchain.SOURCES / "kernel" / match[1]).read_text().replace("#pragma once", ""))

    expanded = partial(re.sub, r'#include "(.*)"', included)
    has_lists = "FB_UPLOAD" in source
    source = re.sub("fb::run_table|fb::upload", r'fault = atoi(getenv("FAULT")); \g<0>', expanded(source))
    source = source if has_lists else source.replace("FB_UPLOAD", "FB_UNUSED")  # the double looks for that word
    for number, (_, right, wrong) in enumerate(FAULTS.values()):
        source = source.replace(right, wrong.replace("FAULT", f"(fault == {number})"))
    return f"#include <cstdlib>\nstatic int fault;\n{source}"


@pytest.fixture
def faulty(card, monkeypatch):
    """Runs a loop with the fault of this number, and gives the report."""

    def run(loop, number):
        monkeypatch.setenv("FAULT", str(number))
        with fb.explain() as report:
            fb.fuse(loop)(*lists(2, [(8, 12)] * 2, card)())
        return report

    runtime.load().forget_random_probes()
    with with_source(with_all_faults), mock.patch.object(random_ops, "is_exact", lambda *_: True):
        yield run
    runtime.load().forget_random_probes()


@typed_only
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(faulty, name):
    with pytest.warns(RuntimeWarning, match="failed its check.*(wrong elements|outside its results)"):
        report = faulty(FAULTS[name][0], list(FAULTS).index(name))
    assert is_from(first_reason(report), reasons.FAILED_CHECK)


@typed_only
@pytest.mark.parametrize("loop", dict.fromkeys(loop for loop, _, _ in FAULTS.values()))
def test_the_same_kernels_pass_without_a_fault(faulty, loop):
    assert faulty(loop, -1).launches > 0 and not any(cost.failure for cost in counted.costs)


def chaotic(x):
    for _ in range(12):
        x = (x * x).reciprocal().sin()
    return x


# A check chooses its own numbers, so only tensors can make an op touchy.
TOUCHY = {
    "a step after a math function": lambda p, n: (p.exp().log() == p) + (p.tanh().atanh() - p).sign() + p.exp() % p,
    "a magnified ulp": lambda p, n: chaotic(p) + (p.cosh() - p.sinh() - (-p).exp()).reciprocal(),
    "the bits of an inexact value": lambda p, n: (p.erf().view(torch.int32) * 3 & 255) + (p / 0).int(),
    "a step after a sum": lambda p, n: (p - p.mean(1, keepdim=True)).sign() / p.std(1, keepdim=True),
    "integer division": lambda p, n: (n // (n % 3 - 1) + n.fmod(n - 2)) ** (n - 4) << n,
}


@pytest.mark.parametrize("card", ["cpu"], indirect=True)
@pytest.mark.parametrize("name", TOUCHY)
def test_what_magnifies_a_rounding_raises_no_false_alarm(card, name):
    ps, ns = tensors([(4, 5)] * 2), [torch.full((4, 5), 6) for _ in range(2)]
    with fb.explain() as report, warnings.catch_warnings():
        warnings.simplefilter("error")
        with cuda_double.rounding_as_on_cuda():
            results = fused("compile", lambda ps, ns: [TOUCHY[name](p, n) for p, n in zip(ps, ns)])(ps, ns)
    assert results and report.launches and not report.unfused_ops and counted.costs


def test_a_pass_serves_later_processes_on_the_same_model_and_torch(card, passes):
    def trials_of_a_new_process():
        forget()
        counted.costs.clear()
        for _ in range(2):
            check("eager", halve, lists(1, device=card))
        return len(counted.costs)

    first = trials_of_a_new_process()
    assert first > 0 and trials_of_a_new_process() == 0
    with mock.patch.object(torch.version, "git_version", "another"):
        assert trials_of_a_new_process() == first
    with mock.patch.dict(vars(kernels.backend_of(torch.device(card)).target(None)), model="another GPU"):
        assert trials_of_a_new_process() == first
    with with_source(lambda text: text + "// other code\n"):
        assert trials_of_a_new_process() == 1


@pytest.mark.parametrize("card", ["cpu"], indirect=True)
def test_where_nothing_can_be_stored_each_process_checks_once(card):
    check("eager", halve, lists(1))  # builds the kernel
    unwritable = mock.Mock(side_effect=cache.UnwritableError)
    own = types.SimpleNamespace(find=lambda name: None, fetch_bytes=cache.fetch_bytes, digest=cache.digest)
    fetch = cache.fetch
    with (
        mock.patch.object(trials, "cache", own),
        mock.patch.object(cache, "fetch", lambda name, *rest: (unwritable if "pass-" in name else fetch)(name, *rest)),
    ):
        for processes in (1, 2):
            forget()
            check("eager", halve, lists(1))
            check("compile", halve, lists(1))
            assert unwritable.call_count == processes == len(counted.costs) - 1


@typed_only
@pytest.mark.parametrize("loop", [updates, rows, lambda ps, gs: [p.add_(torch.randn_like(p)) for p in ps]])
def test_a_check_waits_once_takes_a_few_mb_and_moves_no_generator(card, loop):
    """`check` compares the values with the plain run's, so the draws too."""
    check("eager", loop, lists(2, [(8, 12)] * 2, card), exact=False, launches=None)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    check("eager", loop, lists(2, [(8, 12)] * 2, card), exact=False, launches=None)
    assert_same((torch.get_rng_state(), torch.cuda.get_rng_state()), states)
    assert counted.costs and all(cost.waits == 1 and cost.peak_bytes < 6 << 20 for cost in counted.costs)


@typed_only
def test_a_new_kernel_stays_out_of_a_capture_whatever_the_cache_holds(card, way, settings):
    def captured():
        ps = tensors(device=card)
        want = halve([p.clone() for p in ps])
        settings.capturing = 1
        # Some releases of Dynamo refuse to compile during a capture.
        with fb.explain() as report, mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False):
            loop(ps)
        settings.capturing = 0
        assert_same(ps, want)
        return report.launches, first_reason(report)

    for _ in ("an empty cache", "a filled one"):
        forget()
        loop = fused(way, halve)
        assert captured() == captured() == (0, reasons.NEW_IN_CAPTURE)
        loop(tensors(device=card))
        assert captured() == (1, None)


@typed_only
def test_the_planner_sees_the_stream_that_is_captured(card):
    side, native = torch.Stream(card), runtime.load()
    with mock.patch.object(native, "is_capturing", lambda device: torch.accelerator.current_stream() == side), side:
        check("eager", halve, lists(1, device=card), launches=0, unfused=6)


def test_a_check_that_lacks_memory_is_tried_again(card, way):
    loop = fused(way, halve)
    with mock.patch.object(cuda_check, "run", side_effect=torch.OutOfMemoryError), fb.explain() as short:
        loop(tensors(device=card))
    with fb.explain() as later:
        loop(tensors(device=card))
    assert (short.launches, first_reason(short), later.launches) == (0, reasons.NO_ROOM_TO_CHECK, 1)


# The runtime remembers for each size of product whether it is batched.
SIZES = itertools.count(41)


def what_works(way):
    """Whether a kernel runs on the default stream, on a side stream and on the default again, and products batch."""

    def is_one_launch(loop, size=4):
        make = lambda: [whole_numbers([(size, size)] * 4, "cuda")]
        return check(way, loop, make, exact=WHOLE_NUMBERS, launches=None, unfused=None).launches == 1

    first = is_one_launch(halve)
    with torch.Stream("cuda"):
        on_the_side = is_one_launch(halve)
    return [first, on_the_side, is_one_launch(halve), is_one_launch(lambda ps: [p @ p for p in ps], next(SIZES))]


@typed_only
def test_a_failed_probe_of_side_streams_turns_off_only_those(card, way):
    launch = runtime.load().launch_trial
    lost_on_the_side = lambda *args: torch.accelerator.current_stream().stream_id or launch(*args)
    with mock.patch.object(runtime.load(), "launch_trial", lost_on_the_side), pytest.warns(RuntimeWarning) as caught:
        assert what_works(way) == [True, False, True, True]
    assert len(caught) == 1 and "side streams" in str(caught[0].message)


@typed_only
def test_a_failed_probe_of_batched_products_turns_off_only_those(card, way):
    calls = runtime.load().ProductCalls

    def reversing_the_probe_s(name, label):
        return (lambda flat: calls(name, label)(flat)[::-1]) if label < 0 else calls(name, label)

    with (
        mock.patch.object(runtime.load(), "ProductCalls", reversing_the_probe_s),
        pytest.warns(RuntimeWarning) as caught,
    ):
        assert what_works(way) == [True, True, True, False]
    assert len(caught) == 1 and "batching products" in str(caught[0].message)


WITH_FAULTY_PLACEHOLDERS = """
from unittest import mock
import torch
from support import check, lists
from support.cuda_double import device
from foreach_backend.backends import trials
from foreach_backend.jit import cache, runtime

device.install()
trials.cache = mock.Mock(find=lambda name: None, digest=cache.digest)
runtime.load().placeholder_tensor = lambda size, device: mock.Mock(fill_=lambda _: torch.zeros(size, device=device))
with torch.Stream("cuda"):
    check("eager", lambda ps: [p * 0.5 for p in ps], lists(1, device="cuda"))
check("eager", lambda ps: [p.round() @ p.round() for p in ps], lists(1, [(4, 4)] * 4, "cuda"), launches=2)
print(device.settings().placeholder_bytes)
"""


@typed_only
def test_a_failed_probe_of_placeholders_turns_off_only_those(card):
    """This process has its placeholder memory already."""
    done = python(WITH_FAULTY_PLACEHOLDERS, cwd=ROOT / "tests")
    assert done.stdout.split() == ["0"] and re.findall(r"PyTorch: (.*) on .* fails its probe", done.stderr) == [
        "placeholder memory"
    ]


@typed_only
def test_each_probe_runs_once_for_a_model(card):
    for is_first in (True, False):
        forget()
        counted.costs.clear()
        assert device_features.verdict("placeholder memory", gpu := torch.device("cuda", 0)) and all(
            what_works("eager")
        )
        assert list(device_features.probed_on(gpu).values()) == [None] * 3
        assert len(counted.costs) == 4 * is_first  # with the one kernel's check
