"""What NVRTC makes of the kernels of stock and benchmarked steps on sm_90. It needs no GPU. Exits with 1 on a spill."""

from __future__ import annotations

import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from loops import LOOPS, Tensors
from shaped_steps import STEPS
from tabulate import tabulate

import foreach_backend as fb
from foreach_backend.backends import BACKENDS, kernels, random_ops
from foreach_backend.backends.cuda import codegen, nvrtc
from foreach_backend.backends.cuda.target import CudaTarget
from foreach_backend.errors import BuildError
from foreach_backend.ir.body import Request

STOCK = "SGD Adam AdamW NAdam RAdam Adamax Adagrad Adadelta RMSprop Rprop ASGD Adafactor".split()


class Cost(NamedTuple):
    seconds: float
    registers: int
    spilled: int  # bytes


def rounded_adamw(ps: Tensors, gs: Tensors, ms: Tensors, vs: Tensors) -> None:
    for p, g, m, v in zip(ps, gs, ms, vs):
        first, second = m.float().lerp_(g.float(), 0.1), v.float().lerp_(g.float().square(), 0.001)
        for narrow, wide in ((p, p.float() - 0.001 * first / (second.sqrt() + 1e-8)), (m, first), (v, second)):
            bits = wide.view(torch.int32)
            narrow.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -65536).view(torch.float32))


def _lists(count: int, dtype: torch.dtype = torch.float32) -> list[Tensors]:
    return [[torch.ones(6, 32, dtype=dtype) for _ in range(3)] for _ in range(count)]


def _stock_step(name: str) -> None:
    ps, gs = _lists(2)
    for p, g in zip(ps, gs):
        p.grad = g
    optimizer = getattr(torch.optim, name)(ps, lr=0.1, foreach=True)
    optimizer.step()
    fb.fuse(optimizer).step()


def _steps() -> Iterator[tuple[str, Callable[[], object]]]:
    for name, loop in LOOPS.items():
        if loop.plain:
            yield name, partial(fb.fuse(loop.plain), *_lists(loop.lists))
    for name, shaped in STEPS.items():
        rows = [[p, g, *shaped.state(p)] for p, g in zip(*_lists(2))]
        yield name, partial(torch.compile(shaped.loop(), backend="foreach"), rows)
    yield "adamw, 3 roundings", partial(torch.compile(rounded_adamw, backend="foreach"), *_lists(4, torch.bfloat16))
    yield from ((f"torch.optim.{name}", partial(_stock_step, name)) for name in STOCK)


def _sources(step: Callable[[], object]) -> set[str]:
    """CPU tensors are lowered by CUDA's rules, and no kernel is built."""
    found: set[str] = set()

    def obtain(requests: Sequence[Request]) -> list[BuildError]:
        found.update(codegen.source(x.body.storing(x.stores)[0]) for x in requests)
        return [BuildError("only its source is wanted")] * len(requests)

    with (
        mock.patch.object(kernels, "obtain", obtain),
        mock.patch.multiple(BACKENDS["cpu"], rules=BACKENDS["cuda"].rules, reads_indices_on_host=False),
        mock.patch.object(random_ops, "admits", return_value=True),
        torch.no_grad(),
    ):
        torch.compiler.reset()
        step()
    return found


def _cost(source: str) -> Cost:
    options, start = CudaTarget(90, large_tables=True).options()[0], time.process_time()
    log = nvrtc.run(source, [*options, "--ptxas-options=-v"], "CUBIN")[1]
    most = (max(map(int, re.findall(pattern, log))) for pattern in (r"Used (\d+) reg", r"(\d+) bytes spill stores"))
    return Cost(time.process_time() - start, *most)


def main() -> int:
    warnings.filterwarnings("ignore", ".*only its source is wanted")
    fb.fuse(lambda: None)()  # the probes need real kernels
    fb.foreach_map(torch.neg, [torch.ones(1)])
    torch.compile(torch.neg, backend="foreach")(torch.ones(1))
    sources = {name: _sources(step) for name, step in _steps()}
    _cost(*sources["ema"])  # NVRTC's first call also loads it
    costs = {source: _cost(source) for source in set().union(*sources.values())}
    worst = {name: Cost(*map(max, zip(*map(costs.__getitem__, own)))) for name, own in sources.items()}
    rows = [(name, len(sources[name]), x.seconds / worst["adamw"].seconds, *x[1:]) for name, x in worst.items()]
    print(
        tabulate(rows, ["step", "kernels", "NVRTC / adamw's", "registers", "spilled bytes"], "github", floatfmt=".1f")
    )
    return int(any(cost.spilled for cost in costs.values()))


if __name__ == "__main__":
    sys.exit(main())
