"""The typed device, whose driver has no page for placeholders. Those last for a process, so this needs a fresh one."""

from functools import partial

import torch
from support import assert_same, row_by_row, tensors
from support.cuda_double import device, trials

import foreach_backend as fb

SIZE = 48 << 20
WAYS = (fb.fuse(row_by_row), fb.foreach_map)


def check_values():
    function = lambda x: ((x * 2).cumsum(0), x + 1, x.amax())
    xs = tensors([(5,), (70, 3), (9,)] * 3, "cuda")
    for each in WAYS:
        with fb.explain() as report:
            assert_same(each(function, xs), row_by_row(function, xs))
        assert report.launches > 0


def update(x):
    scaled = (x * 2 + 1).abs()
    x.sub_(scaled * (scaled + x.add_(1)).amax())  # `scaled` has to be stored


def launches_and_peak(step):
    launches, held = counts.launches, counts.held_bytes
    counts.peak_bytes = held
    step()
    assert counts.held_bytes == held
    return counts.launches - launches, counts.peak_bytes - held


device.install()
trials.install()
counts = device.settings()
with device.without_free_pages():
    check_values()
    counts.dry = 1
    large = [torch.empty(SIZE // 4, device="cuda") for _ in range(6)]
    steps = [partial(each, update, large) for each in WAYS]
    starved = [launches_and_peak(step) for step in steps]
assert counts.placeholder_bytes == 0
usual = [launches_and_peak(step) for step in steps]
assert [launches for launches, _ in starved] == [launches for launches, _ in usual]
assert all(SIZE <= peak < SIZE + (1 << 20) for _, peak in starved + usual), (starved, usual)
assert counts.placeholder_bytes > 0  # the driver was asked again
