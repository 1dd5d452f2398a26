"""Python runs this as each process under `python -m foreach_backend run` starts, also in other environments.

It imports nothing large. Once the program itself has imported torch, it has all later optimizers fused.
"""

from __future__ import annotations

import atexit
import importlib
import json
import os
import sys
from importlib.machinery import PathFinder

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "foreach_backend"
_SUMMARY = "foreach_backend.commands.summary"


class _ImportWatcher:
    """The program may import the package first, which imports torch midway. So this waits for the outer of the two."""

    def __init__(self, settings: dict) -> None:
        self._settings = settings
        self._open_imports = 0

    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> object:
        if name == _PACKAGE:  # it may have been found in a folder that is not on the script's path
            spec = PathFinder.find_spec(name, [os.path.normpath(os.path.join(_FOLDER, "../../.."))])
        elif name == "torch":
            finders = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
            spec = next(filter(None, (x.find_spec(name, path) for x in finders)), None)
        else:
            return None
        if spec and spec.loader:
            vars(spec.loader)["exec_module"] = lambda module: self._execute(spec.loader, module)
        return spec

    def _execute(self, loader: object, module: object) -> None:
        del vars(loader)["exec_module"]
        self._open_imports += 1
        try:
            loader.exec_module(module)  # type: ignore[attr-defined]
        finally:
            self._open_imports -= 1
        self.begin_if_ready()

    def begin_if_ready(self) -> None:
        if self._open_imports or "torch" not in sys.modules:
            return
        self._open_imports += 1
        try:
            importlib.import_module(_SUMMARY).begin(self._settings["independent"], self._settings["compares"])
        finally:
            sys.meta_path.remove(self)  # type: ignore[arg-type]


def _say_if_nothing_stepped(process: int) -> None:
    if os.getpid() == process:
        summary = sys.modules.get(_SUMMARY)
        if summary is None:
            print("foreach_backend: this process did not import torch", file=sys.stderr)
        else:
            summary.say_if_nothing_stepped()


def _run_the_users_own() -> None:
    """This file hides any other `sitecustomize`, which takes its place in `sys.modules` if there is one."""
    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    settings = json.loads(os.environ.get("FOREACH_BACKEND_RUN", "{}"))
    try:
        _run_the_users_own()
    finally:
        if settings.get("python") == [sys.prefix, sys.version]:
            watcher = _ImportWatcher(settings)
            sys.meta_path.insert(0, watcher)  # type: ignore[arg-type]
            atexit.register(_say_if_nothing_stepped, settings["process"])
            watcher.begin_if_ready()


if __name__ == "sitecustomize":
    _start()
