"""Trains a small model with a hand-written AdamW loop, three ways, and compares them."""

import time
from collections.abc import Callable

import torch

import foreach_backend

Tensors = list[torch.Tensor]
STEPS, WARM_UP = 40, 5


@torch.no_grad()
def adamw(ps: Tensors, gs: Tensors, ms: Tensors, vs: Tensors, lr: float, t: int) -> None:
    for p, g, m, v in zip(ps, gs, ms, vs):
        p.mul_(1 - lr * 0.01)
        m.lerp_(g, 0.1)
        v.mul_(0.999).addcmul_(g, g, value=0.001)
        p.addcdiv_(m, (v.sqrt() / (1 - 0.999**t) ** 0.5).add_(1e-8), value=-lr / (1 - 0.9**t))


def train(step: Callable[..., None]) -> tuple[Tensors, float, str]:
    """The trained parameters, the median seconds of an optimizer step, and a report on the last."""
    torch.manual_seed(0)
    blocks = torch.nn.ModuleList(torch.nn.Linear(32, 32, dtype=torch.float64) for _ in range(40))
    ps = list(blocks.parameters())
    ms, vs = ([torch.zeros_like(p) for p in ps] for _ in range(2))
    times = []
    for t in range(1, STEPS + 1):
        x = inputs = torch.randn(16, 32, dtype=torch.float64)
        for block in blocks:
            x = x + 0.1 * block(x).tanh()
        gs = list(torch.autograd.grad((x - inputs.sin()).square().mean(), ps))
        start = time.perf_counter()
        step(ps, gs, ms, vs, 0.01 * 0.99**t, t)
        times.append(time.perf_counter() - start)
    with foreach_backend.explain() as report:
        step(ps, gs, ms, vs, 0.001, STEPS + 1)
    return ps, sorted(times[WARM_UP:])[(STEPS - WARM_UP) // 2], str(report)


if __name__ == "__main__":
    expected, plain_seconds, _ = train(adamw)
    print(f"plain loop: {plain_seconds * 1e3:.2f} ms per step")
    ways = {"torch.compile": torch.compile(adamw, backend="foreach"), "fuse()": foreach_backend.fuse()(adamw)}
    for name, step in ways.items():
        parameters, seconds, report = train(step)
        torch.testing.assert_close(parameters, expected)
        print(
            f"\n{name}: {seconds * 1e3:.2f} ms per step, {plain_seconds / seconds:.1f}x faster, same weights\n{report}"
        )
