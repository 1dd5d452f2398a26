"""The C++ compiler, and what any native build depends on."""

from __future__ import annotations

import functools
import os
import platform
import re
import shlex
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import BuildError
from .cache import digest

SOURCES = Path(__file__).parent.parent / "csrc"
TORCH_LIBRARIES = Path(torch.__file__).parent / "lib"
# In a wheel they lie in the package. Conda links the libraries there from its prefix, and leaves the headers behind.
TORCH_HEADERS = (TORCH_LIBRARIES / "libc10.so").resolve().parent.parent / "include"
# What GCC, clang, the shell and ninja print when a process gets SIGKILL.
_KILLED = re.compile(r"\bKilled\b|\bsignal 9\b|\[code=137\]")


def compiler() -> tuple[str, ...]:
    text = os.environ.get("CXX", "")
    try:
        return tuple(shlex.split(text)) or ("c++",)
    except ValueError as error:
        raise BuildError(f"the CXX environment variable, {text!r}, cannot be read as a command: {error}") from None


@functools.cache
def compiler_version(command: tuple[str, ...]) -> str:
    try:
        return subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        remedy = "install g++ or clang++, or name one in the CXX environment variable"
        raise BuildError(f"there is no working C++ compiler at `{shlex.join(command)}`; {remedy}") from None


@functools.cache
def sources_digest(folder: str) -> str:
    files = sorted(path for path in (SOURCES / folder).rglob("*") if path.suffix in (".h", ".cpp"))
    return digest(part for path in files for part in (path.name, path.read_bytes()))


def torch_build() -> tuple[str, str]:
    return torch.__version__, torch.version.git_version


def build_key(*parts: str) -> str:
    return digest([*parts, *torch_build(), platform.machine(), *platform.libc_ver()])


def kernel_key(*parts: str) -> str:
    return build_key(*parts, sources_digest("kernel"))


def most_jobs() -> int:
    """How many compilers may run at once. Torch's own builds obey `MAX_JOBS` too, and ignore it if it is no number."""
    text = os.environ.get("MAX_JOBS", "")
    return (text.isdecimal() and int(text)) or len(os.sched_getaffinity(0))


def run(command: Sequence[str | Path], folder: Path) -> None:
    compiler_version(compiler())
    # In a session of its own, Ctrl-C does not reach the compiler and pass for a failed build.
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    done = subprocess.run(command, cwd=folder, start_new_session=True, **output)
    if done.returncode and (done.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL) or _KILLED.search(done.stdout)):
        raise BuildError("the compiler was killed, most likely for want of memory; set MAX_JOBS=1, or free 2 GB")
    if done.returncode:
        lines = done.stdout.splitlines()
        errors = [line for line in lines if "error" in line] or lines
        raise BuildError("the C++ build failed:\n" + "\n".join(errors[:12]))
