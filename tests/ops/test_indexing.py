"""Gathers, scatters and joins."""

import pytest
import torch
from support import assert_same, check, fused, lists, tensors

import foreach_backend as fb
from foreach_backend.backends import BACKENDS

SHAPES = [(9,), (12, 8), (5, 7), (4, 3, 6), (300, 40)]


def on_the_host(device):
    return device == "cpu" and BACKENDS["cpu"].reads_indices_on_host


def with_indices(device, dim, by_vector, repeats=False, dtype=torch.float32):
    def index_for(shape):
        count = max(shape[dim] - 2, 1)
        sizes = [1] if by_vector else list(shape)
        sizes[0 if by_vector else dim] = shape[dim]
        along = 0 if by_vector else dim
        index = torch.randint(shape[dim], sizes) if repeats else torch.rand(sizes).argsort(along)
        return index.narrow(along, 0, count).to(device)

    return lambda: [*lists(2, SHAPES, device, dtype)(), [index_for(shape) for shape in SHAPES]]


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gather_and_scatter(way, any_device, dim, dtype):
    def loop(ps, gs, indices):
        for p, g, index in zip(ps, gs, indices):
            p.scatter_(dim, index, p.gather(dim, index) * 0.5 - torch.gather(g, dim, index))
            g.scatter_(dim, index, 3)

    check(way, loop, with_indices(any_device, dim, False, dtype=dtype), launches=1 if on_the_host(any_device) else 3)


@pytest.mark.parametrize("dim", [0, -1])
def test_index_select_and_index_copy(way, any_device, dim):
    def loop(ps, gs, indices):
        for p, g, index in zip(ps, gs, indices):
            p.index_copy_(dim, index, g.index_select(dim, index) * 2)

    check(way, loop, with_indices(any_device, dim, True))


UPDATES = {
    "rows": lambda p, index: p.index_copy_(0, index, p.index_select(0, index) * 2 + 1),
    "subscripts": lambda p, index: p.__setitem__(index, p[index] * 2 + 1),
    "an expanded index": lambda p, index: p.scatter_(
        0, wide := index[:, None].expand(-1, p.shape[1]), p.gather(0, wide) + 1
    ),
}


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("name", UPDATES)
def test_gather_update_and_scatter_are_one_kernel_on_the_cpu(way, any_device, name, repeats):
    def make():
        ps = tensors([(90, 640), (300, 70), (9, 3)], any_device)
        indices = [torch.randint(5, (len(p),)) if repeats else torch.randperm(len(p))[2:] for p in ps]
        return ps, [index.to(any_device) for index in indices]

    def loop(ps, indices):
        for p, index in zip(ps, indices):
            UPDATES[name](p, index)

    check(way, loop, make, launches=1 if on_the_host(any_device) else 2)


def test_what_is_gathered_from_other_rows_is_read_before_any_is_written(way):
    def loop(ps, sources, targets):
        for p, source, target in zip(ps, sources, targets):
            p[target] = p[source] + 1
            p.index_copy_(1, target, p.index_select(0, target))

    check(
        way,
        loop,
        lambda: [tensors([(200, 200)] * 2), *([torch.randperm(200) for _ in range(2)] for _ in range(2))],
        launches=2,
    )


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_a_subscript_counts_negative_indices_from_the_end(way, any_device, dtype):
    def loop(ps, gs, indices):
        for p, g, index in zip(ps, gs, indices):
            p[index] -= g[index] * 0.5
        return [p[index] for p, index in zip(ps, indices)]

    def make():
        shapes = [*SHAPES, (5, 1, 3)]
        return *lists(2, shapes, any_device)(), [
            torch.tensor([-1, 0, 1 - shape[0]], dtype=dtype).to(any_device) for shape in shapes
        ]

    check(way, loop, make, launches=None)


def test_other_subscripts_stay_pytorch_s(way):
    def loop(ps, index):
        for p in ps:
            p[index] = 2
            p[index] = p[0] * 2
            p.index_put_((index,), p[index], accumulate=True)
        return [(p.t()[index], p[:, index], p[index, index], p[index[None]], p[index[0]] * 2) for p in ps]

    check(way, loop, lambda: [tensors([(4, 5)] * 2), torch.tensor([2, 0])], launches=None, unfused=None)


def test_picked_values_are_results_and_feed_reductions(way, any_device):
    def loop(ps, _, indices):
        return [(x := p.index_select(0, index), x.amax(), x.amax(-1)) for p, index in zip(ps, indices)]

    def make():
        ps, _, indices = with_indices(any_device, 0, True, repeats=True)()
        return ps * 2, None, [index.int() for index in indices] * 2

    check(way, loop, make, launches=None)


