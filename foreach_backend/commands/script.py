"""`python -m foreach_backend run`: a script as Python would run it, with each of its optimizers fused."""

from __future__ import annotations

import atexit
import builtins
import functools
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from ..comparison import compare
from ..diagnostics import report
from ..frontends.optimizer import fuse_step
from ..jit import runtime

_MOST_LISTED = 8  # steps in gradient hooks have an optimizer for each parameter
_COMPARED_STEP = 2  # the state exists by then


class _Account:
    """Of one optimizer's steps. It holds no reference to it."""

    def __init__(self, stepped: list[_Account], compares: bool) -> None:
        self._stepped, self._compares = stepped, compares
        self._name, self._steps, self._comparison = "", 0, ""
        self._seconds: deque[float] = deque(maxlen=101)
        self._report: report.Report | None = None

    def __call__(self, optimizer: Optimizer, step: Callable[[], Any], has_arguments: bool) -> Any:
        if (native := runtime.loaded()) and native.in_speculation():
            return step()
        self._steps += 1
        if self._steps == 1:
            self._stepped.append(self)
        is_due = self._compares and self._steps == _COMPARED_STEP and self in self._stepped[:_MOST_LISTED]
        if is_due and not has_arguments:
            self._compare(optimizer)
        result = self._observe(optimizer, step)
        if is_due and has_arguments:  # a closure has only now made the gradients
            self._compare(optimizer)
        return result

    def _observe(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        """A report costs time, so only steps 1, 2, 4, 8 and so on get one."""
        start = time.perf_counter()
        if self._steps.bit_count() > 1:
            result = step()
        else:
            count = sum(len(group["params"]) for group in optimizer.param_groups)
            self._name = f"{type(optimizer).__name__} on {count} tensors"
            with report.explain() as self._report:
                result = step()
        self._seconds.append(time.perf_counter() - start)
        return result

    def _compare(self, optimizer: Optimizer) -> None:
        try:
            self._comparison = str(compare(optimizer)).partition("\n")[2]
        except Exception as error:  # the training goes on
            self._comparison = f"not compared: {error}"

    def lines(self) -> list[str]:
        seconds = sorted(self._seconds)
        timing = f", {seconds[(len(seconds) - 1) // 2] * 1e3:.2f} ms of host time each" if seconds else ""
        lines = []
        if (own := self._report) is not None:
            sampled = 1 << self._steps.bit_length() - 1
            counts = f"launches {own.launches}, fused ops {own.fused_ops}, unfused ops {own.unfused_ops}"
            lines.append(f"step {sampled}: {counts}")
            if reason := report.first_reason(own):
                lines.append(f"first fallback: {reason}")
        lines += self._comparison.splitlines()
        return [f"{self._name}: {self._steps} steps{timing}", *(f"  {line}" for line in lines)]


def run(script: str, arguments: list[str], independent: bool, compares: bool) -> int:
    try:
        source = Path(script).read_bytes()
    except OSError as error:
        print(f"foreach_backend: cannot open {script!r}: {error.strerror}", file=sys.stderr)
        return 2
    stepped: list[_Account] = []
    _after_each_optimizer(lambda optimizer: fuse_step(optimizer, independent or None, _Account(stepped, compares)))
    atexit.register(_print_accounts, stepped, os.getpid())
    sys.argv[:] = script, *arguments
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        sys.path[0] = str(Path(script).resolve().parent)
    # `runpy` would take the module away again before threads and exit handlers have run.
    file, main = os.path.abspath(script), ModuleType("__main__")
    vars(main).update(
        __file__=file, __cached__=None, __builtins__=builtins, __loader__=SourceFileLoader("__main__", file)
    )
    sys.modules["__main__"] = main
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(main))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # the script's own
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _after_each_optimizer(fuse: Callable[[Optimizer], None]) -> None:
    construct, restore = Optimizer.__init__, Optimizer.__setstate__

    @functools.wraps(construct)
    def constructed(self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        fuse(self)

    @functools.wraps(restore)
    def restored(self: Optimizer, state: dict[str, Any]) -> None:
        is_new = "param_groups" not in vars(self)  # `load_state_dict` calls this too
        restore(self, state)
        if is_new:
            fuse(self)

    Optimizer.__init__, Optimizer.__setstate__ = constructed, restored  # type: ignore[method-assign,assignment]


def _print_accounts(stepped: list[_Account], process: int) -> None:
    if os.getpid() != process:
        return
    lines = [line for account in stepped[:_MOST_LISTED] for line in account.lines()]
    if len(stepped) > _MOST_LISTED:
        lines.append(f"and {len(stepped) - _MOST_LISTED} more optimizers")
    prefix = f"foreach_backend, rank {os.environ['RANK']}: " if "RANK" in os.environ else "foreach_backend: "
    text = "".join(f"{prefix * (not line.startswith(' '))}{line}\n" for line in lines or ["no optimizer has stepped"])
    print(text, end="", file=sys.stderr)
