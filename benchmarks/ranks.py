"""Steps on sharded parameters, with one process of one thread for each of two ranks."""

from __future__ import annotations

import itertools
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from contenders import agrees, random_lists
from measure import seconds
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from workloads import SHORT_LISTS, TINY

import foreach_backend as fb

RANKS = 2


class TrustRatio(torch.optim.Optimizer):
    """Momentum, scaled for each parameter by a ratio of two norms, as in LARS and LAMB."""

    def __init__(self, ps: list[torch.Tensor], lr: float) -> None:
        super().__init__(ps, {"lr": lr})

    def direction(self, p: DTensor, m: DTensor) -> torch.Tensor:
        return m * (p.norm() / m.norm().clamp(min=1e-6))

    def step(self) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                if "m" not in self.state[p]:
                    self.state[p]["m"] = torch.zeros_like(p)
                p.sub_(self.direction(p, self.state[p]["m"].lerp_(p.grad, 0.1)), alpha=group["lr"])


class Gathering(TrustRatio):
    """Each rank gets each tensor whole, as Muon needs it."""

    def direction(self, p: DTensor, m: DTensor) -> torch.Tensor:
        whole = m.full_tensor()
        replicas = DTensor.from_local(whole / whole.norm(), p.device_mesh, [Replicate()])
        return replicas.redistribute(placements=p.placements)


def orthogonalised(x: torch.Tensor) -> torch.Tensor:
    x = x / (x.norm() + 1e-7)
    wide = x.T if len(x) > x.shape[1] else x
    for _ in range(5):
        wide = 1.5 * wide - 0.5 * (wide @ wide.T) @ wide
    return wide.T if len(x) > x.shape[1] else wide


class Muon(TrustRatio):
    """The loop for one device, which calls products on DTensors."""

    def direction(self, p: DTensor, m: DTensor) -> torch.Tensor:
        return orthogonalised(m)


class GatheringMuon(TrustRatio):
    def direction(self, p: DTensor, m: DTensor) -> torch.Tensor:
        return distribute_tensor(orthogonalised(m.full_tensor()), p.device_mesh, p.placements, src_data_rank=None)


class MuonWithOwners(TrustRatio):
    """Written by hand: like matrices are dealt out to the ranks. It needs even shards, and enough of each shape."""

    def step(self) -> None:
        for group in self.param_groups:
            ps = sorted(group["params"], key=lambda p: p.shape)
            for batch in (ps[at : at + RANKS] for at in range(0, len(ps), RANKS)):
                shards = [p.to_local() for p in batch]
                for p, shard in zip(batch, shards):
                    if "m" not in self.state[p]:
                        self.state[p]["m"] = torch.zeros_like(shard)
                sent = torch.cat([self.state[p]["m"].lerp_(p.grad.to_local(), 0.1) for p in batch])
                dist.all_to_all_single(whole := torch.empty_like(sent), sent)
                dist.all_to_all_single(sent, orthogonalised(whole).contiguous())
                torch._foreach_sub_(shards, sent.chunk(RANKS), alpha=group["lr"])


MUONS = {
    "gathering": (GatheringMuon, False),
    "one device's loop": (Muon, False),
    "owners by hand": (MuonWithOwners, False),
    "gathering, independent=True": (GatheringMuon, True),
    "one device's loop, independent=True": (Muon, True),
}
OPTIMIZERS = {
    "AdamW, loop": partial(torch.optim.AdamW, foreach=False),
    "AdamW, foreach": partial(torch.optim.AdamW, foreach=True),
    "AdamW, fused=True": partial(torch.optim.AdamW, fused=True),
    "trust ratio": TrustRatio,
    "gathering": Gathering,
}


def _take_turns(ways: dict[str, tuple[Any, bool]], shapes: Any, mesh: Any, rounds: int) -> dict[str, tuple[float, int]]:
    """Gives each way's milliseconds and collectives. Ranks must make the same calls, so a round steps each once."""
    count, steps, want = mesh.get_group()._get_sequence_number_for_group, {}, None
    for way, (kind, is_fused) in ways.items():
        lists = random_lists(2, shapes, torch.float32, mesh.device_type)
        ps, gs = ([distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None) for x in xs] for xs in lists)
        for p, g in zip(ps, gs):
            p.grad = g
        optimizer = kind(ps, lr=1e-3)
        steps[way] = (fb.fuse(optimizer, independent=True) if is_fused else optimizer).step
        for _ in range(3):
            steps[way]()
        got = [[p.to_local() for p in ps]]
        assert agrees(got, want := want or got), f"wrong values from {way}"
    times: dict[str, list[float]] = {way: [] for way in steps}
    calls = {}
    for _ in range(rounds):
        for way, step in steps.items():
            dist.barrier()
            before = count()
            times[way].append(seconds(step, mesh.device_type))
            calls[way] = count() - before
    return {way: (1e3 * statistics.median(times[way]), calls[way]) for way in ways}


def elementwise_steps(mesh: Any, rounds: int, quick: bool) -> Iterator[dict[str, Any]]:
    workloads = {"tiny": TINY} if quick else {"tiny": TINY, "vit": SHORT_LISTS["vit"]}
    for (name, kind), (workload, shapes) in itertools.product(OPTIMIZERS.items(), workloads.items()):
        ways = {"plain": (kind, False), "independent": (kind, True)}
        (plain, plain_calls), (ours, calls) = _take_turns(ways, shapes, mesh, rounds).values()
        row = {"optimizer": name, "workload": workload, "plain ms": plain, "independent ms": ours}
        yield row | {"speed-up": plain / ours, "plain collectives": plain_calls, "independent collectives": calls}


def muons(mesh: Any, rounds: int, quick: bool) -> Iterator[dict[str, Any]]:
    width = 96 if quick else 384
    results = _take_turns(MUONS, [(width, width), (2 * width, width), (width, 2 * width)] * 6, mesh, rounds)
    for way, (milliseconds, calls) in results.items():
        yield {
            "Muon": way,
            "ms": milliseconds,
            "speed-up": results["gathering"][0] / milliseconds,
            "collectives": calls,
        }


def _rank(rank: int, suite: Any, folder: str, device: str, rounds: int, quick: bool, results: Any) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, init_method=f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    mesh = init_device_mesh(device, (RANKS,))
    rows = list(suite(mesh, rounds, quick))
    if rank == 0:
        results.put(rows)
    dist.destroy_process_group()


def measure(suite: Any, device: str, rounds: int, quick: bool) -> list[dict[str, Any]]:
    """With fewer GPUs than ranks, the ranks run on the CPU."""
    device = "cuda" if device.startswith("cuda") and torch.cuda.device_count() >= RANKS else "cpu"
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (suite, folder, device, rounds, quick, results), RANKS)
    return [{"device": device} | row for row in results.get()]
