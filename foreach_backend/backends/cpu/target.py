"""Compiles CPU kernels."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from ...ir.body import Body
from ...jit import cache, runtime, toolchain
from ..target import Target
from . import codegen

# Nothing here may change a value: no contraction, no reassociation.
_FLAGS: tuple[str, ...] = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno", "-fwrapv")
_FLAGS += ("-fno-strict-aliasing", "-fPIC", "-shared", "-pipe")
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mtune=skylake")
# The instructions that ATen itself uses here, so that both have FMAs or neither has.
_INSTRUCTIONS = {
    "AVX2": _AVX2,
    "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512"),
}


class CpuTarget(Target[Path]):
    def source(self, body: Body) -> str:
        return codegen.source(body)

    def compile(self, source: str) -> tuple[Path, bool]:
        compiler = toolchain.compiler()
        flags = [*_FLAGS, *_INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ())]

        def build(folder: Path) -> Path:
            (folder / "kernel.cpp").write_text(source)
            sleef = ["-L", str(toolchain.TORCH_LIBRARIES), "-Wl,--no-as-needed", "-ltorch_cpu"] * ("_tile(t" in source)
            headers = ["-I", str(toolchain.SOURCES / "kernel")]
            toolchain.run([*compiler, *flags, *headers, "kernel.cpp", *sleef, "-o", "kernel.so"], folder)
            return folder / "kernel.so"

        return cache.fetch(f"cpu-{toolchain.kernel_key(source, *flags)}.so", build)

    def load(self, native: Any, code: Path, body: Body) -> None:
        runtime.load().load_cpu_kernel(native, str(code))
