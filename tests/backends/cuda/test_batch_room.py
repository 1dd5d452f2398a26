"""On a GPU, batches may take as much memory as the tensors that are stepped."""

import re
import warnings
from collections import Counter

import pytest
import torch
from support import ROOT, assert_same, row_by_row, whole_numbers
from support.cuda_double import device
from support.exactness import WHOLE_NUMBERS

import foreach_backend as fb
from foreach_backend.frontends.eager import planner

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not device.IS_ON, reason="the typed device is off")]
MODELS = {
    "GPT-2": [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12,
    "22 layers of width 2,048": [*[(2048, 2048), (256, 2048), (5632, 2048)] * 2, (2048, 5632)] * 22,
}


@pytest.fixture
def counts():
    yield (settings := device.settings())
    settings.dry = settings.most_bytes = 0


def muon_step(counts, shapes, independent=None):
    """Gives the calls to cuBLAS, the peak beyond what is held, and the parameters' size, both in MB."""
    fb.foreach_map(lambda x: x @ x, whole_numbers([(4, 4)] * 4, "cuda"))  # the probe of batches needs values
    counts.dry = 1
    ps = [torch.empty(shape, device="cuda") for shape in shapes]
    for p in ps:
        p.grad = torch.empty_like(p)
    optimizer = fb.fuse(torch.optim.Muon(ps), independent=independent)
    for _ in range(2):
        device.take_blas_calls()
        counts.peak_bytes = counts.held_bytes
        optimizer.step()
    return len(device.take_blas_calls()), (counts.peak_bytes - counts.held_bytes) >> 20, sum(p.nbytes for p in ps) >> 20


@pytest.mark.parametrize("model", MODELS)
def test_muon_makes_the_calls_that_the_manual_states(counts, monkeypatch, model):
    calls, peak, size = muon_step(counts, MODELS[model])
    assert peak <= min(size, 2048)
    monkeypatch.setenv("FOREACH_BACKEND_MEMORY_MB", "64")
    bounded = muon_step(counts, MODELS[model])
    row = f"| {model} | {15 * len(MODELS[model])} | {calls} | {peak} MB | {bounded[0]} | {bounded[1]} MB |"
    assert row in re.sub(" +", " ", (ROOT / "docs/cuda.md").read_text())


def test_a_step_in_a_block_has_room_too(counts):
    calls, peak, size = muon_step(counts, MODELS["GPT-2"], independent=False)
    assert calls <= 120 and peak <= size


def squared_twice(x):
    y = x.sign()
    return x.copy_((y @ y.T).sign() @ y)


def batches_with(counts, room):
    torch.manual_seed(0)
    xs = whole_numbers([(64, 64), (32, 128), (128, 32)] * 16, "cuda")
    want = row_by_row(squared_twice, [x.clone() for x in xs])
    planner.warn_of_a_cut_batch.cache_clear()
    device.take_blas_calls()
    counts.most_bytes = room and counts.held_bytes + room
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fb.foreach_map(squared_twice, xs)
    counts.most_bytes = 0
    batches = Counter(str(call.size) for call in device.take_blas_calls())
    assert_same(xs, want, WHOLE_NUMBERS)
    return batches, [x for x in caught if "Replicas" in str(x.message)]


def test_a_shortage_runs_fewer_batches_at_a_time_and_cuts_one_only_if_it_must(counts):
    batches_with(counts, 0)
    usual, warned = batches_with(counts, 0)
    assert not warned
    assert batches_with(counts, 2_500_000) == (usual, [])
    cut, warned = batches_with(counts, 600_000)
    assert len(warned) == 1 and cut != usual
