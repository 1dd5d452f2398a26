"""Every dense optimizer of `torch.optim` and of the `torch-optimizer` package, behind one interface."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_optimizer
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


class Entry(NamedTuple):
    make: Callable[[list[torch.nn.Parameter]], Any]
    source: str
    batches: bool = True  # some of its work can be the same for two tensors


class Ema:
    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        self.model = torch.nn.ParameterList(parameters)
        self.average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        self.state = {"average": {"parameters": list(self.average.parameters())}}

    def step(self) -> None:
        self.average.update_parameters(self.model)


def _classes(module: Any) -> dict[str, type]:
    found = inspect.getmembers(
        module, lambda value: inspect.isclass(value) and issubclass(value, torch.optim.Optimizer)
    )
    return {name: value for name, value in found if name not in ("Optimizer", "SparseAdam")}


def _entries() -> dict[str, Entry]:
    entries = {"AveragedModel EMA": Entry(Ema, "torch.optim")}
    for name, kind in _classes(torch.optim).items():
        accepted = inspect.signature(kind).parameters
        settings = {"momentum": 0.9, "weight_decay": 0.01, "max_iter": 2}
        make = partial(kind, lr=0.01, **{key: value for key, value in settings.items() if key in accepted})
        if "foreach" in accepted:
            entries[name] = Entry(partial(make, foreach=False), "torch.optim")
            entries[f"{name} foreach"] = Entry(partial(make, foreach=True), "torch.optim")
        elif name == "Muon":
            entries[name] = Entry(lambda ps, make=make: make([p for p in ps if p.dim() == 2]), "torch.optim")
        else:
            entries[name] = Entry(make, "torch.optim", batches=False)
    for name, kind in _classes(torch_optimizer).items():
        make = (lambda ps, kind=kind: kind(torch.optim.Adam(ps, lr=0.01))) if name == "Lookahead" else kind
        entries[f"{name} (torch-optimizer)"] = Entry(make, "torch-optimizer")
    return entries


ZOO = _entries()


class Run:
    """One optimizer on its own parameters, with the same gradients for any `wrap`."""

    def __init__(
        self, name: str, wrap: Wrap, shapes: Sequence[tuple[int, ...]], device: str, dtype: torch.dtype
    ) -> None:
        torch.manual_seed(0)
        self.second_order = "Adahessian" in name  # it differentiates the gradients again, and detaches them
        self.parameters = [torch.nn.Parameter(torch.randn(shape, dtype=dtype).to(device)) for shape in shapes]
        self.optimizer = ZOO[name].make(self.parameters)
        inner = getattr(self.optimizer, "optimizer", self.optimizer)
        schedules = isinstance(inner, torch.optim.Optimizer) and inner.param_groups[0].get("lr") is not None
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9) if schedules else None
        closure = (self._loss,) if isinstance(self.optimizer, torch.optim.LBFGS) else ()
        self.step = partial(wrap(self.optimizer.step), *closure)

    def _loss(self) -> torch.Tensor:
        for p in self.parameters:
            p.grad = None
        with torch.enable_grad():
            loss = torch.stack([(p**4).sum() for p in self.parameters]).sum()
            gradients = torch.autograd.grad(loss, self.parameters, create_graph=self.second_order)
        for p, gradient in zip(self.parameters, gradients):
            p.grad = gradient
        return loss.detach()

    def new_gradients(self) -> None:
        if self.second_order:
            self._loss()
            return
        for p in self.parameters:
            p.grad = torch.randn(p.shape, dtype=p.dtype).to(p.device)
            if isinstance(self.optimizer, Ema):
                p.data.add_(p.grad)

    def advance(self) -> None:
        self.new_gradients()
        with torch.set_grad_enabled(self.second_order):
            self.step()
        if self.scheduler:
            self.scheduler.step()

    def repeatable_step(self) -> None:
        (self.advance if self.second_order else self.step)()

    def tensors(self) -> list[torch.Tensor]:
        values = [value for state in self.optimizer.state.values() for value in state.values()]
        values = [item for value in values for item in (value if isinstance(value, list) else [value])]
        return [x.detach().cpu() for x in (*self.parameters, *values) if isinstance(x, torch.Tensor)]


def train(
    name: str,
    wrap: Wrap,
    shapes: Sequence[tuple[int, ...]],
    steps: int,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> list[torch.Tensor]:
    run = Run(name, wrap, shapes, device, dtype)
    for _ in range(steps):
        run.advance()
    return run.tensors()
