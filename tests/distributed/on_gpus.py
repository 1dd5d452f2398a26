"""The batched collectives over NCCL. DTensor makes none on one rank, so one case calls them by itself."""

from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from owned_matrices import as_on_one_device, gathering, owned, polar
from sharding import clip, each, gathered, mesh_of, spread, train, trust_ratio
from torch.distributed.tensor import Shard


def by_hand(self, p):
    total = collectives.all_reduce(p.grad.to_local().sum(), "sum", dist.group.WORLD)
    p.to_local().add_(collectives.wait_tensor(total))


def check_steps():
    tensors = partial(spread, mesh=mesh_of(device="cuda"))
    for make in (partial(torch.optim.AdamW, fused=True), each(trust_ratio, begin=clip), each(gathered), each(by_hand)):
        steps, _ = train(make, tensors)
        assert not steps[-1].fell_back and steps[-1].collectives <= 4, f"{steps[-1]}\n{steps[-1].report}"


def check_owners():
    tensors = partial(spread, [(16, 8), (8, 16), (9, 9)] * 8, mesh_of(device="cuda"), dtype=torch.float64)
    for make in (gathering(), gathering(polar), each(as_on_one_device)):
        steps, _ = train(make, tensors)
        assert not steps[-1].fell_back and steps[-1].collectives <= 4, f"{steps[-1]}\n{steps[-1].report}"
        assert owned(steps[-1]) or dist.get_world_size() == 1


def check_a_shard_that_moves_to_another_dimension():
    def update(self, p):
        columns = p.grad.redistribute(placements=[Shard(1)])
        p.sub_((columns / columns.norm(dim=0)).redistribute(placements=p.placements))

    steps, _ = train(each(update), partial(spread, [(16, 8), (9, 9)] * 8, mesh_of(device="cuda")))
    assert not steps[-1].fell_back and steps[-1].collectives <= 3, f"{steps[-1]}\n{steps[-1].report}"
