"""An exponential moving average of a model's weights, compiled to one kernel call."""

import copy

import torch

import foreach_backend


@torch.compile(backend="foreach")
@torch.no_grad()
def update(averages: list[torch.Tensor], weights: list[torch.Tensor], decay: float) -> None:
    for average, weight in zip(averages, weights):
        average.mul_(decay).add_(weight, alpha=1 - decay)


model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
averaged = copy.deepcopy(model)
for step in range(1, 5):
    with foreach_backend.explain() as report:
        update(list(averaged.parameters()), list(model.parameters()), step / (step + 10))
print(report)
assert (report.launches, report.kernels_built) == (1, 0)
