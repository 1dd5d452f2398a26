"""The allowance and shortages, measured by the allocator of the driver's double, which counts bytes exactly."""

import gc

import pytest
import torch
from support import assert_same, cuda_double, fused, row_by_row, tensors

import foreach_backend as fb

MB = 1 << 20
SHAPES = [(256, 256)] * 40  # 10 MB


@pytest.fixture
def allocator(monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "2")
    with cuda_double.counting_allocator() as counters:
        yield counters


def stored_between_passes(ps, gs):
    for p, g in zip(ps, gs):
        update = p * g
        p.mul_(0.5)
        p.sub_(update * (update + p).amax())


def around_a_plain_op(ps, gs):
    for p, g in zip(ps, gs):
        p.sub_((g * 2).flip(0) + (g * 3).t().t())


def around_an_op_with_two_results(ps, gs):
    for p, g in zip(ps, gs):
        p.sub_(torch.mul(*(g * 2).view(-1, 4).cummax(1)).view_as(p))


def over_a_stack(ps, gs):
    for p, g in zip(ps, gs):
        p.copy_(torch.stack([p * 2, g]).amax(0) + torch.stack([p.sign(), g.sign()] * 20).sum(0))


def around_a_draw(ps, gs):
    for p, g in zip(ps, gs):
        p.add_(torch.rand_like(p) * g)


def between_two_joins(ps, gs):
    scale, peaks = torch.stack([g.amax() for g in gs]).amax(), []
    for p, g in zip(ps, gs):
        update = p * g
        peaks.append(update.amax())
        p.copy_(update * scale)
    return torch.stack(peaks).amax()


def replacing(ps, gs):
    for at, g in enumerate(gs):
        ps[at] = ps[at] + g


def mapped(ps, gs):
    fb.foreach_map(lambda p, g: stored_between_passes([p], [g]), ps, gs)


def mapped_with_draws_and_a_plain_op(ps, gs):
    fb.foreach_map(lambda p, g: (around_a_draw([p], [g]), around_an_op_with_two_results([p], [g])), ps, gs)


def mapped_with_a_guard(ps, gs):
    def step(p, g):
        if (p.mul_(2).add_(g) / p.abs().amax() + p.amin(0)).amax() < 99:
            p.sub_(g)

    fb.foreach_map(step, ps, gs)


def many_draws(ps, gs):
    def step(p):
        for _ in range(16):
            p.add_(torch.rand_like(p))

    fb.foreach_map(step, ps[:8])


def mapped_replacing(ps, gs):
    def step(state, g):
        state["m"] = state["m"] + g

    states = [{"m": ps.pop()} for _ in gs]
    fb.foreach_map(step, states, gs)
    ps += [state["m"] for state in states]


def run(loop, allocator, room=None):
    """Gives the values, and the peak above what was there before."""
    gc.collect()
    torch.manual_seed(0)
    ps, gs = tensors(SHAPES), tensors(SHAPES)
    allocator.peak_bytes = before = allocator.held_bytes
    allocator.most_bytes = before + room if room else 0
    try:
        with fb.explain() as report:
            result = loop(ps, gs)
    finally:
        allocator.most_bytes = 0
    return (result, ps), allocator.peak_bytes - before, report


LOOPS = [stored_between_passes, around_a_plain_op, around_an_op_with_two_results, around_a_draw, between_two_joins]


def test_a_stack_that_is_only_summed_is_never_stored(way, allocator):
    want, plain, _ = run(over_a_stack, allocator)
    got, ours, report = run(fused(way, lambda ps, gs: over_a_stack(ps[:6], gs[:6])), allocator)
    assert_same(got[1][:6], want[1][:6])
    assert ours <= 4 * MB < 10 * MB <= plain and report.unfused_ops == 0, str(report)


def test_a_large_plain_op_in_place_needs_no_second_tensor(allocator):
    square = torch.ones(2048, 2048)
    allocator.peak_bytes = before = allocator.held_bytes
    with fb.fuse():
        square.tril_()
    assert allocator.peak_bytes - before <= 2 * MB and square.sum() == 2048 * 2049 // 2


