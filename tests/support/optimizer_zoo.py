"""Every dense optimizer of `torch.optim`, `torch-optimizer` and `pytorch_optimizer`, behind one interface."""

from __future__ import annotations

import importlib.util
import inspect
import numbers
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
import torch_optimizer
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import foreach_backend as fb

Wrap = Callable[[Any], Callable[..., Any]]  # gives an optimizer's step


def _fused(optimizer: Any, independent: bool = False) -> Callable[..., Any]:
    if not isinstance(optimizer, torch.optim.Optimizer):
        return fb.fuse(optimizer.step)
    return fb.fuse(optimizer, independent=independent).step


WAYS: dict[str, Wrap] = {
    "plain": lambda optimizer: optimizer.step,
    "fuse": _fused,
    "independent": partial(_fused, independent=True),
    "compiled": lambda optimizer: torch.compile(optimizer.step, backend="foreach"),
    "Dynamo alone": lambda optimizer: torch.compile(optimizer.step, backend="eager"),
}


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
    return entries | (_pytorch_optimizer() if importlib.util.find_spec("pytorch_optimizer") else {})


def _pytorch_optimizer() -> dict[str, Entry]:
    import pytorch_optimizer as library

    def muon_groups(ps: list[torch.nn.Parameter]) -> list[dict[str, Any]]:
        return [{"params": [p for p in ps if (p.dim() > 1) == use], "use_muon": use} for use in (True, False)]

    # These step inside backward, take a model, LoRA pairs or a second forward pass, or need a process group.
    unfit = ("AdaLOMO", "AdamMini", "BSAM", "DeMo", "DistributedMuon", "LOMO", "LoRARite", "SSAM")
    makers: dict[str, Callable[..., Any]] = {}
    for kind in map(library.load_optimizer, library.get_supported_optimizers()):
        if kind.__module__.startswith(library.__name__) and kind.__name__ not in unfit:
            makers[kind.__name__] = kind
    for name in ("AdaGO", "AdaMuon", "Muon", "MuonClip", "NorMuon"):
        makers[name] = lambda ps, kind=makers[name]: kind(muon_groups(ps))
    for name in ("Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC"):
        makers[name] = lambda ps, name=name: getattr(library, name)(torch.optim.AdamW(ps))
    makers["FAdam"] = lambda ps: library.FAdam(ps, momentum_dtype=ps[0].dtype, fim_dtype=ps[0].dtype)
    makers["Ranger21"] = partial(makers["Ranger21"], num_iterations=1000)
    makers["SpectralSphere"] = lambda ps: library.SpectralSphere([p for p in ps if p.dim() == 2])
    return {f"{name} (pytorch_optimizer)": Entry(make, "pytorch_optimizer") for name, make in sorted(makers.items())}


ZOO = _entries()


class Run:
    """One optimizer on its own parameters, with the same gradients for any `wrap`."""

    def __init__(
        self, name: str, wrap: Wrap, shapes: Sequence[tuple[int, ...]], device: str, dtype: torch.dtype
    ) -> None:
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        # These differentiate the gradients again, and detach them.
        self.second_order = name.lower().startswith(("adahessian", "sophiah"))
        self.parameters = [torch.nn.Parameter(torch.randn(shape, dtype=dtype).to(device)) for shape in shapes]
        self.optimizer = ZOO[name].make(self.parameters)
        getattr(self.optimizer, "train", lambda: None)()
        inner = getattr(self.optimizer, "optimizer", self.optimizer)
        schedules = isinstance(inner, torch.optim.Optimizer) and inner.param_groups[0].get("lr") is not None
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.97) if schedules else None
        closure = (self._loss,) if name.startswith(("LBFGS", "AliG")) else ()
        self.step = partial(wrap(self.optimizer), *closure)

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

    def advance(self, nudge: float = 0) -> None:
        """`nudge` is a relative error to give every other element of the gradients."""
        self.new_gradients()
        for p in self.parameters if nudge else ():
            p.grad.detach().view(-1)[::2].mul_(1 + nudge)
        with torch.set_grad_enabled(self.second_order):
            self.step()
        if self.scheduler:
            self.scheduler.step()

    def repeatable_step(self) -> None:
        (self.advance if self.second_order else self.step)()

    def values(self) -> list[torch.Tensor]:
        """The parameters, and every tensor and number of the state and the groups."""
        inner = getattr(self.optimizer, "optimizer", self.optimizer)
        # On CUDA, Dynamo turns `capturable` on.
        groups = [group | {"capturable": None} for group in getattr(inner, "param_groups", ())]
        return list(_values([self.parameters, self.optimizer.state, inner.state, groups]))


def _values(held: Any) -> Iterator[torch.Tensor]:
    if isinstance(held, (torch.Tensor, numbers.Real)):
        yield held.detach().cpu() if isinstance(held, torch.Tensor) else torch.tensor(float(held), dtype=torch.float64)
    elif isinstance(held, dict):
        named = sorted(key for key in held if isinstance(key, str))
        yield from _values([held[key] for key in (*named, *(key for key in held if not isinstance(key, str)))])
    elif isinstance(held, (list, tuple, deque)):
        for item in held:
            yield from _values(item)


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
    return run.values()
