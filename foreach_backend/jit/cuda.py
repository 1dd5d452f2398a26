"""Compiles CUDA kernels with the NVRTC that torch's wheels bring, so that no toolkit is needed."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..codegen import cuda
from ..errors import BuildError
from ..ir import Body
from . import cache, runtime, toolchain
from .target import Target

_OPTIONS = ("--std=c++17", "--fmad=false", "-default-device")
_LARGE_TABLES_SINCE = 12010  # CUDA 12.1
# Jetson and Drive chips. Their cubins run on no other GPU, and they run no other GPU's.
_TEGRA = (72, 87, 88, 101, 110)


@functools.cache
def driver_version() -> int:
    try:
        return int(runtime.load().open_driver("libcuda.so.1"))
    except RuntimeError as error:
        raise BuildError(f"the CUDA driver cannot be used: {error}") from None


def _nvrtc(function: str, *args: object) -> Any:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, function)(*args)
    except (ImportError, RuntimeError) as error:
        remedy = "install the `cuda-bindings` package that matches torch's CUDA version"
        raise BuildError(f"NVRTC cannot be loaded ({error}); {remedy}") from None
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BuildError(f"{function} failed: {status.name}")
    return results[0] if len(results) == 1 else tuple(results)


def nvrtc_version() -> tuple[int, int]:
    major, minor = _nvrtc("nvrtcVersion")
    return major, minor


def _read(program: object, what: str) -> bytes:
    data = bytearray(_nvrtc(f"nvrtcGet{what}Size", program))
    _nvrtc(f"nvrtcGet{what}", program, data)
    return bytes(data)


def run_nvrtc(source: str, options: list[str], product: str) -> tuple[bytes, str]:
    """The product, "CUBIN" or "PTX", and the compiler's log."""
    headers = sorted((toolchain.SOURCES / "kernel").glob("*.h"))
    texts, names = [path.read_bytes() for path in headers], [path.name.encode() for path in headers]
    program = _nvrtc("nvrtcCreateProgram", source.encode(), b"kernel.cu", len(headers), texts, names)
    try:
        try:
            _nvrtc("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        except BuildError as error:
            raise BuildError(f"{error}\n{_read(program, 'ProgramLog').decode()[:2000]}") from None
        return _read(program, product), _read(program, "ProgramLog").decode()
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


@dataclass(frozen=True)
class CudaTarget(Target):
    architecture: int  # 90 for sm_90
    large_tables: bool

    @classmethod
    def of(cls, device: torch.device) -> CudaTarget:
        major, minor = torch.cuda.get_device_capability(device)
        if major < 7:
            raise BuildError("GPUs older than Volta are not supported")
        return cls(10 * major + minor, driver_version() >= _LARGE_TABLES_SINCE and nvrtc_version() >= (12, 1))

    def source(self, body: Body) -> str:
        return cuda.source(body)

    def options(self) -> tuple[list[str], str]:
        """A cubin also loads on a driver older than NVRTC, but suits only later GPUs of its own major version."""
        own = self.architecture
        usable = [n for n in _nvrtc("nvrtcGetSupportedArchs") if n == own or (n < own and n not in _TEGRA)]
        if not usable:
            raise BuildError(f"this NVRTC does not support sm_{own}")
        best = max(usable)
        native = best == own or (best // 10 == own // 10 and own not in _TEGRA)
        target = f"--gpu-architecture={'sm' if native else 'compute'}_{best}"
        return [*_OPTIONS, target, *["-DFB_LARGE_TABLE"] * self.large_tables], "CUBIN" if native else "PTX"

    def compile(self, source: str) -> tuple[Path, bool]:
        options, product = self.options()

        def build(folder: Path) -> Path:
            (folder / "image").write_bytes(run_nvrtc(source, options, product)[0])
            return folder / "image"

        return cache.fetch(
            f"cuda-{toolchain.kernel_key(source, str(nvrtc_version()), *options)}.{product.lower()}", build
        )

    def load(self, native: Any, path: Path, body: Body) -> None:
        native.load_cuda(path.read_bytes(), cuda.lanes(body), self.large_tables)
