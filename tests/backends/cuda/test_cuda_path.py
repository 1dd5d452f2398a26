"""The CUDA path down to the driver call, against the driver's double. None of this runs on a GPU."""

import ctypes
import threading
from unittest import mock

import pytest
import torch
from support import adamw, adamw_inputs, assert_same, check, cuda_double, lists, tensors
from torch._subclasses.fake_tensor import FakeTensorMode

import foreach_backend as fb
from foreach_backend.backends import kernels
from foreach_backend.passes import fuse_graph

SMALL_WORDS, LARGE_WORDS, HEADER_WORDS = 512, 4095, 3


def halve(ps):
    return [p.mul_(0.5) for p in ps]


@pytest.mark.parametrize(("version", "words"), [(12000, SMALL_WORDS), (12010, LARGE_WORDS)])
@pytest.mark.parametrize("surplus", [-1, 0, 1])
def test_tensor_counts_around_a_table_s_capacity(version, words, surplus):
    capacity = (words - HEADER_WORDS - 1) // 3  # one shared number; a count, links and an address each
    shapes = [(0,), *[(3,)] * (capacity - 1), (0,), *[(5,)] * (1 + surplus), (0,)]
    with cuda_double.installed(version) as driver:
        check("eager", halve, lists(1, shapes), launches=1 + (surplus > 0))
    assert driver.launches == 1 + (surplus > 0) and driver.last_parameter_bytes <= 8 * words


def test_empty_tensors_at_every_table_boundary_still_get_their_sums():
    with cuda_double.installed(12000):
        check(
            "eager",
            lambda xs: [x.sum() for x in xs],
            lists(1, [(0,), (2,)] * 130 + [(0,)], dtype=torch.int32),
            launches=3,
        )


def test_only_empty_tensors_launch_nothing(double):
    check("eager", halve, lists(1, [(0,), (0, 3)]), launches=0)


def test_resnet_sized_adamw_is_one_launch_with_16_byte_accesses(way, double):
    check(way, adamw, adamw_inputs([(64,)] * (161 if way == "eager" else 8)), exact=False)
    assert (double.launches, double.widest_access) == (1, 16)


def test_one_huge_tensor_among_thousands_of_tiny_ones(double):
    check("eager", halve, lists(1, [(2,)] * 1000 + [(3_000_001,)] + [(1,)] * 1000), launches=2)


def test_the_chunk_follows_the_workload_and_the_kind_of_kernel(double):
    chunks = []
    for loop in (halve, lambda ps: [p.sum() for p in ps]):
        for count in (1 << 11, 1 << 19):
            fb.fuse()(loop)(tensors([(count,)] * 2))
            chunks.append(2 * count // double.last_grid)
    assert chunks == [1024, 4096, 1024, 16384]


def swap_and_add(ps, gs, olds):
    for p, g, old in zip(ps, gs, olds):
        old.copy_(p)
        p.copy_(g).add_(1)
    return [g.max() for g in gs]


@pytest.mark.parametrize(
    "dtypes",
    [(torch.float32,) * 3, (torch.bfloat16,) * 3, (torch.float64, torch.int8, torch.float16)],
    ids=["float32", "bfloat16", "mixed"],
)
def test_any_misalignment_gives_right_values_and_leaves_the_neighbours(dtypes, any_device):
    offsets = [(1, 1, 1), (1, 0, 0), (0, 3, 0), (1, 2, 3), (7, 5, 2), (4, 6, 0)]
    sizes = [1, 9, 131, 263, 1024, 2051, 4096 + 7]

    def make():
        rows = [(size, row) for size in sizes for row in offsets]
        # Each view ends with its allocation, so that reading past it is caught.
        bases = [tensors([(size + row[k],) for size, row in rows], any_device, dtypes[k]) for k in range(3)]
        return bases, [[x[row[k] :] for x, (_, row) in zip(bases[k], rows)] for k in range(3)]

    check("eager", lambda bases, views: swap_and_add(*views), make)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("layout", "share"),
    [
        (lambda xs: [x.flatten()[3:] for x in xs], 0.99),
        (lambda xs: [x.flatten()[k : k - 8] for k, x in enumerate(xs, 1)], 0.9),
        (lambda xs: [x if k == 1 else x.contiguous(memory_format=torch.channels_last) for k, x in enumerate(xs)], 0.85),
    ],
    ids=["misaligned alike", "misaligned apart", "mixed layouts"],
)
def test_odd_layouts_move_mostly_16_bytes_at_a_time(layout, share, dtype, double):
    def make():
        rows = [layout([x.abs() for x in tensors([(64, 64, 3, 3)] * 4, dtype=dtype)]) for _ in range(2)]
        return list(zip(*rows))

    check("eager", adamw, make, exact=False)
    assert double.wide_bytes > share * (double.wide_bytes + double.narrow_bytes)


