"""Muon and AdamW on FSDP2's parameters. Run it with `torchrun --standalone --nproc-per-node 2 examples/fsdp2.py`.

With `--offload`, the shards and the optimizer's state stay on the CPU, and AdamW steps all of them there.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import foreach_backend

ranks, offloads = int(os.environ["WORLD_SIZE"]), "--offload" in sys.argv
device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")

torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(15, 15) for _ in range(8))).to(device)
policy = CPUOffloadPolicy(pin_memory=device == "cuda") if offloads else OffloadPolicy()
fully_shard(model, mesh=init_device_mesh(device, (ranks,)), offload_policy=policy)

matrices = [p for p in model.parameters() if p.dim() == 2 and not offloads]
others = [p for p in model.parameters() if p.dim() != 2 or offloads]
optimizers = [foreach_backend.fuse(torch.optim.AdamW(others))]
if matrices:  # Muon communicates, so all ranks must make the promise.
    optimizers.append(foreach_backend.fuse(torch.optim.Muon(matrices), independent=True))

for _ in range(3):
    model.zero_grad()
    model(torch.randn(8, 15, device=device)).square().mean().backward()
    with foreach_backend.explain() as report:
        for optimizer in optimizers:
            optimizer.step()
if dist.get_rank() == 0:
    print(report)
dist.destroy_process_group()
