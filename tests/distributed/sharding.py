"""Steps the same DTensors plainly and once per shape, and compares values, placements and collectives."""

import functools
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from support import Each, fell_back, independent
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_leaves

import foreach_backend as fb

# Over four ranks, 7 rows make uneven shards, and 2 rows empty ones.
SHAPES = [(7, 2), (2,), (2, 8), (8,)] * 4


@functools.cache
def mesh_of(*sizes, device="cpu"):
    sizes = sizes or (dist.get_world_size(),)
    return init_device_mesh(device, sizes, mesh_dim_names=("dp", "tp")[: len(sizes)])


def spread(shapes=SHAPES, mesh=None, placements=None, dtype=torch.float32):
    whole = [torch.randn(shape, dtype=dtype) for shape in shapes]
    return [distribute_tensor(x, mesh or mesh_of(), placements or [Shard(0)], src_data_rank=None) for x in whole]


def layers(mesh, with_tensor_parallelism=False, bias=True):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias) for _ in range(6)))
    if with_tensor_parallelism:
        plan = {str(at): (ColwiseParallel, RowwiseParallel)[at % 2]() for at in range(6)}
        model, mesh = parallelize_module(model, mesh["tp"], plan), mesh["dp"]
    return fully_shard(model, mesh=mesh)


def local(x):
    return x.to_local() if isinstance(x, DTensor) else x


def collectives_so_far():
    return sum(group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map)


def assert_alike(got, want, exact=False):
    got, want = tree_leaves(got), tree_leaves(want)
    describe = lambda xs: [(type(x), getattr(x, "placements", None), getattr(x, "shape", None)) for x in xs]
    assert describe(got) == describe(want)
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    torch.testing.assert_close([*map(local, got)], [*map(local, want)], **tolerance)


@dataclass
class Step:
    collectives: int
    report: object

    @property
    def fell_back(self):
        return fell_back(self.report)


def measured(run):
    before = collectives_so_far()
    with fb.explain() as report:
        run()
    return Step(collectives_so_far() - before, report)


def give_gradients(ps, seed):
    torch.manual_seed(seed)
    for p in ps:
        whole = torch.randn(p.shape, dtype=p.dtype, device=p.device)
        is_sharded = isinstance(p, DTensor)
        p.grad = distribute_tensor(whole, p.device_mesh, p.placements, src_data_rank=None) if is_sharded else whole


def train(make, tensors=spread, steps=3, before=lambda step: None, wrap=independent, closure=None):
    """Gives what each fused step did, and the number of collectives of each plain one."""
    runs = []
    for way in (lambda optimizer: optimizer, wrap):
        torch.manual_seed(0)
        optimizer, history = way(make(ps := [torch.nn.Parameter(x) for x in tensors()])), []
        for step in range(steps):
            give_gradients(ps, step)
            with torch.no_grad():
                before(step)
                history.append(measured(functools.partial(optimizer.step, *[closure] * bool(closure))))
        runs.append(([ps, [p.grad for p in ps], [optimizer.state.get(p, {}) for p in ps]], history))
    with torch.no_grad():
        assert_alike(runs[1][0], runs[0][0])
    return runs[1][1], [step.collectives for step in runs[0][1]]


def assert_batched(make, collectives, *args, **kwargs):
    """`collectives` are those of each step, with its votes."""
    steps, _ = train(make, *args, **kwargs)
    for step in steps:
        assert not step.fell_back and step.report.launches and step.collectives == collectives, f"{step}\n{step.report}"


def assert_resumes(start, advance):
    """`start` gives a model and its optimizer. `advance` steps those from a seed, and gives their state."""
    first, second, folder = start(), start(), f"{sys.argv[3]}/checkpoint"
    checkpoint.save(dict(zip("mo", advance(*first, 0))), checkpoint_id=folder)
    checkpoint.load(saved := dict(zip("mo", get_state_dict(*second))), checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    (got, resumed), (want, unbroken) = advance(*second, 9), advance(*first, 9)
    assert_alike((got, resumed["state"]), (want, unbroken["state"]), exact=True)


def each(update, **options):
    return lambda ps: Each(ps, update, **options)


def momentum(self, p):
    if "m" not in (state := self.state[p]):
        state["m"] = torch.zeros_like(p)
    return state["m"].mul_(0.75).add_(p.grad)


def whole(x):
    return x.redistribute(placements=[Replicate()] * x.device_mesh.ndim) if isinstance(x, DTensor) else x


def trust_ratio(self, p):
    m = momentum(self, p)
    p.sub_(m * (whole(p.norm()) / whole(m.norm()).clamp(min=1e-6)), alpha=0.1)


def gathered(self, p):
    x = momentum(self, p).full_tensor()
    x = x / (x.norm() + 1e-6)
    x = 1.5 * x - 0.5 * (x @ x.T) @ x if p.dim() == 2 else x
    replicas = DTensor.from_local(x, p.device_mesh, [Replicate()] * p.device_mesh.ndim)
    p.sub_(replicas.redistribute(placements=p.placements), alpha=0.1)


def clip(self):
    torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0, foreach=False)
