"""Gradient clipping and an SGD step in three kernel calls: the norms, their total, and the scaled update."""

import torch

import foreach_backend

model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    with foreach_backend.explain() as report, foreach_backend.fuse():
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
print(f"norm {norm:.3f}\n{report}")
assert report.launches == 3
