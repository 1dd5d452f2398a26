"""Compiles CUDA kernels with the NVRTC that torch's wheels bring, so that no toolkit is needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...errors import BuildError
from ...ir.body import Body
from ...jit import cache, runtime, toolchain
from ..target import Target
from . import check, codegen, nvrtc

_OPTIONS = ("--std=c++17", "--fmad=false", "-default-device")
_LARGE_TABLES_SINCE = 12010  # CUDA 12.1
# Jetson and Drive chips. Their cubins run on no other GPU, and they run no other GPU's.
_TEGRA = (72, 87, 88, 101, 110)


@functools.cache
def driver_version() -> int:
    try:
        return runtime.load().open_driver("libcuda.so.1")
    except RuntimeError as error:
        raise BuildError(f"the CUDA driver cannot be used: {error}") from None


@functools.cache
def _driver_release() -> str:
    """Many releases share the version that the driver itself gives."""
    try:
        return f"{driver_version()}, release {Path('/sys/module/nvidia/version').read_text().strip()}"
    except OSError:
        return str(driver_version())


@dataclass(frozen=True)
class CudaTarget(Target[bytes]):
    architecture: int  # 90 for sm_90
    large_tables: bool
    model: str = field(default="a GPU", compare=False)

    @classmethod
    def of(cls, device: torch.device) -> CudaTarget:
        major, minor = torch.cuda.get_device_capability(device)
        if major < 7:
            raise BuildError("GPUs older than Volta are not supported")
        large_tables = driver_version() >= _LARGE_TABLES_SINCE and nvrtc.version() >= (12, 1)
        model = f"{torch.cuda.get_device_name(device)}, driver {_driver_release()}"
        return cls(10 * major + minor, large_tables, model)

    def source(self, body: Body) -> str:
        return codegen.source(body)

    def options(self) -> tuple[list[str], str]:
        """A cubin also loads on a driver older than NVRTC, but suits only later GPUs of its own major version."""
        own = self.architecture
        usable = [n for n in nvrtc.architectures() if n == own or (n < own and n not in _TEGRA)]
        if not usable:
            raise BuildError(f"this NVRTC does not support sm_{own}")
        best = max(usable)
        native = best == own or (best // 10 == own // 10 and own not in _TEGRA)
        target = f"--gpu-architecture={'sm' if native else 'compute'}_{best}"
        return [*_OPTIONS, target, *["-DFB_LARGE_TABLE"] * self.large_tables], "CUBIN" if native else "PTX"

    def compile(self, source: str) -> tuple[bytes, bool]:
        options, product = self.options()
        name = f"cuda-{toolchain.kernel_key(source, str(nvrtc.version()), *options)}.{product.lower()}"
        return cache.fetch_bytes(name, lambda: nvrtc.run(source, options, product)[0])

    def load(self, native: Any, code: bytes, body: Body) -> None:
        runtime.load().load_cuda_kernel(native, code, codegen.lanes(body), self.large_tables)

    def check(
        self, native: Any, body: Body, device: torch.device, before_launch: Callable[[torch.Tensor], object]
    ) -> None:
        check.run(native, body, device, before_launch)
