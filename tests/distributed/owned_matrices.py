"""Replicated products and factorisations run on one rank for each matrix, over four ranks."""

import contextlib
import os
import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from sharding import (
    assert_alike,
    assert_batched,
    assert_resumes,
    clip,
    each,
    give_gradients,
    layers,
    measured,
    mesh_of,
    momentum,
    spread,
    train,
    whole,
)
from support import Each, has_reason, independent, row_by_row
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import foreach_backend as fb
from foreach_backend import reasons

RANK = dist.get_rank()
# Float64 keeps the rounding of partial sums, which the plain loop has, far below the tolerance.
uneven = partial(spread, [(7, 5), (5, 7), (9, 9)] * 8, dtype=torch.float64)
some_empty = partial(spread, [(7, 5), (2, 4), (1, 6)] * 8, dtype=torch.float64)
even = partial(spread, [(8, 4), (4, 8)] * 6, dtype=torch.float64)


def orthogonalised(x):
    x = x / (x.norm() + 1e-7)
    wide = x.mT if x.shape[-2] > x.shape[-1] else x
    for _ in range(3):
        gram = wide @ wide.mT
        wide = 1.875 * wide + (0.375 * gram @ gram - 1.25 * gram) @ wide
    return wide.mT if x.shape[-2] > x.shape[-1] else wide


def polar(x):
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    return u @ vh


def gathering(work=orthogonalised, **options):
    def update(self, p):
        result = work(momentum(self, p).full_tensor())
        p.sub_(distribute_tensor(result, p.device_mesh, p.placements, src_data_rank=None), alpha=0.1)

    return each(update, **options)


def as_on_one_device(self, p):
    p.sub_(orthogonalised(momentum(self, p)), alpha=0.1)


def owned(step):
    found = re.search(r"owned (\d+) of (\d+) matrices", str(step.report))
    return found and (int(found[1]), int(found[2]))


def assert_shared(make, tensors, collectives, expected):
    steps, _ = train(make, tensors)
    for step in steps:
        assert (step.fell_back, owned(step)) == (False, expected), str(step.report)
        assert step.collectives <= collectives, step


def check_each_matrix_has_one_owner():
    assert_shared(gathering(), uneven, 3, (6, 24))
    assert_shared(gathering(), some_empty, 3, (6, 24))
    assert_shared(gathering(lambda x: orthogonalised(x).float().double() * 2), uneven, 3, (6, 24))
    assert_shared(gathering(lambda x: (x @ x.T + torch.eye(len(x), dtype=x.dtype)) @ x / 99), uneven, 3, (6, 24))


def check_fewer_matrices_than_ranks():
    xs = spread([(7, 5)] * 3, dtype=torch.float64)
    work = lambda x: orthogonalised(x.full_tensor())
    step = measured(lambda: assert_alike(fb.foreach_map(work, xs), row_by_row(work, xs)))
    assert owned(step) == (int(RANK < 3), 3), str(step.report)


def check_the_load_is_balanced():
    tensors = partial(spread, [(4, 4)] * 12 + [(32, 32)] * 2, dtype=torch.float64)
    assert_shared(gathering(), tensors, 3, (1 if RANK < 2 else 6, 14))


def check_the_loop_for_one_device():
    assert_shared(each(as_on_one_device), uneven, 4, (6, 24))

    def scales_first(self, p):
        x = p.grad / 9
        for _ in range(3):
            x = 1.5 * x - 0.5 * (x @ x.T) @ x
        p.sub_(x + 0.1 * p)

    assert_shared(each(scales_first), even, 3, (3, 12))
    explicit = lambda self, p: p.sub_(orthogonalised(p.grad).redistribute(placements=p.placements))
    assert_shared(each(explicit), even, 4, (3, 12))


