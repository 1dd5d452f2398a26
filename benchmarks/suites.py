"""The experiments. Each yields rows of a table."""

from __future__ import annotations

import importlib.util
import itertools
import time
import tracemalloc
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dcgan
import first_call
import measure
import ranks
import torch
import whole
from contenders import CONTENDERS, OURS, agrees, prepare, random_lists
from jobs import JOBS, MODELS
from loops import LOOPS, adamw
from matrix_optimizers import DIRECTIONS, Looped, StackedByHand
from shaped_steps import STEPS
from workloads import SHORT_LISTS, TINY, WORKLOADS, small

import foreach_backend as fb

Rows = Iterator[dict[str, Any]]
_BASIC = ["loop", "foreach", "fused=True", *OURS]


@dataclass
class Settings:
    device: str
    quick: bool
    inductor: str  # "none", "targets" or "all"
    loops: list[str]
    workloads: list[str]
    dtypes: list[torch.dtype]

    @property
    def rounds(self) -> int:
        return 7 if self.quick else 11

    def inductors(self, loop: str, workload: str, dtype: torch.dtype) -> list[str]:
        """Inductor takes up to a minute to compile a row, so by default it runs only in the headline ones."""
        headline = dtype == torch.float32 and workload in {
            "adamw": ("small", "dcgan", "resnet50"),
            "lamb": ("small", "resnet50"),
        }.get(loop, ())
        if self.inductor == "none" or (self.inductor == "targets" and not headline):
            return []
        tuned = "Inductor combo" if self.device.startswith("cuda") else "Inductor C++ wrapper"
        return ["Inductor", *[tuned] * ((loop, workload) == ("adamw", "small") or self.inductor == "all")]


def steps(settings: Settings) -> Rows:
    """Step time, extra memory and share of memory bandwidth. Only the first loop runs on `gpt2`."""
    device, bandwidth = settings.device, measure.bandwidth(settings.device)
    for loop in settings.loops:
        for workload in settings.workloads:
            for dtype in settings.dtypes:
                if workload == "gpt2" and loop != settings.loops[0]:
                    continue
                torch.compiler.reset()
                ready, right, want = {}, {}, None
                for name in _BASIC + settings.inductors(loop, workload, dtype):
                    lists = random_lists(LOOPS[loop].lists, WORKLOADS[workload], dtype, device)
                    if step := prepare(name, loop, lists):
                        step()
                        want = want or lists
                        ready[name], right[name] = step, agrees(lists, want)
                assert want and all(right[name] for name in OURS), f"wrong values in {loop} on {workload}"
                traffic = LOOPS[loop].transfers * sum(x.nbytes for x in want[0])
                times = measure.interleaved(ready, device, settings.rounds)
                for name, seconds in times.items():
                    yield {
                        **{"loop": loop, "workload": workload, "dtype": str(dtype).removeprefix("torch.")},
                        **{
                            "contender": name,
                            "right": right[name],
                            "ms": seconds * 1e3,
                            "speed-up": times["loop"] / seconds,
                        },
                        "extra MB": measure.peak_extra_bytes(ready[name], device) / 1e6,
                        "bandwidth %": 100 * traffic / seconds / bandwidth,
                    }


