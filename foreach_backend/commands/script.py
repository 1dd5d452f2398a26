"""`python -m foreach_backend run` becomes the real Python, with `startup/sitecustomize.py` first on its path.

This module must not import torch. OpenMP would bind this thread to one core, and the script would inherit that.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path


def run(words: list[str], independent: bool, compares: bool) -> int:
    """`words` are what would follow `python`. It returns only if it cannot start them."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        print("foreach_backend: `run` needs PYTHONPATH and `site`, so leave out -I, -E and -S", file=sys.stderr)
        return 2
    settings = {
        "independent": independent,
        "compares": compares,
        "python": [sys.prefix, sys.version],
        "process": os.getpid(),
    }
    startup = str(Path(__file__).with_name("startup"))
    if os.pathsep in startup:
        print(f"foreach_backend: PYTHONPATH cannot hold {startup!r}, since it has a {os.pathsep!r}", file=sys.stderr)
        return 2
    others = [x for x in os.environ.get("PYTHONPATH", "").split(os.pathsep) if x != startup]
    path = os.pathsep.join([startup, *(others if any(others) else ())])
    environment = os.environ | {"PYTHONPATH": path, "FOREACH_BACKEND_RUN": json.dumps(settings)}
    os.execve(sys.executable, [sys.executable, *_interpreter_options(), *words], environment)


def _interpreter_options() -> list[str]:
    """Gives those that came before `-m foreach_backend`, such as the `-u` that torchrun adds."""
    *options, module = sys.orig_argv[1 : 1 - len(sys.argv)]
    with_the_m = options.pop() if module == "foreach_backend" else module.removesuffix("foreach_backend")
    return options + [with_the_m.removesuffix("m")] * (with_the_m != "-m" and with_the_m.endswith("m"))
