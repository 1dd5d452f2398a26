"""Small extensions, one for each way to bind C++ to Python. Each has `scale(tensor)`, which doubles it in place."""

import functools
import importlib.util
import shutil
import sys
import sysconfig
from pathlib import Path

import nanobind
import torch

from foreach_backend.jit import cache, toolchain

HERE = Path(__file__).parent
_NANOBIND = Path(nanobind.__file__).parent
_SOURCES = [path.read_text() for path in sorted(HERE.iterdir()) if path.is_file()]
_FLAGS = ["-std=c++20", "-fPIC", "-shared", "-w", "-I", HERE, "-isystem", sysconfig.get_path("include")]
_FLAGS += ["-Wl,-z,relro,--no-as-needed", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
_TORCH = ["-isystem", toolchain.TORCH_HEADERS, "-L", toolchain.TORCH_LIBRARIES]
_TORCH += ["-ltorch_python", "-ltorch_cpu", "-lc10"]
_WITH_NANOBIND = ["-I", _NANOBIND / "include", "-I", _NANOBIND / "ext/robin_map/include", "-DNB_SHARED"]


@functools.cache
def library(name):
    """Only the first includes torch's headers, which takes long. The others link it, and so reach torch through it."""

    def build(folder):
        if name == "by_pybind11":
            parts = [HERE / "by_pybind11.cpp", *_TORCH]
        elif name == "nanobind":
            parts = [_NANOBIND / "src/nb_combined.cpp", *_WITH_NANOBIND, "-DNB_BUILD"]
        elif name == "by_nanobind":
            parts = [HERE / "by_nanobind.cpp", *_WITH_NANOBIND, library("nanobind"), library("by_pybind11")]
        elif name == "by_cython":
            toolchain.run([sys.executable, "-m", "cython", "--cplus", HERE / "by_cython.pyx", "-o", "made.cpp"], folder)
            parts = ["made.cpp", library("by_pybind11")]
        else:
            parts = [HERE / f"{name}.cpp", library("by_pybind11")]
        toolchain.run([*toolchain.compiler(), *_FLAGS, *parts, "-o", "product.so"], folder)
        return folder / "product.so"

    key = toolchain.build_key(*_SOURCES, sys.version, nanobind.__version__, str(cache.config.cache_dir()))
    return cache.fetch(f"{name}-{key}.so", build)[0]


def load(name, folder):
    """Gives a copy that is new to the process. As with torch's own `load`, it is not entered in `sys.modules`."""
    spec = importlib.util.spec_from_file_location(name, shutil.copy(library(name), folder))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    sys.modules.pop(name, None)
    return module
