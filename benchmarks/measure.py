"""Timers and meters."""

from __future__ import annotations

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Step = Callable[[], object]


def seconds(step: Step, device: str, repeats: int = 1) -> float:
    wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def interleaved(steps: Mapping[str, Step], device: str, rounds: int) -> dict[str, float]:
    """Median seconds per step. Contenders take turns, so that a noisy neighbour hits them alike."""
    repeats = {name: max(round(0.02 / seconds(step, device, 2)), 1) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            samples[name].append(seconds(step, device, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_extra_bytes(step: Step, device: str) -> int:
    """Of tensor memory, over what was allocated before the step."""
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    level = peak = 0
    for _, change in changes:
        level += change
        peak = max(peak, level)
    return peak


def bandwidth(device: str) -> float:
    """Bytes per second of the faster of a copy and an in-place update, each far larger than any cache."""
    source, target = (torch.ones(1 << 26, device=device) for _ in range(2))
    times = interleaved({"copy": lambda: target.copy_(source), "update": lambda: target.neg_()}, device, 5)
    return 2 * source.nbytes / min(times.values())


def hardware(device: str) -> str:
    if device.startswith("cuda"):
        name = torch.cuda.get_device_name(device)
    else:
        model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = f"{model[1] if model else platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
        name += f", {torch.get_num_threads()} thread" + "s" * (torch.get_num_threads() > 1)
    return f"{name}, torch {torch.__version__}"
