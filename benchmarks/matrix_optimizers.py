"""Matrix optimizers as plain loops, and the same steps on matrices that are stacked by hand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Takes a gradient or a stack of them, with their state, and gives the direction of the step.
Direction = Callable[[Tensor, dict[str, Any]], Tensor]


def _average(state: dict[str, Any], name: str, value: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(value)
    return state[name].lerp_(value, 0.125)


def _covariance(g: Tensor, state: dict[str, Any]) -> Tensor:
    """The diagonal keeps its eigenvalues apart, so that every way finds the same vectors."""
    spread = torch.arange(1.0, g.size(-2) + 1, device=g.device).diag()
    return _average(state, "covariance", g @ g.mT) * 1e-3 + spread


def muon(g: Tensor, state: dict[str, Any]) -> Tensor:
    x = _average(state, "momentum", g)
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        x = 1.5 * x - 0.5 * (x @ x.mT) @ x
    return x


def muon_with_buffers(g: Tensor, state: dict[str, Any]) -> Tensor:
    x = _average(state, "momentum", g)
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    square, other = x.new_empty(*x.shape[:-1], x.size(-2)), torch.empty_like(x)
    product, scaled_product = (torch.mm, torch.addmm) if x.dim() == 2 else (torch.bmm, torch.baddbmm)
    for _ in range(5):
        product(x, x.mT, out=square)
        x, other = scaled_product(x, square, x, beta=1.5, alpha=-0.5, out=other), x
    return x


def shampoo(g: Tensor, state: dict[str, Any]) -> Tensor:
    values, vectors = torch.linalg.eigh(_covariance(g, state))
    return (vectors * values.rsqrt().unsqueeze(-2)) @ (vectors.mT @ _average(state, "momentum", g))


def soap(g: Tensor, state: dict[str, Any]) -> Tensor:
    covariance = _covariance(g, state)
    basis = state["basis"] = torch.linalg.qr(covariance @ state.get("basis", covariance)).Q
    return basis @ (basis.mT @ _average(state, "momentum", g)).clamp(-1, 1)


def cholesky(g: Tensor, state: dict[str, Any]) -> Tensor:
    return torch.cholesky_solve(_average(state, "momentum", g), torch.linalg.cholesky(_covariance(g, state)))


DIRECTIONS: dict[str, Direction] = {x.__name__: x for x in (muon, muon_with_buffers, shampoo, soap, cholesky)}


class Looped(torch.optim.Optimizer):
    def __init__(self, parameters: list[Tensor], direction: Direction) -> None:
        super().__init__(parameters, {"lr": 0.01})
        self.direction = direction

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in group["params"]:
                p.sub_(self.direction(p.grad, self.state[p]), alpha=group["lr"])


class StackedByHand(Looped):
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            alike = defaultdict(list)
            for p in group["params"]:
                alike[p.shape].append(p)
            for ps in alike.values():
                directions = self.direction(torch.stack([p.grad for p in ps]), self.state[ps[0]])
                torch._foreach_add_(ps, directions.unbind(), alpha=-group["lr"])