def check_stock_muon():
    results = []
    for wrap, mesh in ((independent, mesh_of()), (lambda optimizer: optimizer, None)):
        torch.manual_seed(0)
        ps = spread([(16, 8), (8, 16), (10, 10)] * 4)
        give_gradients(ps, 1)
        copies = [torch.nn.Parameter(p.clone() if mesh else p.full_tensor()) for p in ps]
        for p, copy in zip(ps, copies):
            copy.grad = p.grad if mesh else p.grad.full_tensor()
        step = measured(wrap(torch.optim.Muon(copies, lr=0.02)).step)
        assert not mesh or (owned(step), step.collectives) == ((3, 12), 4), f"{step}\n{step.report}"
        results.append(
            [(whole(copy - p).to_local() if mesh else copy - p.full_tensor()) for p, copy in zip(ps, copies)]
        )
    # It computes in bfloat16, and the ranks round their parts of the norm.
    for got, want in zip(*results):
        assert (got - want).norm() < 0.05 * want.norm()


def check_state_keeps_its_placements_and_shards():
    def update(self, p):
        state, g = self.state[p], p.grad
        state["left"] = g @ g.T + state.get("left", 0 * (g @ g.T))
        state["right"] = g.T @ g  # Each rank has a partial sum of its own.
        state["local"] = state["right"].to_local().square()
        p.sub_(state["left"] @ g @ state["right"], alpha=1e-3)

    def overwrites_an_operand(self, p):
        m = momentum(self, p)
        transposed = m.T
        right = transposed @ m
        m.mul_(0.5)
        p.sub_(m @ right + m @ (transposed @ m), alpha=1e-3)

    for step in (update, overwrites_an_operand):
        steps, _ = train(each(step), even)
        assert not steps[-1].fell_back and owned(steps[-1]), str(steps[-1].report)


def check_replicated_state():
    def update(self, p):
        state, g = self.state[p], whole(p.grad)
        if not state:
            state["left"] = DTensor.from_local(torch.eye(len(p), dtype=p.dtype), p.device_mesh, [Replicate()])
        left = state["left"].lerp_(g @ g.T, 0.1).to_local()
        result = torch.cholesky_solve(g.to_local(), torch.linalg.cholesky(left))
        p.sub_(distribute_tensor(result, p.device_mesh, p.placements, src_data_rank=None))

    assert_shared(each(update), uneven, 4, (6, 24))


def check_work_that_may_differ_is_never_shared():
    own = torch.full((1,), float(RANK), dtype=torch.float64)
    for change in (lambda x: x + RANK, lambda x: x + own, torch.neg if RANK else torch.abs):
        assert_shared(gathering(lambda x, change=change: orthogonalised(change(x))), uneven, 2, None)
    steps, _ = train(gathering(lambda x: orthogonalised(x) * (RANK + 1)), uneven)
    assert has_reason(steps[-1].report, reasons.RANKS_WORK_APART) and steps[-1].collectives == 2
    assert_shared(gathering(lambda x: x if RANK == 2 else orthogonalised(x)), uneven, 2, None)

    def plain_state(self, p):
        g = p.grad.full_tensor()
        left = self.state[p].setdefault("left", torch.full((len(p),) * 2, RANK + 1.0, dtype=p.dtype))
        p.sub_(distribute_tensor(left @ g, p.device_mesh, p.placements, src_data_rank=None))

    assert_shared(each(plain_state), uneven, 2, None)


def assert_maps_alike(function, make, falls_back=False):
    results = []
    for way in (row_by_row, fb.foreach_map):
        torch.manual_seed(0)
        xs = make()
        step = measured(lambda way=way, xs=xs: results.append(way(function, xs)))
    assert_alike(*results)
    assert step.fell_back == falls_back, str(step.report)
    return step


