"""Steps that work by row, column or block, or that draw, index or multiply. Each takes a parameter's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

BLOCK = 16


class Shaped(NamedTuple):
    step: Callable[..., Any]
    state: Callable[[Tensor], list[Tensor]]
    beside_inductor: bool = True

    def loop(self) -> Callable[[list[list[Tensor]]], None]:
        step = self.step

        def loop(rows: list[list[Tensor]]) -> None:
            for row in rows:
                step(*row)

        return loop


def factored(p: Tensor, g: Tensor, *moments: Tensor) -> None:
    squares = g.square() + 1e-30
    if p.dim() == 1:
        update = g * moments[0].lerp_(squares, 0.1).rsqrt()
    else:
        by_row, by_column = moments[0].lerp_(squares.mean(-1), 0.1), moments[1].lerp_(squares.mean(-2), 0.1)
        update = g * (by_row / by_row.mean(-1, keepdim=True)).rsqrt().unsqueeze(-1) * by_column.rsqrt().unsqueeze(-2)
    p.sub_(update / (update.norm() / p.numel() ** 0.5).clamp(min=1), alpha=1e-3)


def unitwise(p: Tensor, g: Tensor, m: Tensor) -> None:
    if p.dim() > 1:
        g = g - g.mean(1, keepdim=True)
        limit = 0.1 * torch.linalg.vector_norm(p, dim=1, keepdim=True)
        g = g * (limit / (torch.linalg.vector_norm(g, dim=1, keepdim=True) + 1e-6)).clamp(max=1)
    p.sub_(m.lerp_(g, 0.1), alpha=1e-3)


def blockwise(p: Tensor, g: Tensor, codes: Tensor, scales: Tensor) -> None:
    m = (codes.float() * scales).mul_(0.9).add_(g.view_as(codes))
    scales.copy_(m.abs().amax(1, keepdim=True).clamp(min=1e-20) / 127)
    codes.copy_((m / scales).round())
    p.sub_(m.view_as(p), alpha=1e-3)


def stochastic_rounding(p: Tensor, g: Tensor, narrow: Tensor) -> None:
    bits = torch.sub(narrow.float(), g, alpha=1e-3).view(torch.int32)
    narrow.copy_(bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-1 << 16).view(torch.float32))


def sparse_rows(p: Tensor, g: Tensor, chosen: Tensor) -> None:
    p.index_copy_(0, chosen, p.index_select(0, chosen) * 0.99 - g.index_select(0, chosen) * 1e-3)


def orthogonalised(p: Tensor, g: Tensor, m: Tensor) -> None:
    x = m.lerp_(g, 0.1)
    if p.dim() == 2:
        x = x / (x.norm() + 1e-7)
        for _ in range(3):
            x = 1.5 * x - 0.5 * (x @ (x.T @ x))
    p.sub_(x, alpha=1e-3)


def _momentum(p: Tensor) -> list[Tensor]:
    return [torch.zeros_like(p)]


def _blocks(p: Tensor) -> list[Tensor]:
    return [p.new_zeros(p.numel() // BLOCK, BLOCK, dtype=torch.int8), p.new_zeros(p.numel() // BLOCK, 1)]


STEPS = {
    "factored": Shaped(factored, lambda p: [p.new_zeros(size) for size in p.shape]),
    "unitwise": Shaped(unitwise, _momentum),
    "blockwise": Shaped(blockwise, _blocks),
    # Inductor draws other numbers than eager does.
    "stochastic rounding": Shaped(stochastic_rounding, lambda p: [p.bfloat16()], beside_inductor=False),
    "sparse rows": Shaped(sparse_rows, lambda p: [torch.arange(0, len(p), 3, device=p.device)]),
    "orthogonalised": Shaped(orthogonalised, _momentum),
}
