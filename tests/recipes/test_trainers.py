"""The recipes in examples/trainers give the plain run's weights. `make test-recipes` installs what they need."""

import importlib
from functools import partial
from pathlib import Path

import pytest
import torch
from support import assert_same

import foreach_backend as fb


@pytest.mark.parametrize("independent", [False, True])
@pytest.mark.parametrize("recipe", ["with_trainer", "with_lightning", "with_accelerate"])
def test_a_run_and_its_resumption(recipe, independent, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples/trainers")
    train = torch.enable_grad()(importlib.import_module(recipe).train)
    want = train(lambda optimizer: optimizer, tmp_path / "plain").state_dict()
    # The plain run's checkpoint and its own.
    for folder, resume in (("fused", False), ("fused", True), ("plain", True)):
        with fb.explain() as report:
            got = train(partial(fb.fuse, independent=independent), tmp_path / folder, resume).state_dict()
        assert_same(got, want, exact=False)  # `sqrt` and norms may differ in the last bit
        steps, tensors = 4 if resume else 8, 40
        assert report.fused_ops >= steps * tensors * 8 and "every parameter" not in str(report), str(report)