def check_chains_that_differ_between_ranks():
    def edits(g, is_edited):
        product = g @ g.T
        if is_edited(product.to_local()):
            product.to_local().mul_(2)
        return product.full_tensor()

    one_empty = partial(spread, [(9, 4)] * 6, dtype=torch.float64)
    on_a_grid = partial(even, mesh=mesh_of(2, 2), placements=[Shard(0), Shard(1)])
    assert_maps_alike(partial(edits, is_edited=torch.numel), one_empty, falls_back=True)
    assert_maps_alike(partial(edits, is_edited=lambda x: RANK == 0), on_a_grid, falls_back=True)
    assert_maps_alike(lambda g: (g @ g.T * (RANK + 1)).full_tensor(), even, falls_back=True)
    assert_maps_alike(lambda g: (g.T @ g / (len(g.to_local()) + 1)).full_tensor(), one_empty, falls_back=True)


def check_a_chain_means_what_its_ops_meant():
    def under_autocast(g):
        product = g.T @ g
        with torch.autocast("cpu"):
            return product.full_tensor()

    assert_maps_alike(under_autocast, partial(spread, [(8, 4)] * 6))
    assert_maps_alike(lambda g: (g.T @ g).fill_(1).full_tensor(), even)


def check_a_small_product_of_a_tall_matrix_gathers_nothing():
    step = assert_maps_alike(lambda g: (g.T @ g).full_tensor(), partial(spread, [(512, 4)] * 6, dtype=torch.float64))
    assert step.collectives == 2 and not owned(step)


def check_a_result_that_later_shared_work_writes():
    def twice(g):
        x = g.full_tensor()
        product = x @ x.T
        scale = (g.to_local() * product[:2].sum()).sum()
        total = DTensor.from_local(scale, g.device_mesh, [Partial()]).full_tensor()
        return product[:2].mul_(total) @ x

    assert owned(assert_maps_alike(twice, uneven))


def check_rates_that_differ():
    update = lambda self, p: p.sub_(orthogonalised(momentum(self, p)), alpha=0.1 * (RANK + 1))
    assert_shared(each(update), uneven, 4, (6, 24))


def check_two_dimensions():
    grid = mesh_of(2, 2)
    for parallel in (False, True):
        tensors = lambda parallel=parallel: [p.double() for p in layers(grid, parallel).parameters() if p.dim() == 2]
        for make in (gathering(), each(as_on_one_device)):
            steps, _ = train(make, tensors)
            assert not steps[-1].fell_back and owned(steps[-1]), str(steps[-1].report)
            assert steps[-1].collectives <= 10, steps[-1]


def check_tensor_parallelism_on_layers_that_are_not_square():
    grid = mesh_of(2, 2)

    def tensors():
        model = torch.nn.Sequential(
            *(torch.nn.Linear(*x, bias=False) for x in [(8, 16), (16, 8), (16, 64), (64, 16)] * 3)
        )
        plan = {str(at): (ColwiseParallel, RowwiseParallel)[at % 2]() for at in range(len(model))}
        return list(fully_shard(parallelize_module(model.double(), grid["tp"], plan), mesh=grid["dp"]).parameters())

    steps, _ = train(each(as_on_one_device), tensors, steps=2)
    assert owned(steps[-1])[1] == 12, str(steps[-1].report)
    give_gradients(ps := tensors(), 0)
    assert owned(step := measured(independent(torch.optim.Muon(ps)).step))[1] == 12, str(step.report)


def check_experts_need_no_collective():
    def update(self, p):
        m = momentum(self, p)
        p.sub_(m @ m.mT @ m, alpha=0.01)

    assert_batched(each(update), 0, partial(spread, [(8, 4, 6)] * 6))


def check_factorisations():
    assert_shared(gathering(polar), uneven, 4, (6, 24))
    assert_shared(gathering(polar, begin=clip), uneven, 6, (6, 24))
    # Without room for their results they are made again, and each wave has a matrix for each rank.
    with mock.patch.dict(os.environ, {"FOREACH_BACKEND_MEMORY_MB": "0"} if RANK == 1 else {}):
        assert_shared(gathering(polar), uneven, 3 + 2 * 2 * 6, (6, 24))
    steps, _ = train(gathering(lambda x: polar(x + RANK)), uneven, steps=1)
    assert has_reason(steps[0].report, reasons.RANKS_FACTORISE_APART)


