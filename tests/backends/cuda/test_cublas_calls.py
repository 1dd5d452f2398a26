"""What would reach cuBLAS from the typed device, whose allocator places blocks as torch's does."""

import random
import threading
from contextlib import contextmanager
from itertools import pairwise

import pytest
import torch
from support import assert_same, check, independent, row_by_row, tensors, whole_numbers, with_gradients
from support.cuda_double import device
from support.exactness import SAME_KERNELS, WHOLE_NUMBERS

import foreach_backend as fb
from foreach_backend import reasons
from foreach_backend.diagnostics.report import first_reason

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not device.IS_ON, reason="the typed device is off")]
WAYS = {
    "a block": fb.fuse()(row_by_row),
    "once per shape": fb.foreach_map,
    "compiled": lambda function, *lists: torch.compile(row_by_row, backend="foreach")(function, *lists),
}


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def touching(xs):
    return [b.data_ptr() - a.data_ptr() == a.nbytes for a, b in pairwise(xs)]


def in_a_row(count, shape):
    """Separate tensors of which each touches the next. The first ones fill the holes that earlier tests have left."""
    xs = []
    while len(xs) < count or not all(touching(xs[-count:])):
        xs.append(torch.empty(shape, device="cuda"))
    return [x.copy_(values) for x, values in zip(xs[-count:], whole_numbers([shape] * count, "cpu"))]


def batches():
    return [(call.op, call.size) for call in device.take_blas_calls()]


@pytest.fixture
def small_allowance(monkeypatch):
    """It has room for copies of only a few matrices, so whether they need one decides how batches are cut."""
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "1")


def test_the_allocator_rounds_splits_reuses_and_merges_blocks():
    unit = 1 << 30  # no other test leaves a hole this large
    address = empty(3 * unit).data_ptr()
    parts = [empty(unit - 100) for _ in range(3)]
    assert [part.data_ptr() for part in parts] == [address, address + unit, address + 2 * unit]
    del parts[1]
    assert empty(unit).data_ptr() == address + unit
    del parts
    assert empty(3 * unit).data_ptr() == address


def leave_holes(seed):
    generator = random.Random(seed)
    blocks = [empty(generator.choice([512, 4096, 16384, 32768, 49152])) for _ in range(400)]
    return generator.sample(blocks, 200)


@pytest.mark.parametrize("wrap", [fb.fuse, independent], ids=["fuse", "independent"])
def test_the_batches_of_muon_are_the_same_under_any_placement(small_allowance, wrap):
    def train():
        optimizer = wrap(torch.optim.Muon(ps := with_gradients([(64, 64), (32, 128), (128, 32)] * 8, "cuda")))
        steps = []
        for _ in range(3):
            batches()
            optimizer.step()
            steps.append(batches())
        return steps, ps

    with device.padded_blocks():
        want = train()
    assert any(op == "bmm" for op, _ in want[0][-1])
    for seed in range(4):
        held = leave_holes(seed) if seed else []
        steps, ps = train()
        assert steps == want[0], f"with {len(held)} blocks held"
        assert_same(ps, want[1], SAME_KERNELS)


@pytest.mark.parametrize("way", WAYS)
def test_matrices_that_touch_are_batched_like_scattered_ones(small_allowance, way):
    def run(xs, totals):
        batches()
        squares = WAYS[way](lambda x, total: total.addmm_(x, x) @ x, xs, totals)
        return batches(), squares, totals

    columns = [in_a_row(8, (64, 64)) for _ in range(2)]
    with device.padded_blocks():
        scattered = [[x.clone() for x in column] for column in columns]
    assert not any(touching(scattered[0]))
    want, got = run(*scattered), run(*columns)
    assert got[0] == want[0] and "baddbmm" in dict(got[0])
    assert_same(got[1:], want[1:], SAME_KERNELS)


@pytest.mark.parametrize("way", WAYS)
def test_parts_of_one_tensor_are_a_batch_as_they_lie(small_allowance, way):
    xs, totals = (list(x) for x in whole_numbers([(8, 64, 64)] * 2, "cuda"))
    want = [total + x @ x for x, total in zip(xs, totals)]
    batches()
    WAYS[way](lambda x, total: total.addmm_(x, x), xs, totals)
    assert batches() == [("baddbmm", [8, 64, 64])]
    assert_same(totals, want, WHOLE_NUMBERS)


@pytest.mark.parametrize("way", WAYS)
def test_no_operand_spans_two_segments(way):
    """The typed device refuses such a tensor. Two of these addends fill a segment."""
    addends, xs = in_a_row(4, (512, 512)), whole_numbers([(512, 2)] * 4, "cuda")
    assert device.spans_segments(addends[0].data_ptr(), 4 * addends[0].nbytes)
    product = lambda addend, x: torch.addmm(addend, x, x.T)
    want = row_by_row(product, addends, xs)
    batches()
    assert_same(WAYS[way](product, addends, xs), want, WHOLE_NUMBERS)
    assert {op for op, _ in batches()} == {"baddbmm"}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_dot_takes_no_handle_on_another_thread(dtype):
    xs = [x.sign() for x in tensors([(9,), (40,)] * 2, "cuda", dtype)]
    device.take_blas_calls()
    check("eager", lambda xs: [torch.dot(x, x) for x in xs], lambda: [xs], exact=WHOLE_NUMBERS)
    assert {call.thread for call in device.take_blas_calls()} == {threading.get_native_id()}


def test_a_dot_of_integers_is_left_to_the_device_to_judge():
    make = lambda: [whole_numbers([(9,)] * 4, "cuda", torch.int64)]
    check("eager", lambda xs: [torch.dot(x, x) for x in xs], make, launches=0, unfused=4)


@contextmanager
def full_precision_reductions(dtype):
    name = f"allow_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_reduced_precision_reduction"
    setattr(torch.backends.cuda.matmul, name, False)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, name, True)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_products_that_must_reduce_in_full_precision_are_not_batched(way, dtype):
    def run(dtype):
        xs = [x.sign() for x in tensors([(8, 8)] * 4, "cuda", dtype)]
        want = [x @ x for x in xs]
        batches()
        with fb.explain() as report:
            assert_same(WAYS[way](lambda x: x @ x, xs), want, WHOLE_NUMBERS)
        return [op for op, _ in batches()], first_reason(report)

    assert run(dtype) == (["bmm"], None)
    with full_precision_reductions(dtype):
        assert run(dtype) == (["mm"] * 4, reasons.FULL_PRECISION_PRODUCT)
        assert run(torch.float32) == (["bmm"], None)


def test_a_pending_product_keeps_the_reductions_of_its_call():
    xs = tensors([(8, 8)] * 4, "cuda", torch.bfloat16)
    batches()
    with fb.fuse():
        with full_precision_reductions(torch.bfloat16):
            strict = [x @ x for x in xs]
        loose = [x @ x for x in xs]
    assert [op for op, _ in batches()] == ["mm"] * len(strict) + ["bmm"]
    assert_same(loose, strict, exact=False)
