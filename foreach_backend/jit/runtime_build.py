"""Compiles the native runtime. Each unit is an entry of the cache, so an edit rebuilds only those that it touches."""

from __future__ import annotations

import re
import shlex
import shutil
import sysconfig
from pathlib import Path

import ninja
import torch

from ..errors import BuildError
from . import cache, shared_header, toolchain

# Each translation unit compiles torch's and pybind11's inline code again, which costs an eighth of the whole build.
_UNITS = (
    ("watch", "intercept", "speculate"),
    ("core", "launch", "graph", "ops", "trace", "schedule", "record", "module"),
)
_LIBRARIES = ("-lc10", "-ltorch_cpu", "-ltorch_python", "-ldl")
_FLAGS = (
    *"-std=c++20 -O2 -DNDEBUG -fPIC -fno-plt -fvisibility=hidden -fvisibility-inlines-hidden".split(),
    "-DAT_PER_OPERATOR_HEADERS",  # Without it, torch's headers declare every operator.
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
)
_INCLUDES = "-Icsrc/runtime -isystem torch/include -isystem torch/include/torch/csrc/api/include -isystem python"


def entry_name() -> str:
    return f"runtime-{toolchain.build_key(_identity())}.so"


def shipped_file() -> Path:
    """Where a wheel holds the runtime for this torch, if it does. Any C library that can load the file will do."""
    return Path(__file__).parent.parent / "prebuilt" / f"runtime-{_identity()}.so"


def _identity() -> str:
    table = "".join(path.read_text() for path in sorted(toolchain.SOURCES.glob("kernel/*/abi.h")))
    return _key(table, toolchain.sources_digest("runtime"), shared_header.text())


def _key(*sources: str) -> str:
    """The compiler is no part of it: there may be none where the entry is used."""
    # A torch built from source can change its classes and keep its version.
    headers = [toolchain.TORCH_HEADERS / "c10/core" / name for name in ("TensorImpl.h", "DispatchKey.h")]
    if missing := [path for path in headers if not path.exists()]:
        raise BuildError(f"torch's header {missing[0]} is missing; install a torch that has its headers")
    torch_classes = cache.digest(map(Path.read_bytes, headers))
    return cache.digest([sysconfig.get_config_var("SOABI"), *toolchain.torch_build(), torch_classes, *sources, *_FLAGS])


def build(folder: Path) -> Path:
    version = toolchain.compiler_version(toolchain.compiler())
    _link_inputs(folder)
    # A copy, or an edit during the build would be stored under the name of the text from before it.
    shutil.copytree(toolchain.SOURCES, folder / "csrc", copy_function=shutil.copyfile)
    compiler = ninja.escape(shlex.join([*toolchain.compiler(), *_FLAGS]))
    stale: dict[str, str] = {}  # The object files that must be compiled, by the names of their cache entries.
    with (folder / "build.ninja").open("w") as file:
        writer = ninja.Writer(file)
        writer.rule("compile", f"{compiler} {_INCLUDES} -I$unit -c $in -o $out")
        writer.rule("link", f"{compiler} -shared $in -Ltorch/lib {shlex.join(_LIBRARIES)} -o $out")
        for layers in _UNITS:
            unit = layers[0]
            entry = f"unit-{toolchain.build_key(_key(version, compiler, _write_unit(folder / unit, layers)))}.o"
            if found := cache.find(entry):
                (folder / f"{unit}.o").write_bytes(found.read_bytes())
                continue
            stale[entry] = f"{unit}.o"
            writer.build(f"{unit}.o", "compile", f"{unit}/unit.cpp", variables={"unit": unit})
        writer.build("runtime.so", "link", [f"{layers[0]}.o" for layers in _UNITS])
    toolchain.run([Path(ninja.BIN_DIR) / "ninja", f"-j{toolchain.most_jobs()}", "runtime.so"], folder)
    for entry, name in stale.items():
        cache.fetch_bytes(entry, (folder / name).read_bytes)
    return folder / "runtime.so"


def _link_inputs(folder: Path) -> None:
    """Links keep every path of the user's out of the build file."""
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise BuildError(f"Python's headers are not in {python_headers}; install them (python3-dev on Debian)")
    links = {"python": python_headers, "torch/include": toolchain.TORCH_HEADERS, "torch/lib": toolchain.TORCH_LIBRARIES}
    (folder / "torch").mkdir()
    for name, target in links.items():
        (folder / name).symlink_to(target)


def _write_unit(folder: Path, layers: tuple[str, ...]) -> str:
    """Writes the unit's source and its shared.h. Gives all the text of ours that goes into its object file."""
    root = folder.parent / "csrc/runtime"
    files = [root / "core/external.h", *(path for layer in layers for path in sorted((root / layer).rglob("*.cpp")))]
    unit = "".join(f'#include "{path.relative_to(root)}"\n' for path in files)
    text = unit
    for path in files:  # The list grows by the headers that are found.
        text += (own := path.read_text())
        included = [root / name for name in re.findall(r'#include "(.+/.+)"', own)]
        files += [header for header in included if header not in files]
    shared = shared_header.text(set(re.findall(r"\w+", text)))
    folder.mkdir()
    (folder / "unit.cpp").write_text(unit)
    (folder / "shared.h").write_text(shared)
    return text + shared