def check_a_factorisation_that_fails_on_its_owner():
    def update(self, p, catches):
        g = momentum(self, p).full_tensor()
        with contextlib.suppress(*[torch.linalg.LinAlgError] * catches):
            g = torch.linalg.cholesky(g @ g.T) @ g
        p.sub_(distribute_tensor(g, p.device_mesh, p.placements, src_data_rank=None))

    for catches in (False, True):
        for tensors in (
            partial(spread, [(4, 8)] * 12),
            partial(spread, [(4, 8)] * 12, mesh_of(2, 2), [Shard(0), Shard(1)]),
        ):
            runs = []
            for wrap in (lambda optimizer: optimizer, independent):
                torch.manual_seed(0)
                give_gradients(ps := tensors(dtype=torch.float64), 0)
                ps[6].grad.zero_()
                optimizer = wrap(Each(ps, partial(update, catches=catches)))
                with (
                    contextlib.nullcontext() if catches else pytest.raises(torch.linalg.LinAlgError),
                    fb.explain() as report,
                ):
                    optimizer.step()
                runs.append((ps, [optimizer.state.get(p, {}) for p in ps]))
            assert_alike(*runs)
            assert has_reason(report, reasons.SOLVER_FAILS), str(report)


def check_a_lost_vote():
    for tensors in (uneven, partial(even, mesh=mesh_of(2, 2), placements=[Shard(0), Shard(1)])):
        with mock.patch.dict(os.environ, {"FOREACH_BACKEND_DISABLE": "1"} if RANK == 1 else {}):
            steps, plain = train(each(as_on_one_device), tensors, steps=2)
        assert steps[-1].collectives > plain[-1] and not owned(steps[-1])


def check_a_rank_with_less_memory():
    with mock.patch.dict(os.environ, {"FOREACH_BACKEND_MEMORY_MB": "0"} if RANK == 1 else {}):
        assert_shared(gathering(), uneven, 2 + 2 * 6, (6, 24))
        assert_shared(each(as_on_one_device), uneven, 2 + 3 * 6, (6, 24))


def check_a_shard_moves_to_another_dimension():
    """DTensor uses this op only on GPUs, but gloo can run it."""
    name = mesh_of().get_group().group_name
    for dims in ((0, 1), (2, 0), (1, 1)):
        move = lambda x, dims=dims: torch.ops._dtensor.shard_dim_alltoall(x, *dims, name) + 1
        torch.manual_seed(RANK)
        xs, got = [torch.randn(shape) for shape in [(4, 8, 3), (8, 4, 1)] * 3], []
        step = measured(lambda move=move, xs=xs, got=got: got.extend(fb.foreach_map(move, xs)))
        assert_alike(got, row_by_row(move, xs), exact=True)
        assert (step.fell_back, step.collectives) == (False, 2), str(step.report)
    with mock.patch.dict(os.environ, {"FOREACH_BACKEND_DISABLE": "1"} if RANK == 1 else {}):
        assert_alike(fb.foreach_map(move, xs), got, exact=True)


def check_a_checkpoint_resumes():
    def start():
        torch.manual_seed(0)
        model = layers(mesh_of(), bias=False)
        return model, independent(torch.optim.Muon(model.parameters()))

    def advance(model, optimizer, seed):
        give_gradients(model.parameters(), seed)
        assert owned(measured(optimizer.step))
        optimizer.zero_grad()
        return get_state_dict(model, optimizer)

    assert_resumes(start, advance)


def check_the_recipe_for_zero():
    runs = []
    for wrap in (lambda optimizer: optimizer, independent):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(32)))
        )
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        wrap(optimizer.optim)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 8) + RANK).square().sum().backward()
            step = measured(optimizer.step)
        runs.append(list(model.parameters()))
    assert_alike(*runs)
    assert not step.fell_back and step.report.launches == 1, str(step.report)
