"""NVRTC, the compiler for CUDA kernels that comes with torch."""

from __future__ import annotations

import ctypes
import functools
import sys
from contextlib import suppress
from pathlib import Path

import torch

from ...errors import BuildError
from ...jit import toolchain


@functools.cache
def _library() -> ctypes.CDLL:
    """Where torch's wheels keep it, where conda does, and then wherever the loader finds it."""
    name = f"libnvrtc.so.{(torch.version.cuda or '').partition('.')[0]}"
    packages = toolchain.TORCH_LIBRARIES.parent.parent
    folders = (toolchain.TORCH_LIBRARIES, *sorted(packages.glob("nvidia/*/lib")), Path(sys.prefix) / "lib")
    for path in (*(folder / name for folder in folders), Path(name)):
        with suppress(OSError):
            library = ctypes.CDLL(str(path))
            library.nvrtcGetErrorString.restype = ctypes.c_char_p
            # It asks the loader for this one by name alone.
            for builtins in path.parent.glob("libnvrtc-builtins.so.*") if path.is_absolute() else ():
                ctypes.CDLL(str(builtins))
            return library
    raise BuildError(f"NVRTC ({name}) is not beside torch or on the loader's path; install a CUDA build of torch")


def _call(function: str, *args: object) -> None:
    if status := getattr(_library(), f"nvrtc{function}")(*args):
        raise BuildError(f"nvrtc{function} failed: {_library().nvrtcGetErrorString(status).decode()}")


def version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("Version", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def architectures() -> list[int]:
    _call("GetNumSupportedArchs", ctypes.byref(count := ctypes.c_int()))
    _call("GetSupportedArchs", found := (ctypes.c_int * count.value)())
    return list(found)


def _strings(items: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(items))(*items)


def _read(program: ctypes.c_void_p, what: str) -> bytes:
    _call(f"Get{what}Size", program, ctypes.byref(size := ctypes.c_size_t()))
    _call(f"Get{what}", program, data := ctypes.create_string_buffer(size.value))
    return data.raw


def run(source: str, options: list[str], product: str) -> tuple[bytes, str]:
    """The product, "CUBIN" or "PTX", and the compiler's log."""
    root = toolchain.SOURCES / "kernel"
    headers = sorted(root.rglob("*.h"))
    texts = _strings([path.read_bytes() for path in headers])
    names = _strings([bytes(path.relative_to(root)) for path in headers])
    program = ctypes.c_void_p()
    _call("CreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", len(headers), texts, names)
    try:
        try:
            _call("CompileProgram", program, len(options), _strings([option.encode() for option in options]))
        except BuildError as error:
            raise BuildError(f"{error}\n{_read(program, 'ProgramLog').decode()[:2000]}") from None
        return _read(program, product), _read(program, "ProgramLog").decode()
    finally:
        _call("DestroyProgram", ctypes.byref(program))
