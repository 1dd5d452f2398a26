"""Sends CPU tensors down the CUDA path, to a double of the driver. Nothing here is a GPU result."""

import ctypes
import functools
import os
import sysconfig
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch

import foreach_backend as fb
from foreach_backend.backends import BACKENDS, kernels
from foreach_backend.backends.cuda import codegen as cuda_source
from foreach_backend.backends.cuda.target import CudaTarget
from foreach_backend.jit import cache, runtime, toolchain

from .ptx.translator import translate

HERE = Path(__file__).parent
HAS_NVRTC = torch.version.cuda is not None
RUNS_PTX = os.environ.get("RUN_PTX") == "1"
_ABI = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
_TORCH_FLAGS = ["-isystem", toolchain.TORCH_HEADERS, "-L", toolchain.TORCH_LIBRARIES, "-lc10", _ABI]
_OWN_SOURCES = [path.read_text() for path in sorted(HERE.rglob("*")) if path.suffix in (".h", ".cpp")]


class Settings(ctypes.Structure):
    NAMES = "version multiprocessors fail_next_launch launches last_grid last_parameter_bytes widest_access"
    NAMES += " wide_bytes narrow_bytes last_context capturing last_stream dry waits reseeds"
    WIDE = "placeholder_bytes held_bytes peak_bytes most_bytes spoil_before_launch"
    _fields_ = (*((name, ctypes.c_int) for name in NAMES.split()), *((name, ctypes.c_int64) for name in WIDE.split()))


def build_library(name, source, *flags):
    def build(folder):
        (folder / "source.cpp").write_text(source)
        common = ["-std=c++20", "-O1", "-fPIC", "-shared", "-I", HERE, "source.cpp"]
        toolchain.run([*toolchain.compiler(), *common, *flags, "-o", "product.so"], folder)
        return folder / "product.so"

    return cache.fetch(f"{name}-{toolchain.kernel_key(source, *_OWN_SOURCES, *map(str, flags))}.so", build)


@functools.cache
def _ptx_machine():
    flags = ["-O2", "-frounding-math", "-ffp-contract=off", "-fno-semantic-interposition"]
    return build_library("double-machine", '#include "ptx/machine.cpp"', *flags)[0]


def build_ptx(ptx):
    """A module that the double can load, and whether this call built it."""
    return build_library("double-ptx", translate(ptx), _ptx_machine(), "-Wl,--no-undefined")


@dataclass(frozen=True)
class HostTarget(CudaTarget):
    """Runs NVRTC's PTX, or else the CUDA source as the host's compiler takes it."""

    runs_ptx: bool = RUNS_PTX
    failures: list[str] = field(default_factory=list, compare=False)

    def options(self):
        options, product = super().options()
        return ([x.replace("=sm_", "=compute_") for x in options], "PTX") if self.runs_ptx else (options, product)

    def compile(self, source):
        return self._compile_ptx(source) if self.runs_ptx else self._compile_source(source)

    def _compile_ptx(self, source):
        try:
            return build_ptx(super().compile(source)[0].rstrip(b"\0").decode())
        except Exception as error:
            # After a `BuildError` the loop would run as plain PyTorch, and its values would pass.
            self.failures.append(f"a kernel's PTX cannot run on the host: {error!r}")
            pytest.fail(self.failures[-1])

    def _compile_source(self, source):
        if HAS_NVRTC:
            super().compile(source)  # to a real cubin, which nothing here can run
        entries = ["DOUBLE_ENTRY(foreach_small)"]
        entries += ["DOUBLE_ENTRY(foreach_large)"] * self.large_tables
        entries += ["DOUBLE_ENTRY(foreach_upload)"] * ("FB_UPLOAD" in source)
        flags = ["-include", "shim.h", "-I", toolchain.SOURCES / "kernel", "-fvisibility=hidden", "-fno-gnu-unique"]
        flags += ["-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", *["-DFB_LARGE_TABLE"] * self.large_tables]
        flags += ["-mfma"] * torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return build_library("double-kernel", "\n".join([source, *entries]), *flags)

    def load(self, native, path, body):
        runtime.load().load_cuda_kernel(native, bytes(path), cuda_source.lanes(body), self.large_tables)


@functools.cache
def _library():
    path, _ = build_library("double-driver", '#include "driver.cpp"', *_TORCH_FLAGS)
    library = ctypes.CDLL(str(path))
    library.double_settings.restype = ctypes.POINTER(Settings)
    library.path = str(path)
    return library


@functools.cache
def driver():
    runtime.load().open_driver(_library().path)
    return _library()


@functools.cache
def python_library(file):
    flags = [
        "-isystem",
        sysconfig.get_path("include"),
        *_TORCH_FLAGS,
        "-ltorch_cpu",
        "-ltorch_python",
        "-ffp-contract=off",
    ]
    return ctypes.PyDLL(str(build_library("double-python", f'#include "{file}"', *flags)[0]))


def generator(seed):
    make = python_library("generator.h").double_generator
    make.restype = ctypes.py_object
    return make().manual_seed(seed)


def rounding_as_on_cuda():
    """CPU tensors are lowered by the rules of ATen's CUDA kernels.

    It is only for graphs. The runtime keeps what a block has lowered, so later tests would round in that way too.
    """
    return mock.patch.object(BACKENDS["cpu"], "rules", BACKENDS["cuda"].rules)


@contextmanager
def counting_allocator():
    """All CPU tensors come from the double, whose settings count their bytes."""
    library = _library()
    library.double_track_allocations(True)
    try:
        yield library.double_settings().contents
    finally:
        library.double_track_allocations(False)


def is_used_by(test):
    """Some tests of the CUDA path install the double without a fixture."""
    parameters = test.callspec.params if hasattr(test, "callspec") else {}
    return "double" in test.fixturenames or parameters.get("any_device") == "double" or "test_cuda_path" in test.nodeid


@contextmanager
def installed(version=13000, architecture=90, runs_ptx=RUNS_PTX):
    """Gives the double's settings and counters."""
    if torch.cuda.is_available():
        pytest.skip("a process has one driver, and this one has the real thing")
    library = driver()
    settings = library.double_settings().contents
    settings.version = version
    settings.launches = settings.widest_access = settings.wide_bytes = settings.narrow_bytes = 0
    target = HostTarget(architecture, large_tables=version >= 12010, runs_ptx=runs_ptx)
    with fb.fuse():
        pass
    runtime.load().forget_schedules()
    try:
        with (
            counting_allocator(),
            mock.patch.object(kernels, "_kernels", defaultdict(list)),
            mock.patch.object(BACKENDS["cpu"], "target", lambda device: target),
            mock.patch.object(BACKENDS["cpu"], "reads_indices_on_host", False),
        ):
            yield settings
    finally:
        runtime.load().forget_schedules()
    if target.failures:  # a speculation catches any exception, and so may a test
        pytest.fail(target.failures[0])