def _step_at_a_new_rate(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        group["lr"] *= 1 - 1e-9
    optimizer.step()


def optimizers(settings: Settings) -> Rows:
    """Stock optimizers, as speed-ups over their own `fused=True`. A block is `independent=False`."""
    kinds = {"AdamW": torch.optim.AdamW, "SGD": partial(torch.optim.SGD, momentum=0.9)}
    ways: dict[str, tuple[dict[str, bool], Any]] = {
        "fused=True": ({"fused": True}, None),
        "loop": ({"foreach": False}, None),
        "foreach": ({"foreach": True}, None),
        "block, loop": ({"foreach": False}, False),
        "block, foreach": ({"foreach": True}, False),
        "fuse(optimizer)": ({}, None),
    }
    for (name, kind), workload in itertools.product(kinds.items(), ("tiny", "small", "resnet50")):
        ready, want = {}, None
        for way, (options, independent) in ways.items():
            ps, gs = random_lists(2, {"tiny": TINY, **WORKLOADS}[workload], torch.float32, settings.device)
            for p, g in zip(ps, gs):
                p.grad = g
            optimizer = kind(ps, lr=1e-3, weight_decay=0.01, **options)
            is_plain = way in ("fused=True", "loop", "foreach")
            ready[way] = (optimizer if is_plain else fb.fuse(optimizer, independent=independent)).step
            if way == "fuse(optimizer)":
                ready[way] = partial(_step_at_a_new_rate, optimizer)
            for _ in range(3):
                ready[way]()
            assert agrees([ps], want := want or [ps]), f"wrong values from {way}"
        times = measure.interleaved(ready, settings.device, settings.rounds)
        peer = times.pop("fused=True")
        row = {"optimizer": name, "workload": workload, "fused=True ms": peer * 1e3}
        yield row | {way: peer / seconds for way, seconds in times.items()}


def shaped(settings: Settings) -> Rows:
    """Steps by axis and block, with random ops, indices and products. Speed-ups over the loop, and peak extra MB."""
    for (name, entry), (workload, shapes) in itertools.product(STEPS.items(), SHORT_LISTS.items()):
        torch.compiler.reset()
        inductor = ["Inductor"] * (settings.inductor != "none" and entry.beside_inductor)
        ready, want = {}, None
        for contender in ["loop", *inductor, *OURS]:
            ps, gs = random_lists(2, shapes, torch.float32, settings.device)
            rows = [[p, g, *entry.state(p)] for p, g in zip(ps, gs)]
            ready[contender] = partial(CONTENDERS[contender][1](entry.loop()), rows)
            ready[contender]()
            assert agrees([ps], want := want or [ps]), f"wrong values from {contender} in {name}"
        times = measure.interleaved(ready, settings.device, settings.rounds)
        row = {"step": name, "workload": workload, "loop ms": times["loop"] * 1e3}
        row |= {way: times["loop"] / times[way] if way in times else None for way in ("Inductor", *OURS)}
        yield row | {
            f"{way} MB": measure.peak_extra_bytes(ready[way], settings.device) / 1e6 for way in ("loop", *OURS)
        }


def shaped_optimizers(settings: Settings) -> Rows:
    """Stock Adafactor and Muon, as speed-ups over their own loops."""
    fused = partial(fb.fuse, independent=False)
    ways: dict[str, tuple[bool, Any]] = {"loop": (False, None), "foreach": (True, None), "block, loop": (False, fused)}
    ways |= {"block, foreach": (True, fused), "fuse(optimizer)": (False, fb.fuse)}
    # Muon's products are in bfloat16, and on `vit` those take minutes on a CPU that has no instructions for it.
    for name, workload in (("Adafactor", "small"), ("Adafactor", "vit"), ("Muon", "small")):
        ready, want, shapes = {}, None, SHORT_LISTS[workload]
        for way, (foreach, wrap) in ways.items():
            if name == "Muon" and foreach:
                continue
            ps, gs = random_lists(
                2, [s for s in shapes if name != "Muon" or len(s) == 2], torch.float32, settings.device
            )
            for p, g in zip(ps, gs):
                p.grad = g
            optimizer = getattr(torch.optim, name)(ps, lr=1e-3, **({"foreach": foreach} if name != "Muon" else {}))
            ready[way] = (wrap(optimizer) if wrap else optimizer).step
            ready[way]()
            assert agrees([ps], want := want or [ps]), f"wrong values from {way} in {name}"
        times = measure.interleaved(ready, settings.device, settings.rounds)
        row = {"optimizer": name, "workload": workload, "loop ms": times["loop"] * 1e3}
        yield row | {way: times["loop"] / times[way] if way in times else None for way in list(ways)[1:]}


def kinds(settings: Settings) -> Rows:
    """Many groups and many shapes, at a new rate in each step. Speed-ups over `fused=True` with the same groups."""
    unlike = [(2 + i % 10, 2 + i // 10) for i in range(150)]
    cases = {"1 group": (TINY, 148), "25 groups": (TINY, 6), "148 groups": (TINY, 1), "150 shapes": (unlike, 150)}
    for (name, (shapes, size)), kind in itertools.product(cases.items(), (torch.optim.AdamW, torch.optim.SGD)):
        ready, want = {}, None
        for way, wrap in {"fused=True": None, "foreach=True": None, "fuse(optimizer)": fb.fuse}.items():
            ps, gs = random_lists(2, shapes, torch.float32, settings.device)
            for p, g in zip(ps, gs):
                p.grad = g
            groups = [{"params": ps[at : at + size], "lr": 1e-3 * 0.99**at} for at in range(0, len(ps), size)]
            options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
            optimizer = (
                wrap(kind(groups, **options)) if wrap else kind(groups, **{way.removesuffix("=True"): True}, **options)
            )
            ready[way] = partial(_step_at_a_new_rate, optimizer)
            ready[way]()
            assert agrees([ps], want := want or [ps]), f"wrong values from {way} in {name}"
        times = measure.interleaved(ready, settings.device, settings.rounds)
        peer, foreach, ours = times.values()
        yield {
            "optimizer": kind.__name__,
            "workload": name,
            "fused=True ms": peer * 1e3,
            "foreach": peer / foreach,
            "fuse(optimizer)": peer / ours,
        }


def matrices(settings: Settings) -> Rows:
    """Matrix optimizers on 96 small matrices, as speed-ups over their loops."""
    ways = {"loop": (Looped, None), "by hand": (StackedByHand, None), "block": (Looped, False)}
    ways |= {"independent=True": (Looped, True)}
    for name, direction in DIRECTIONS.items():
        ready, want = {}, None
        for way, (kind, independent) in ways.items():
            ps, gs = random_lists(2, [(8, 8), (8, 32), (16, 16), (16, 48)] * 24, torch.float32, settings.device)
            for p, g in zip(ps, gs):
                p.grad = g
            optimizer = kind(ps, direction)
            ready[way] = (optimizer if independent is None else fb.fuse(optimizer, independent=independent)).step
            ready[way]()
            assert agrees([ps], want := want or [ps]), f"wrong values from {way} in {name}"
        times = measure.interleaved(ready, settings.device, settings.rounds)
        loop = times.pop("loop")
        yield {"step": name, "loop ms": loop * 1e3} | {way: loop / seconds for way, seconds in times.items()}


def jobs(settings: Settings) -> Rows:
    """Pruning, merging, private training and averaging. Speed-ups over the loop."""

    def loop(job: Any, *lists: list[torch.Tensor]) -> None:
        for row in zip(*lists):
            job(*row)

    ways = {"loop": loop, "fuse()": fb.fuse()(loop), "foreach_map": fb.foreach_map}
    workloads = {"tiny": TINY, **({} if settings.quick else {"small": WORKLOADS["small"]})}
    for (name, job), (workload, shapes) in itertools.product(JOBS.items(), workloads.items()):
        ready, want = {}, None
        for way, each in ways.items():
            lists = random_lists(1 + MODELS, shapes, torch.float32, settings.device)
            torch.manual_seed(0)
            (ready_to_run := partial(each, job, *lists))()
            assert agrees(lists[:1], want := want or lists[:1]), f"wrong values from {way} in {name}"
            ready[way] = ready_to_run
        times = measure.interleaved(ready, settings.device, settings.rounds)
        row = {"job": name, "workload": workload, "loop ms": times.pop("loop") * 1e3}
        yield row | {way: row["loop ms"] / 1e3 / seconds for way, seconds in times.items()}


def sharded(settings: Settings) -> Rows:
    """Steps on DTensors over two ranks, plain and with `independent=True`. Collectives are those of one step."""
    yield from ranks.measure(ranks.elementwise_steps, settings.device, settings.rounds, settings.quick)


def sharded_muon(settings: Settings) -> Rows:
    """Muon on 18 sharded matrices over two ranks, as speed-ups over the step that gathers each on both ranks."""
    yield from ranks.measure(ranks.muons, settings.device, settings.rounds, settings.quick)


def offload(settings: Settings) -> Rows:
    """AdamW on the CPU, as under offload. Speed-ups over `fused=True`; DeepSpeed takes part if it is installed."""
    ways: dict[str, Any] = {"fused=True": partial(torch.optim.AdamW, fused=True)}
    ways["foreach=True"] = partial(torch.optim.AdamW, foreach=True)
    if importlib.util.find_spec("deepspeed"):
        ways["DeepSpeedCPUAdam"] = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
    ways["fuse(optimizer)"] = lambda ps, **options: fb.fuse(torch.optim.AdamW(ps, **options))
    for workload in ("resnet50", *["gpt2"] * (not settings.quick)):
        ready, want = {}, None
        for way, kind in ways.items():
            ps, gs = random_lists(2, WORKLOADS[workload], torch.float32, "cpu")
            for p, g in zip(ps, gs):
                p.grad = g
            ready[way] = kind(ps, lr=1e-3, weight_decay=0.01).step
            ready[way]()
            assert agrees([ps], want := want or [ps]), f"wrong values from {way}"
        times = measure.interleaved(ready, "cpu", settings.rounds)
        peer = times.pop("fused=True")
        yield {"workload": workload, "fused=True ms": peer * 1e3} | {way: peer / own for way, own in times.items()}


def whole_step(settings: Settings) -> Rows:
    """One compiled function for the forward pass, the gradients and AdamW of an MLP with 48 parameters."""
    if settings.inductor == "none":
        return
    first = {name: whole.first_call(name, settings.device) for name in whole.CONTENDERS}
    made = {name: whole.prepare(name, settings.device) for name in whole.CONTENDERS}
    for step, parameters in made.values():
        step()
        torch.testing.assert_close(parameters, made["eager"][1], rtol=1e-3, atol=1e-3)
    times = measure.interleaved({name: step for name, (step, _) in made.items()}, settings.device, 3 * settings.rounds)
    for name, seconds in times.items():
        yield {"contender": name, "first call s": first[name], "step ms": seconds * 1e3}


def first_calls(settings: Settings) -> Rows:
    """The first call of the AdamW loop on `small`, in a fresh process."""
    for name in [*OURS, *settings.inductors("adamw", "small", torch.float32)[:1]]:
        yield {"contender": name, **first_call.cold_and_warm(name, "adamw", "small", settings.device)}


def _mapped_clamp(xs: list[torch.Tensor], limit: Any) -> None:
    if isinstance(limit, float):
        fb.foreach_map(torch.Tensor.clamp_min_, xs, min=limit)
    else:
        fb.foreach_map(torch.Tensor.clamp_min_, xs, limit)


def clamp_grid(settings: Settings) -> Rows:
    """`clamp_min_` over lists, as speed-ups over the loop."""
    for count in (10, 100) if settings.quick else (10, 100, 1000, 10000):
        for size in (4, 16, 256, 65536):
            for kind in ("scalar", "list"):
                torch.compiler.reset()
                xs, bounds = random_lists(2, [(size,)] * count, torch.float32, settings.device)
                limit = 1.0 if kind == "scalar" else bounds

                def loop(xs: list[torch.Tensor], limit: Any) -> None:
                    for index, x in enumerate(xs):
                        x.clamp_min_(limit if isinstance(limit, float) else limit[index])

                functions = {"loop": loop, "foreach": torch._foreach_clamp_min_}
                functions |= {name: CONTENDERS[name][1](loop) for name in OURS}
                functions["foreach_map"] = _mapped_clamp
                want = torch._foreach_clamp_min(xs, limit)
                for function in functions.values():
                    got = [x.clone() for x in xs]
                    function(got, limit)
                    assert all(map(torch.equal, got, want))
                ready = {name: partial(function, xs, limit) for name, function in functions.items()}
                times = measure.interleaved(ready, settings.device, settings.rounds)
                row = {"tensors": count, "elements": size, "bound": kind, "loop ms": times["loop"] * 1e3}
                yield row | {name: times["loop"] / seconds for name, seconds in times.items() if name != "loop"}


def gan(settings: Settings) -> Rows:
    """A DCGAN iteration with Adam, at batch size 4."""
    torch.compiler.reset()
    trainers = {name: dcgan.trainer(name, 4, settings.device) for name in _BASIC}
    for iteration, _, parameters in trainers.values():
        iteration()
        torch.testing.assert_close(parameters, trainers["loop"][2])
    whole, alone = (
        measure.interleaved({k: v[at] for k, v in trainers.items()}, settings.device, settings.rounds) for at in (0, 1)
    )
    for name in trainers:
        row = {"contender": name, "iteration ms": whole[name] * 1e3, "optimizer ms": alone[name] * 1e3}
        yield row | {"optimizer %": 100 * alone[name] / whole[name], "speed-up": whole["loop"] / whole[name]}


def scaling(settings: Settings) -> Rows:
    """The AdamW loop, per tensor, as the number of tensors grows."""
    for count in (200,) if settings.quick else (200, 2000):
        torch.compiler.reset()
        row: dict[str, Any] = {"tensors": count}

        def backend(module: torch.fx.GraphModule, inputs: list[Any], row: dict[str, Any] = row) -> Any:
            start = time.perf_counter()
            compiled = fb.backend(module, inputs)
            row["pass us"] = (time.perf_counter() - start) * 1e6 / row["tensors"]
            tracemalloc.start()
            fb.backend(module, inputs)
            row["pass KB"] = tracemalloc.get_traced_memory()[1] / 1e3 / row["tensors"]
            tracemalloc.stop()
            return compiled

        backend.__wrapped__ = fb.backend  # type: ignore[attr-defined]  # so that Dynamo keeps its ops whole
        lists = random_lists(4, small(count), torch.float32, settings.device)
        functions = {
            "loop": adamw,
            "compiled": torch.compile(adamw, backend=backend, dynamic=False),
            "fuse()": fb.fuse()(adamw),
        }
        with fb.explain() as report:
            for function in functions.values():
                function(*lists)
        times = measure.interleaved(
            {k: partial(f, *lists) for k, f in functions.items()}, settings.device, settings.rounds
        )
        row |= {f"{name} us": seconds * 1e6 / count for name, seconds in times.items()}
        yield row | {"launches": report.launches, "kernels": len(report._launches)}


def overhead(settings: Settings) -> Rows:
    """What `fuse()` costs code that has nothing to fuse, and memory over a long run."""
    device = settings.device
    layers = (
        layer for _ in range(6) for layer in (torch.nn.Linear(128, 128), torch.nn.LayerNorm(128), torch.nn.ReLU())
    )
    model, batch, tiny = (
        torch.nn.Sequential(*layers).to(device),
        torch.randn(32, 128, device=device),
        torch.randn(8, 8, device=device),
    )
    cases = {
        "MLP forward and backward": torch.enable_grad()(lambda: model(batch).square().mean().backward()),
        "MLP inference": lambda: model(batch),
        "8x8 matmuls and views": lambda: [(tiny @ tiny.t()).cumsum(0) for _ in range(100)],
        "8x8 elementwise ops between matmuls": lambda: [(tiny * 2 + 1) @ tiny for _ in range(100)],
    }
    for name, code in cases.items():
        times = measure.interleaved({"plain": code, "fused": fb.fuse()(code)}, device, 3 * settings.rounds)
        yield {
            "code": name,
            "plain ms": times["plain"] * 1e3,
            "slowdown %": 100 * (times["fused"] / times["plain"] - 1),
        }

    lists = random_lists(4, small(20), torch.float32, device)
    step, resident = fb.fuse()(adamw), []
    for count in (100, 1000 if settings.quick else 10000):
        for _ in range(count):
            step(*lists)
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096)
    yield {"code": f"{count} AdamW steps", "growth MB": (resident[1] - resident[0]) / 1e6}


SUITES = {
    suite.__name__: suite
    for suite in (
        optimizers,
        steps,
        shaped,
        shaped_optimizers,
        kinds,
        matrices,
        jobs,
        sharded,
        sharded_muon,
        offload,
        whole_step,
        first_calls,
        clamp_grid,
        gan,
        scaling,
        overhead,
    )
}