def test_a_launch_stays_in_a_green_context(double):
    driver, contexts = cuda_double.driver(), []
    driver.double_green_context.restype = ctypes.c_void_p
    for device in (0, 1):
        driver.cuCtxPushCurrent_v2(ctypes.c_void_p(driver.double_green_context(device)))
        try:
            check("eager", halve, lists(1))
        finally:
            driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
        contexts.append(double.last_context)
    assert contexts == [8, 0]  # one of another device is no use


def test_many_lists(double):
    def loop(*groups):
        for first, *others in zip(*groups):
            for at, other in enumerate(others):
                first.add_(other) if at % 2 else first.sub_(other)

    check("eager", loop, lists(40, [(33,), (1025,)]))


def test_a_list_longer_than_any_table(double):
    def loop(xs):
        peaks = [x.max() for x in xs]
        return torch.stack(peaks), sum(peaks)

    report = check("eager", loop, lists(1, [(2,)] * 600, dtype=torch.int64), launches=None)
    assert report.launches <= 3 < double.launches


def test_a_fresh_thread_gets_a_context(double):
    ps = [torch.ones(3), torch.ones(3)]
    fb.fuse()(halve)(ps)
    thread = threading.Thread(target=fb.fuse()(halve), args=[ps])
    thread.start()
    thread.join()
    assert ps[0][0] == 0.25 and double.launches == 2


def test_a_failed_launch_raises_and_leaves_no_garbage(way, double):
    double.fail_next_launch = 701
    with pytest.raises(RuntimeError, match="cuLaunchKernel failed with CUDA error 701"):
        check(way, halve, lists(1))


def test_the_double_catches_an_access_out_of_bounds(double):
    def one_too_many(self, body):
        return source(self, body).replace(
            "load<float>(at, 0)", "load<float>(DenseCursor<at.kLanes>{data, extra, at.index + 4}, 0)"
        )

    source = cuda_double.HostTarget.source
    patches = (
        mock.patch.object(cuda_double.HostTarget, "source", one_too_many),
        mock.patch.object(cuda_double, "HAS_NVRTC", False),
        mock.patch.object(kernels, "Check", lambda *_: None),  # which would catch it first
    )
    with patches[0], patches[1], patches[2], pytest.raises(RuntimeError, match="illegal address"):
        fb.fuse()(halve)(tensors([(8,), (8,)]))


def test_cuda_numerics_with_a_host_scalar_that_changes(double):
    """The body is lowered for CUDA tensors, and then handed CPU memory."""
    graph = torch.fx.Graph()
    nodes = [graph.placeholder(name) for name in ("a", "b", "divisor")]
    nodes += [graph.call_function(torch.ops.aten.div.Tensor, (x, nodes[2])) for x in nodes[:2]]
    graph.output(nodes[3:])
    with FakeTensorMode():
        for index, node in enumerate(nodes):
            node.meta["val"] = torch.empty(()) if index == 2 else torch.empty(999, device="cuda:0")
    (call,) = fuse_graph(torch.fx.GraphModule({}, graph)).admission_0.calls
    call.bind(*kernels.obtain([call.request._replace(device=torch.device("cpu"))]))
    a, b = tensors([(999,)] * 2)
    for value in (3.0, 7.0):
        # ATen's CUDA kernel multiplies by the reciprocal of a host scalar.
        assert_same(call.native((a, torch.tensor(value), b)), [a * (1 / value), b * (1 / value)])
