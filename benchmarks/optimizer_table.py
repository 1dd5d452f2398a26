"""Writes the manual's table of optimizers: agreement with eager, launches, what is unfused and why, and speed-up."""

from __future__ import annotations

import argparse
import logging
import multiprocessing
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import measure
import torch
from optimizer_zoo import ZOO, Run, Wrap, train
from tabulate import tabulate

import foreach_backend as fb

WAYS: dict[str, Wrap] = {"fuse()": fb.fuse(), "compiled": partial(torch.compile, backend="foreach")}
INTRODUCTION = """# Optimizers

Each optimizer is unmodified: `torch.optim` with `foreach=False` unless marked, and the `torch-optimizer` package.
`python benchmarks/optimizer_table.py` writes this page. Measured on {hardware}.

- **Agrees**: {steps} float64 steps with a scheduler match the same steps unfused, within `assert_close`'s defaults.
  For the compiled way, unfused means Dynamo with its `eager` backend; see [numerics](numerics.md#dynamo).
- **Launches**: of one late float32 step with {few} tensors and, under `fuse()`, with {many}.
- **Unfused**: ops of that step left to PyTorch, with the commonest. "Alone" means that the op's result was needed
  before a second tensor reached the same op.
- **Speed-up**: over the same optimizer in eager, on the larger list for `fuse()` and the smaller when compiled.

The tensors have 40 to 900 elements, so these figures show the cost per call, not that of memory. An optimizer that
reads a value on the host for every tensor cannot batch, and `fuse()` slows it. One that Dynamo cannot trace, or
retraces until it gives up, is slower compiled with any backend; use `fuse()` for it.
"""
FEW, MANY, STEPS = 6, 60, 3


def shapes(count: int) -> list[tuple[int, ...]]:
    return [(32 + index % 5, 24) if index % 2 else (40 + index % 3,) for index in range(count)]


def settled(name: str, wrap: Wrap, count: int) -> tuple[Run, Any]:
    run = Run(name, wrap, shapes(count), "cpu", torch.float32)
    run.scheduler = None
    for _ in range(7):  # past any warm-up phase of the optimizer's own
        run.advance()
    run.new_gradients()
    with fb.explain() as report, torch.set_grad_enabled(run.second_order):
        run.step()
    return run, report


def why(report: Any) -> str:
    counts: Counter[str] = Counter()
    for entry, count in report._unfused.items():
        counts[f"`{entry.op}`" + " alone" * entry.reason.startswith("no other tensor")] += count
    firm = sorted(counts, key=lambda name: (name.endswith("alone"), -counts[name]))
    return ", ".join(firm[:3])


def row(name: str, way: str) -> dict[str, Any]:
    wrap, compiled = WAYS[way], way == "compiled"
    results = []
    for candidate in (wrap, partial(torch.compile, backend="eager") if compiled else lambda step: step):
        torch.compiler.reset()
        results.append(train(name, candidate, shapes(4), STEPS, dtype=torch.float64))
    agrees = all(torch.allclose(a, b, rtol=1e-7, atol=1e-7, equal_nan=True) for a, b in zip(*results, strict=True))
    torch.compiler.reset()
    runs = [settled(name, wrap, count) for count in ([FEW] if compiled else [FEW, MANY])]
    (run, report), plain = runs[-1], settled(name, lambda step: step, FEW if compiled else MANY)[0]
    times = measure.interleaved({"plain": plain.repeatable_step, "ours": run.repeatable_step}, "cpu", 11)
    return {
        "optimizer": name.removesuffix(" (torch-optimizer)"),
        "from": ZOO[name].source,
        "agrees": "yes" if agrees else "NO",
        "launches": " / ".join(str(counted.launches) for _, counted in runs),
        "unfused": report.unfused_ops,
        "why": why(report) or ("" if report.launches else "Dynamo runs no graph"),
        "speed-up": times["plain"] / times["ours"],
    }


def _set_up_worker() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "docs/optimizers.md")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--jobs", type=int, default=1, help="optimizers measured at once, on a thread each")
    parser.add_argument("names", nargs="*", default=list(ZOO))
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in ZOO]:
        parser.error(f"no optimizer is called {unknown[0]!r}; choose from {list(ZOO)}")
    _set_up_worker()
    parts = [INTRODUCTION.format(hardware=measure.hardware("cpu"), steps=STEPS, few=FEW, many=MANY)]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), _set_up_worker) as pool:
        for way in args.ways:
            rows = []
            for result in pool.map(partial(row, way=way), args.names):
                rows.append(result)
                print(way, *result.values(), sep=" | ", file=sys.stderr)
            parts += [f"## {way}\n", tabulate(rows, "keys", "github", floatfmt=".2f") + "\n"]
    args.out.write_text("\n".join(parts))


if __name__ == "__main__":
    main()