@pytest.mark.parametrize("loop", [*LOOPS, replacing])
def test_the_peak_is_within_the_allowance(way, loop, allocator):
    want, plain, _ = run(loop if way == "eager" else torch.compile(loop, backend="eager"), allocator)
    got, ours, report = run(fused(way, loop), allocator)
    assert_same(got, want)
    assert ours <= plain + 2 * MB and 0 < report.launches < report.fused_ops, str(report)


@pytest.mark.parametrize(
    "loop", [mapped, mapped_with_a_guard, mapped_with_draws_and_a_plain_op, many_draws, mapped_replacing]
)
def test_the_peak_of_foreach_map(loop, allocator, monkeypatch):
    got, ours, report = run(loop, allocator)
    monkeypatch.setenv("FOREACH_BACKEND_DISABLE", "1")
    want, plain, _ = run(loop, allocator)
    assert_same(got, want)
    assert ours <= plain + 2 * MB and 0 < report.launches < report.fused_ops, str(report)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_shortage_that_the_plain_loop_survives_loses_nothing(way, loop, allocator, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "64")
    want, plain, _ = run(loop, allocator)
    got, _, report = run(fused(way, loop), allocator, room=plain + 4096)
    assert_same(got, want)
    assert report.launches > 0


@pytest.mark.filterwarnings("ignore:.*Replicas may now differ")
@pytest.mark.parametrize("each", [fb.fuse()(row_by_row), fb.foreach_map], ids=["block", "map"])
def test_no_shortage_strikes_inside_a_factorisation(each, allocator):
    def step(x, g):
        x.mul_(0.5).add_(torch.cholesky_solve(x, torch.linalg.cholesky_ex(g).L))

    def stepped(each, room):
        gc.collect(0)
        xs, gs = ([torch.eye(n, dtype=torch.float64) * 2 for n in (32, 40) * 20] for _ in range(2))
        allocator.most_bytes = room and allocator.held_bytes + room
        try:
            each(step, xs, gs)
        finally:
            allocator.most_bytes = 0
        return xs

    want = stepped(row_by_row, 40 << 10)
    for room in (0, *range(44 << 10, 200 << 10, 6 << 10)):
        assert_same(stepped(each, room), want, exact=False)


@pytest.mark.parametrize("loop", [fb.fuse(replacing), mapped])
def test_a_shortage_while_results_replace_their_inputs_or_rows_are_mapped(loop, allocator, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "64")
    got, _, report = run(loop, allocator, room=MB)
    monkeypatch.setenv("FOREACH_BACKEND_DISABLE", "1")
    assert_same(got, run(loop, allocator, room=MB)[0])
    assert report.launches > 0


def test_a_shortage_that_nothing_survives_is_torch_s_error(allocator):
    with pytest.raises(torch.OutOfMemoryError):
        run(fb.fuse(stored_between_passes), allocator, room=1000)
    assert run(fb.fuse(stored_between_passes), allocator)[2].launches > 0


def test_a_graph_whose_sizes_have_grown_stays_within_the_allowance(allocator):
    compiled = fused("compile", stored_between_passes, dynamic=True)
    compiled(tensors([(8, 8)] * 40), tensors([(8, 8)] * 40))
    want, plain, _ = run(stored_between_passes, allocator)
    got, ours, report = run(compiled, allocator)
    assert_same(got, want)
    assert ours <= plain + 2 * MB and report.launches > 0


@pytest.mark.parametrize("value", ["-1", "lots", "1.5"])
def test_a_bad_allowance_is_named(way, value, monkeypatch):
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", value)
    ps = tensors([(3,)] * 2)
    with pytest.raises(
        Exception, match=f"FOREACH_BACKEND_MEMORY_MB must be a whole number of megabytes, not '{value}'"
    ):
        fused(way, stored_between_passes)(ps, ps)
