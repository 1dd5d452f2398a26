"""`independent=True` and `foreach_map` on DTensors, over four ranks."""

import contextlib
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sharding import (
    SHAPES,
    assert_alike,
    assert_batched,
    assert_resumes,
    clip,
    each,
    gathered,
    give_gradients,
    layers,
    measured,
    mesh_of,
    momentum,
    spread,
    train,
    trust_ratio,
    whole,
)
from support import Each, has_reason, independent, row_by_row
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import foreach_backend as fb
from foreach_backend import reasons

RANK = dist.get_rank()


def on_one_rank(**variables):
    return mock.patch.dict(os.environ, variables if RANK == 1 else {})


def check_a_step_without_collectives_adds_none():
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        assert_batched(partial(torch.optim.AdamW, **options), 0)
    steps, _ = train(partial(torch.optim.AdamW, fused=True))
    assert steps[-1].report.launches == 1, str(steps[-1].report)
    # Not even if an earlier step had some.
    now = {}
    update = lambda self, p: trust_ratio(self, p) if now["step"] == 0 else p.sub_(momentum(self, p))
    steps, _ = train(each(update), before=lambda step: now.update(step=step))
    assert [step.collectives for step in steps] == [2, 0, 0]


def check_one_call_for_each_level_and_dtype():
    def centred(self, p):
        m = momentum(self, p)
        m = m - whole(m.sum(0, keepdim=True))
        p.sub_(m / (whole(m.norm()) + 1))

    assert_batched(each(trust_ratio), 2)
    assert_batched(each(gathered), 4)  # the vectors are gathered, and the matrices go to their owners and back
    assert_batched(each(centred), 3)
    # On a rank with an empty shard, nothing but its size comes from the gather.
    assert_batched(each(lambda self, p: (gathered(self, p), p.grad.div_(whole(p.norm())))), 5)
    assert_batched(each(trust_ratio), 3, lambda: spread() + spread(dtype=torch.float64))


def check_totals():
    def add_up(self):
        total = torch.zeros(())
        for p in self.param_groups[0]["params"]:
            total += p.grad.square().sum().full_tensor()
        self.scale = total.rsqrt()

    assert_batched(each(lambda self, p: p.sub_(momentum(self, p)), begin=clip), 2)
    assert_batched(each(trust_ratio, begin=clip), 3)
    assert_batched(each(lambda self, p: p.to_local().sub_(p.grad.to_local() * self.scale), begin=add_up), 2)


def check_two_dimensions():
    grid = mesh_of(2, 2)
    hybrid, parallel = (lambda tp=tp: list(layers(grid, tp).parameters()) for tp in (False, True))
    assert_batched(torch.optim.AdamW, 0, parallel)
    assert_batched(each(trust_ratio), 2, hybrid)
    for update in (trust_ratio, gathered):
        steps, plain = train(each(update), parallel)
        assert not steps[-1].fell_back and steps[-1].collectives <= 9 < plain[-1], f"{steps[-1]}\n{steps[-1].report}"


def check_several_meshes_beside_plain_tensors():
    grid = mesh_of(2, 2)

    def tensors():
        own = spread(mesh=grid["dp"]) + spread(placements=[Replicate()]) + spread(mesh=grid["tp"])
        return spread() + [torch.randn(3) for _ in range(4)] + own

    assert_batched(each(trust_ratio), 6, tensors)
    # Rank 3 holds nothing of these, and takes no part.
    few = DeviceMesh("cpu", [0, 1, 2])
    update = lambda self, p: (trust_ratio if p.device_mesh is few else momentum)(self, p)
    assert_batched(each(update), 2 * (RANK < 3), lambda: spread() + spread(mesh=few))
    # No vote in turn could reach all ranks here.
    steps, plain = train(each(trust_ratio), lambda: spread(mesh=few) + spread())
    assert steps[-1].fell_back and steps[-1].collectives == plain[-1] + 1 + (RANK < 3)


def check_foreach_map():
    def mapped(function, collectives, make):
        results = []
        for way in (row_by_row, fb.foreach_map):
            torch.manual_seed(RANK)
            columns = make()
            step = measured(lambda way=way, columns=columns: results.append((columns, way(function, *columns))))
        assert_alike(*results)
        assert not step.fell_back and step.collectives in collectives, f"{step}\n{step.report}"
        return results[1]

    partial_sums = lambda: [[DTensor.from_local(torch.randn(shape), mesh_of(), [Partial()]) for shape in SHAPES]]
    mapped(lambda x: (x * 2, x.full_tensor()), [2], partial_sums)
    mapped(lambda x: x.redistribute(placements=[Shard(0)]), [2], partial_sums)
    mapped(lambda x, y: torch.mul(x, 2, out=y), [0], lambda: [spread(), spread()])
    mapped(lambda x: x.to_local().sign().sum().item(), [0], lambda: [spread()])
    replicas = lambda: [[x.sign() for x in spread(placements=[Replicate()])]]
    mapped(lambda x: (isinstance(total := x.sum().item(), float), total + float(x.max())), [0], replicas)
    (xs,), views = mapped(lambda x: x.unsqueeze(1), [0], lambda: [spread()])
    views[-1].add_(1)
    assert xs[-1]._version == 1 and torch.equal(xs[-1].to_local(), views[-1].to_local().squeeze(1))
    _, pairs = mapped(lambda x: [x + 1] * 2, [0], lambda: [spread()])
    assert all(a is b for a, b in pairs)