@pytest.mark.parametrize("by_vector", [False, True])
def test_of_repeated_indices_the_last_wins_on_the_cpu(way, by_vector):
    def loop(ps, sources, indices):
        for p, source, index in zip(ps, sources, indices):
            p.index_copy_(0, index, source + 1) if by_vector else p.scatter_(0, index, source + 1)

    def make():
        indices = [torch.randint(5, (30_000,) if by_vector else (30_000, 3)) for _ in range(2)]
        return tensors([(5, 3)] * 2), tensors([(30_000, 3)] * 2), indices

    torch.use_deterministic_algorithms(True)
    try:
        check(way, loop, make)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_scatter_into_a_temporary_keeps_the_rest_of_it(way, any_device):
    def loop(ps, gs, indices):
        for p, g, index in zip(ps, gs, indices):
            p.add_((g * 2).scatter_(0, index, 0))

    check(way, loop, with_indices(any_device, 0, False), launches=3)


CALLS = {
    "gather": lambda p, index: p.copy_(p.gather(0, index[:, None].expand(3, 4))),
    "index_select": lambda p, index: p.copy_(p.index_select(0, index)),
    "subscript": lambda p, index: p.copy_(p[index * 4]),
    "scatter_": lambda p, index: p.scatter_(0, index[:, None].expand(3, 4), p * 2),
    "index_copy_": lambda p, index: p.index_copy_(0, index, p * 2),
}


@pytest.mark.parametrize("stray", [-1, 3])
@pytest.mark.parametrize("name", CALLS)
def test_an_index_out_of_range_raises_and_writes_nowhere_else(way, name, stray):
    def run(wrap):
        memory = torch.zeros(4, 3, 4)
        indices = [torch.tensor([stray, 0, 1]), torch.tensor([2, 0, 1])]
        with pytest.raises((IndexError, RuntimeError)) as error:
            wrap(lambda ps, indices: [CALLS[name](*row) for row in zip(ps, indices)])([memory[1], memory[2]], indices)
        return error.type, memory

    assert_same(run(lambda loop: fused(way, loop)), run(lambda loop: loop))


def test_the_cuda_kernel_stops_at_an_index_out_of_range(double):
    ps, index = tensors([(3, 4)] * 2), torch.tensor([0, 1])
    double.spoil_before_launch = index.data_ptr()
    with pytest.raises(RuntimeError, match="cuLaunchKernel failed"), fb.fuse():
        picked = [p.index_select(0, index) for p in ps]
    del picked


def test_rows_move_16_bytes_at_a_time_on_cuda(double):
    def make():
        return *lists(2, [(30, 64)] * 2)(), [torch.randperm(30)[:10] for _ in range(2)]

    check("eager", lambda *lists: [p.index_copy_(0, i, g.index_select(0, i)) for p, g, i in zip(*lists)], make)
    assert double.wide_bytes == 2 * 2 * 10 * 64 * 4


def test_a_flat_buffer_and_the_copy_back(way, any_device):
    def loop(gs):
        flat = torch.cat([(g * 0.5).bfloat16().flatten() for g in gs])
        for g, piece in zip(gs, flat.split([g.numel() for g in gs])):
            g.copy_(piece.view_as(g))
        return flat

    assert check(way, loop, lists(1, [(5,), (17, 3), (0,), (1025,)] * 3, any_device), launches=None).launches <= 3
    assert fused(way, loop)(tensors([(2,)] * 2, any_device))._version == 0


@pytest.mark.parametrize("join", [torch.cat, torch.stack], ids=["cat", "stack"])
def test_joins_fuse_where_their_parts_are_contiguous(way, any_device, join):
    check(way, lambda xs: join([x + 1 for x in xs]), lists(1, [(3, 5)] * 4, any_device))
    check(way, lambda xs: join([x + 1 for x in xs], -2), lists(1, [(1, 5)] * 4, any_device))
    check(way, lambda xs: join([x + 1 for x in xs], 1), lists(1, [(3, 5)] * 4, any_device), unfused=1)


def test_joins_that_pytorch_lays_out_or_promotes_stay_its_own(way):
    def make():
        return [[x.contiguous(memory_format=torch.channels_last) for x in tensors([(2, 3, 4, 5)] * 3)]]

    check(way, lambda xs: torch.cat(xs), make, launches=0, unfused=1)
    check(way, lambda xs: torch.cat([xs[0].double(), *xs[1:]]), make, launches=None, unfused=None)
