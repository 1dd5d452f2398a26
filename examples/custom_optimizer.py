"""A LAMB-style optimizer, written as a plain loop. One decorator makes its step two kernel calls."""

from collections.abc import Iterable

import torch

import foreach_backend


class Lamb(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[torch.Tensor], lr: float = 0.01, decay: float = 0.01) -> None:
        super().__init__(parameters, {"lr": lr, "decay": decay})

    @torch.no_grad()
    @foreach_backend.fuse()
    def step(self) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                if "momentum" not in self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p)
                update = self.state[p]["momentum"].lerp_(p.grad, 0.1) + group["decay"] * p
                # `where` keeps the choice in the kernel. An `if` on a norm would need its value at once.
                size, length = p.norm(), update.norm()
                p.sub_(update * torch.where(length > 0, size / length, 1.0), alpha=group["lr"])


model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
optimizer = Lamb(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 16)).square().mean().backward()
    with foreach_backend.explain() as report:
        optimizer.step()
print(report)
assert report.launches == 2
