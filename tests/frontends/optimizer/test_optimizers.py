"""Published optimizers, unmodified, follow their eager trajectories."""

import pytest
import torch
from support import assert_same, has_reason

import foreach_backend as fb
from foreach_backend import reasons

zoo = pytest.importorskip("support.optimizer_zoo", reason="it needs the torch-optimizer package")
WAYS, train = zoo.WAYS, zoo.train
ZOO = {name: entry for name, entry in zoo.ZOO.items() if entry.source != "pytorch_optimizer"}
SHAPES = [(8, 6), (8,), (5, 8), (5,)]
# On CUDA a wait for the stream runs all pending work, so no two of their parameters share a launch.
WAIT_FOR_EACH_PARAMETER = "ASGD A2GradExp A2GradInc A2GradUni Adafactor Lamb NovoGrad SWATS".split()
# With independent=True these run on every parameter, in some step or in all.
FALL_BACK = {
    "LBFGS": reasons.USES_STATE_EARLY,
    "A2GradExp (torch-optimizer)": reasons.READS_RAW_MEMORY,
    "A2GradInc (torch-optimizer)": reasons.READS_RAW_MEMORY,
    "A2GradUni (torch-optimizer)": reasons.READS_RAW_MEMORY,
    "AccSGD (torch-optimizer)": reasons.READS_RAW_MEMORY,
    "Adafactor (torch-optimizer)": reasons.FEW_ALIKE,
    "Adahessian (torch-optimizer)": reasons.NEEDS_GRAD,
}
# There ASGD reads its step size from the device, and Shampoo moves its matrices to the CPU.
FALL_BACK_ON_CUDA = FALL_BACK | {"ASGD": reasons.NEEDS_REAL_NUMBER, "Shampoo (torch-optimizer)": reasons.MOVES_DATA}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ZOO)
def test_trajectory_under_fuse(name, device, request):
    if why := (FALL_BACK_ON_CUDA if device == "cuda" else FALL_BACK).get(name):
        request.applymarker("falls_back")
    shapes = [(8, 6), (8,)] * 4
    want = train(name, WAYS["plain"], shapes, 12, device, torch.float64)
    for way in ("fuse", "independent"):
        with fb.explain() as report:
            assert_same(train(name, WAYS[way], shapes, 12, device, torch.float64), want, exact=False)
        batches = ZOO[name].batches and not (device == "cuda" and name.partition(" ")[0] in WAIT_FOR_EACH_PARAMETER)
        assert report.launches > 0 or not batches, str(report)
    assert not why or has_reason(report, why), str(report)


@pytest.mark.parametrize("name", ["AdamW", "AdamW foreach", "SGD", "NAdam foreach", "AveragedModel EMA"])
def test_trajectory_when_compiled(name, device):
    with fb.explain() as report:
        got = train(name, WAYS["compiled"], SHAPES, 5, device)
    assert_same(got, train(name, WAYS["plain"], SHAPES, 5, device), exact=False)
    assert report.launches > 0


def test_a_grad_scaler_step(device):
    def run(wrap):
        torch.manual_seed(0)
        ps = [torch.randn(shape, device=device, requires_grad=True) for shape in SHAPES]
        optimizer, scaler = torch.optim.Adam(ps), torch.amp.GradScaler(device)
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            with torch.enable_grad():
                scaler.scale(sum((p * p).sum() for p in ps) * factor).backward()
            wrap(lambda optimizer=optimizer: (scaler.step(optimizer), scaler.update()))()
        return ps, scaler.get_scale()

    with fb.explain() as report:
        assert_same(run(fb.fuse()), run(lambda step: step), exact=False)
    assert report.launches >= 2