def check_a_rank_that_cannot_record():
    now = {}

    def update(self, p):
        if RANK == 1 and now["step"] in (0, 2, 3):
            p.grad.to_local().numpy()
        trust_ratio(self, p)

    # It backs off in step 4.
    steps, plain = train(each(update), steps=6, before=lambda step: now.update(step=step))
    assert [step.collectives for step in steps] == [plain[0] + 1, 2, *[plain[0] + 1] * 3, 2]
    assert RANK == 1 or has_reason(steps[0].report, reasons.LOST_VOTE)
    grid = mesh_of(2, 2)
    both = lambda: spread([(8, 2), (4, 6)] * 4, grid, [Shard(0), Shard(1)])
    steps, _ = train(each(update), both, steps=2, before=lambda step: now.update(step=step))
    assert [step.fell_back for step in steps] == [True, False]
    with on_one_rank(FOREACH_BACKEND_DISABLE="1"):
        steps, plain = train(each(trust_ratio))
        assert steps[-1].collectives == plain[-1] + 1
        xs = spread()
        assert_alike(fb.foreach_map(DTensor.full_tensor, xs), [x.full_tensor() for x in xs], exact=True)


def check_a_rank_with_less_memory():
    large = partial(spread, [(4096,), (2015,)] * 12)
    with on_one_rank(FOREACH_BACKEND_MEMORY_MB="1"):
        steps, plain = train(each(gathered), large)
        assert not steps[-1].fell_back and 3 < steps[-1].collectives < plain[-1] / 2, steps[-1]
    with on_one_rank(FOREACH_BACKEND_MEMORY_MB="0"):
        steps, plain = train(each(trust_ratio))
        assert not steps[-1].fell_back and steps[-1].collectives == plain[-1] + 2, steps[-1]


def check_branches():
    def on_a_local_value(self, p):
        norm = whole(p.norm())
        if p.grad.to_local().sum() > 0:  # so some ranks never use the norm
            p.to_local().div_(norm.to_local() + 1)

    def on_a_collective(self, p):
        if p.grad.sum().full_tensor() > 0:
            p.sub_(p.grad)

    assert_batched(each(on_a_local_value), 2, partial(spread, [(7, 2)] * 16))
    steps, _ = train(each(on_a_collective))
    assert has_reason(steps[0].report, reasons.READS_COLLECTIVE)


def check_an_error_on_one_rank():
    def update(self, p):
        trust_ratio(self, p)
        if RANK == 1 and p.dim() == 3:
            raise ZeroDivisionError

    runs = []
    for wrap in (lambda optimizer: optimizer, independent):
        torch.manual_seed(0)
        give_gradients(ps := spread([*SHAPES, (4, 1, 2)]), 0)
        with pytest.raises(ZeroDivisionError) if RANK == 1 else contextlib.nullcontext():
            wrap(Each(ps, update)).step()
        runs.append(ps)
    assert_alike(*runs)


def check_a_closure_that_communicates():
    class Closing(Each):
        def step(self, closure):
            closure()
            super().step()

    x = spread()[0]
    with on_one_rank(FOREACH_BACKEND_DISABLE="1"):
        steps, plain = train(lambda ps: Closing(ps, trust_ratio), closure=lambda: x.full_tensor().sum())
    assert steps[-1].collectives == plain[-1] + 1
    assert_batched(lambda ps: Closing(ps, trust_ratio), 3, closure=lambda: x.full_tensor().sum())


def check_a_map_inside_a_step():
    def begin(self):
        self.param_groups[0]["params"][3]  # this drops the step's own record
        fb.foreach_map(lambda p: p.div_(whole(p.norm())), self.param_groups[0]["params"])

    steps, _ = train(each(momentum, begin=begin))
    assert steps[-1].collectives == 3


def check_what_falls_back():
    for update, reason in [
        (lambda self, p: p.add_(torch.rand_like(p)), reasons.RANDOM_SHARDS),
        (lambda self, p: p.mul_(p.grad.to_local().sum().item()), reasons.NEEDS_REAL_NUMBER),
        (lambda self, p: dist.all_reduce(p.to_local().sum()), reasons.OTHER_COLLECTIVE),
    ]:
        steps, plain = train(each(update), steps=1)
        assert has_reason(steps[0].report, reason) and steps[0].collectives == plain[0], str(steps[0].report)


def check_indexing_a_shard_leaves_no_mask_behind():
    torch.manual_seed(0)
    xs, index = spread([(8, 2)] * 4), DTensor.from_local(torch.tensor([[7, 0]]), mesh_of(), [Replicate()])
    pick = lambda x: x.gather(0, index).full_tensor()
    assert_alike(fb.foreach_map(pick, xs), row_by_row(pick, xs), exact=True)


def check_ranks_that_differ_back_off():
    def update(self, p):
        first = whole(p.norm())
        p.div_(whole((p.grad / first if RANK == 1 else p.grad).norm()))

    steps, plain = train(each(update))
    assert has_reason(steps[0].report, reasons.RANKS_DIFFER) and steps[-1].collectives == plain[-1] + 1


def check_no_vote_without_the_promise():
    steps, plain = train(each(trust_ratio), wrap=fb.fuse if RANK == 1 else lambda optimizer: optimizer)
    assert steps[-1].collectives == plain[-1]


def check_a_checkpoint_resumes():
    def start():
        torch.manual_seed(0)
        model = layers(mesh_of())
        return model, independent(torch.optim.AdamW(model.parameters()))

    def advance(model, optimizer, seed):
        torch.manual_seed(seed + RANK)
        model(torch.randn(3, 8)).square().sum().backward()
        assert not measured(optimizer.step).fell_back
        optimizer.zero_grad()
        return get_state_dict(model, optimizer)

    assert_resumes(start, advance)
