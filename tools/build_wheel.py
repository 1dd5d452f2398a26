"""Builds a wheel that holds the native runtime, so that a first step need not wait for the compiler.

    python tools/build_wheel.py [PYTHON ...]

The wheel gets a runtime for the torch of each interpreter, or of this one if none is named. All must be of one version
of Python, and have this package's dependencies.
"""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHIPPED = ("foreach_backend", "passes", "csrc", "pyproject.toml", "setup.py", "README.md", "LICENSE")
COPY_THE_RUNTIME = """
import shutil, sys, sysconfig
from foreach_backend.jit import runtime, runtime_build
if sysconfig.get_config_var("SOABI") != sys.argv[1]:
    sys.exit(f"{sys.executable} is another version of Python, and needs a wheel of its own")
runtime_build.shipped_file().parent.mkdir(exist_ok=True)
shutil.copyfile(runtime.load().__file__, runtime_build.shipped_file())
"""


def main(pythons: list[str]) -> None:
    pythons = [str(Path(shutil.which(python) or python).absolute()) for python in pythons or [sys.executable]]
    ask = [pythons[0], "-c", "import sysconfig; print(sysconfig.get_config_var('SOABI'))"]
    abi = subprocess.run(ask, check=True, capture_output=True, text=True).stdout.strip()
    with tempfile.TemporaryDirectory() as folder:
        leave_out = lambda at, names: set(names) - set(SHIPPED) if Path(at) == ROOT else ["__pycache__"]
        shutil.copytree(ROOT, folder, symlinks=True, ignore=leave_out, dirs_exist_ok=True)
        for python in pythons:
            subprocess.run([python, "-B", "-c", COPY_THE_RUNTIME, abi], cwd=folder, check=True)
        pack = ["-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", str(ROOT.absolute() / "dist"), folder]
        subprocess.run([pythons[0], *pack], check=True)
    print(f"the wheel is in {ROOT / 'dist'}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"no wheel was built: {error}")
