"""A whole DCGAN training iteration, to show the optimizer's share of it."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
from contenders import CONTENDERS
from measure import Step
from torch import nn


def _stack(widths: tuple[int, ...], layer: Callable[..., nn.Module], flat_at: int, activation: nn.Module) -> nn.Module:
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        stride, padding = (1, 0) if index == flat_at else (2, 1)
        layers.append(layer(inputs, outputs, 4, stride, padding, bias=False))
        if outputs > 3:
            layers += [*[nn.BatchNorm2d(outputs)] * (inputs > 3), activation]
    return nn.Sequential(*layers)


def trainer(contender: str, batch: int, device: str) -> tuple[Step, Step, list[nn.Parameter]]:
    """An iteration, its two optimizer steps alone, and the parameters."""
    torch.manual_seed(0)
    generator = _stack((100, 512, 256, 128, 64, 3), nn.ConvTranspose2d, 0, nn.ReLU()).to(device)
    critic = _stack((3, 64, 128, 256, 512, 1), nn.Conv2d, 4, nn.LeakyReLU(0.2)).to(device)
    form, wrap = CONTENDERS[contender]
    settings = {"fused": True} if form == "fused" else {"foreach": form == "foreach"}
    optimizers = [torch.optim.Adam(net.parameters(), 2e-4, (0.5, 0.999), **settings) for net in (critic, generator)]
    steps = [wrap(optimizer.step) for optimizer in optimizers]
    real, noise = torch.randn(batch, 3, 64, 64, device=device), torch.randn(batch, 100, 1, 1, device=device)
    softplus = nn.functional.softplus

    @torch.enable_grad()
    def iteration() -> None:
        fake = generator(noise).tanh()
        critic.zero_grad()
        (softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()).backward()
        steps[0]()
        generator.zero_grad()
        softplus(-critic(fake)).mean().backward()
        steps[1]()

    return iteration, lambda: [step() for step in steps], [*critic.parameters()]
