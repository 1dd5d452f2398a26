"""Jobs on many tensors that are no optimizer's step. Each takes one row: a tensor, and its like from several models."""

from __future__ import annotations

import torch

MODELS = 8


def prune(weight: torch.Tensor, *others: torch.Tensor) -> None:
    size = weight.abs()
    weight.copy_(others[0] * (size >= size.quantile(0.25)))


def merge_by_ties(base: torch.Tensor, *tuned: torch.Tensor) -> None:
    """Keeps each model's largest changes, and averages those that agree with the majority's sign."""
    kept = []
    for weight in tuned:
        change = weight - base
        least = change.abs().flatten().kthvalue(max(change.numel() * 4 // 5, 1)).values
        kept.append(change * (change.abs() >= least))
    changes = torch.stack(kept)
    agrees = changes.sign() == changes.sign().sum(0).sign()
    base.add_((changes * agrees).sum(0) / agrees.sum(0).clamp(min=1), alpha=0.01)


def private_sgd(weight: torch.Tensor, *per_sample: torch.Tensor) -> None:
    """Clips each sample's gradient for each layer, and adds noise to their sum."""
    gradients = torch.stack(per_sample)
    factors = (1 / (gradients.flatten(1).norm(dim=1) + 1e-6)).clamp(max=1)
    total = torch.einsum("i,i...->...", factors, gradients) + torch.randn_like(weight) * 0.1
    weight.sub_(total, alpha=0.01 / len(per_sample))


def average(weight: torch.Tensor, *clients: torch.Tensor) -> None:
    weight.copy_(torch.stack(clients).mean(0))


JOBS = {
    "pruning by quantile": prune,
    "TIES merging": merge_by_ties,
    "DP-SGD": private_sgd,
    "federated averaging": average,
}
