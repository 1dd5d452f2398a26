"""`fuse_all` fuses the optimizers that are made while it is in force."""

import copy

import pytest
import torch
from support import Each, assert_same, with_gradients

import foreach_backend as fb


def launches(optimizer):
    with fb.explain() as report:
        optimizer.step()
    return report.launches


def test_it_begins_at_once_and_ends_with_its_block():
    torch.manual_seed(0)
    earlier = torch.optim.SGD(with_gradients(), lr=0.5)
    with fb.fuse_all():
        torch.manual_seed(0)
        inside, copied = torch.optim.SGD(with_gradients(), lr=0.5), copy.deepcopy(torch.optim.SGD(with_gradients()))
        for p in copied.param_groups[0]["params"]:
            p.grad = torch.ones_like(p)
    assert [*map(launches, (earlier, inside, copied, torch.optim.SGD(with_gradients())))] == [0, 1, 1, 0]
    assert_same(inside.param_groups, earlier.param_groups)
    in_force = fb.fuse_all()
    made = torch.optim.SGD(with_gradients())
    with in_force:
        assert launches(made) == 1


def test_the_inner_one_decides(records):
    def is_once_per_shape():
        records.texts = []
        assert launches(Each(with_gradients(), lambda self, p: p.sub_(p.grad))) == 1
        return bool(records.texts)

    with fb.fuse_all(independent=True):
        with fb.fuse_all(independent=False):
            assert not is_once_per_shape()
        with fb.fuse_all():
            assert is_once_per_shape()


def test_it_takes_no_optimizer():
    with pytest.raises(TypeError, match="did you mean fuse"):
        fb.fuse_all(torch.optim.SGD(with_gradients()))
