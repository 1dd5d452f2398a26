"""The loops that are timed: each as a user writes it, and as its fastest hand-tuned forms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

Tensors = list[torch.Tensor]
LR, BETA1, BETA2, EPS, DECAY = 1e-3, 0.9, 0.999, 1e-8, 0.01
LATE_STEP = 5000


class Loop(NamedTuple):
    lists: int  # of tensors: parameters, gradients, then state
    transfers: int  # the fewest reads and writes of an element that a step needs
    plain: Callable[..., Any] | None = None
    foreach: Callable[..., Any] | None = None
    optimizer: Callable[..., torch.optim.Optimizer] | None = None  # gives `fused=True`, and any form that is missing


def adamw(ps: Tensors, gs: Tensors, ms: Tensors, vs: Tensors) -> None:
    # The bias corrections are those of a late step, so that no contender recompiles.
    for p, g, m, v in zip(ps, gs, ms, vs):
        p.mul_(1 - LR * DECAY)
        m.lerp_(g, 1 - BETA1)
        v.mul_(BETA2).addcmul_(g, g, value=1 - BETA2)
        denominator = (v.sqrt() / (1 - BETA2**LATE_STEP) ** 0.5).add_(EPS)
        p.addcdiv_(m, denominator, value=-LR / (1 - BETA1**LATE_STEP))


def sgd(ps: Tensors, gs: Tensors, ms: Tensors) -> None:
    for p, g, m in zip(ps, gs, ms):
        m.mul_(BETA1).add_(g)
        p.add_(m, alpha=-LR)


def lion(ps: Tensors, gs: Tensors, ms: Tensors) -> None:
    for p, g, m in zip(ps, gs, ms):
        p.mul_(1 - LR * DECAY).add_(m.lerp(g, 1 - BETA1).sign_(), alpha=-LR)
        m.lerp_(g, 0.01)


def lion_foreach(ps: Tensors, gs: Tensors, ms: Tensors) -> None:
    updates = torch._foreach_lerp(ms, gs, 1 - BETA1)
    torch._foreach_sign_(updates)
    torch._foreach_mul_(ps, 1 - LR * DECAY)
    torch._foreach_add_(ps, updates, alpha=-LR)
    torch._foreach_lerp_(ms, gs, 0.01)


def lamb(ps: Tensors, gs: Tensors, ms: Tensors) -> None:
    for p, g, m in zip(ps, gs, ms):
        m.lerp_(g, 1 - BETA1)
        update = m + DECAY * p
        size, length = p.norm(), update.norm()
        p.sub_(update * torch.where(length > 0, size / length, 1.0), alpha=LR)


def lamb_foreach(ps: Tensors, gs: Tensors, ms: Tensors) -> None:
    torch._foreach_lerp_(ms, gs, 1 - BETA1)
    updates = torch._foreach_add(ms, ps, alpha=DECAY)
    sizes, lengths = torch.stack(torch._foreach_norm(ps)), torch.stack(torch._foreach_norm(updates))
    torch._foreach_mul_(updates, torch.where(lengths > 0, sizes / lengths, 1.0).unbind())
    torch._foreach_sub_(ps, updates, alpha=LR)


def ema(averages: Tensors, ps: Tensors) -> None:
    for average, p in zip(averages, ps):
        average.mul_(BETA2).add_(p, alpha=1 - BETA2)


def clip(gs: Tensors) -> None:
    scale = (1 / (torch.stack([g.norm() for g in gs]).norm() + 1e-6)).clamp(max=1.0)
    for g in gs:
        g.mul_(scale)


def clip_foreach(gs: Tensors) -> None:
    torch._foreach_mul_(gs, (1 / (torch.stack(torch._foreach_norm(gs)).norm() + 1e-6)).clamp(max=1.0))


_ADAMW = partial(torch.optim.AdamW, lr=LR, betas=(BETA1, BETA2), eps=EPS, weight_decay=DECAY)
LOOPS = {
    "adamw": Loop(4, 7, adamw, optimizer=_ADAMW),
    "adamw-stock": Loop(4, 7, optimizer=_ADAMW),
    "sgd": Loop(3, 5, sgd, optimizer=partial(torch.optim.SGD, lr=LR, momentum=BETA1)),
    "lion": Loop(3, 5, lion, lion_foreach),
    "lamb": Loop(3, 7, lamb, lamb_foreach),
    "ema": Loop(2, 3, ema, partial(torch._foreach_lerp_, weight=1 - BETA2)),
    "clip": Loop(1, 3, clip, clip_foreach),
}


def make_step(loop: Loop, form: str, lists: list[Tensors]) -> tuple[Callable[..., Any], list[Tensors]] | None:
    """The "plain", "foreach" or "fused" step over `lists`, and its arguments. None if there is no such form."""
    if function := {"plain": loop.plain, "foreach": loop.foreach}.get(form):
        return function, lists
    if loop.optimizer is None:
        return None
    ps = [torch.nn.Parameter(p) for p in lists[0]]
    optimizer = loop.optimizer(ps, **({"fused": True} if form == "fused" else {"foreach": form == "foreach"}))
    for p, g, *state in zip(ps, *lists[1:]):
        p.grad = g
        if isinstance(optimizer, torch.optim.SGD):
            optimizer.state[p] = {"momentum_buffer": state[0]}
        else:
            step = torch.tensor(LATE_STEP - 1.0, device=p.device if form == "fused" else "cpu")
            optimizer.state[p] = {"step": step, "exp_avg": state[0], "exp_avg_sq": state[1]}
    return optimizer.step, []
