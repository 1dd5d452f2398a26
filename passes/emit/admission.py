"""The first node of a rewritten graph: readies the kernels, and checks that the rewrite holds for these inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import has_side_effect

from ... import config, reasons
from ...backends import kernels
from ...diagnostics import report
from ...diagnostics.report import Unfused
from ...errors import BuildError, fall_back
from ...frontends.eager import overrides
from ...frontends.eager.block import new_block
from ...jit import runtime
from ...reasons import Reason
from ..partition.waves import Demand
from .fused_call import FusedCall, ProductCalls, Shared


class Assumption(NamedTuple):
    """About one input. Read by csrc/runtime/graph/input_check.cpp."""

    argument: int
    dtype: torch.dtype
    device: torch.device
    sizes: list[int]  # -1 where they may vary
    strides: list[int]
    cluster: int  # inputs of different clusters must not overlap, unless neither is written
    same_as: int  # an earlier assumption that is about the same view, or -1
    written: bool
    may_need_grad: bool


class Bypass(RuntimeError):
    """The rewritten graph must not run. The module's `forward` catches this, and returns `run()`."""

    def __init__(self, reason: str, run: Callable[[], Any]) -> None:
        super().__init__(f"this rewritten graph must be run by calling its module: {reason}")
        self.run = run


@dataclass(eq=False, repr=False)
class Admission(Shared):
    original: Callable[..., Any]
    arity: int  # of the graph. The admission is given its attributes too.
    assumptions: list[Assumption]
    calls: list[FusedCall]
    unfused: Counter[Unfused]
    not_static: str | None
    demand: Demand | None
    products: list[ProductCalls] = field(default_factory=list)
    drawn_on: set[torch.device] = field(default_factory=set)
    _check: Callable[[tuple[object, ...]], str | None] | None = field(default=None, init=False)
    _failure: Reason | None = field(default=None, init=False)
    _is_provisional: bool = field(default=False, init=False)

    def admit(self, inputs: tuple[object, ...]) -> None:
        failure = reasons.DISABLED if config.disabled() else self._prepare()
        if failure:
            fusable = {Unfused(kernels.name_of(call.request.ops), failure): call.ops for call in self.calls}
            fusable |= {Unfused(calls.name, failure): calls.ops for calls in self.products}
            report.note_unfused(self.unfused + Counter(fusable))
            raise Bypass(failure.text, lambda: self.original(*inputs[: self.arity]))
        if reason := self.not_static or (
            self._check and (self._check(inputs) or self._lacks_room(inputs) or self._is_captured() or _overrides())
        ):
            raise Bypass(reason, lambda: new_block()(self.original)(*inputs[: self.arity]))
        report.note_graph(self)
        if self.unfused:
            report.note_unfused(self.unfused)

    def _lacks_room(self, inputs: tuple[object, ...]) -> str | None:
        """The graph's waves are fixed, and those of `fuse()` are not."""
        if self.demand is None:
            return None
        peak, extra, planned, input_bytes, device = self.demand
        scale = sum(x.nbytes for x in inputs if isinstance(x, torch.Tensor)) / input_bytes if input_bytes else 1
        allowance = config.memory_allowance()
        if extra * scale > allowance and (scale > 1 or allowance < planned):
            return "its temporaries have outgrown the memory allowance"
        return None if runtime.load().can_allocate(min(int(peak * scale), 2 * allowance), device) else "memory is short"

    def _is_captured(self) -> str | None:
        captured = self.drawn_on and any(map(runtime.load().is_capturing, self.drawn_on))
        return "only ATen's kernels draw afresh in each replay of a CUDA graph" if captured else None

    def _prepare(self) -> Reason | None:
        if (self.calls or self.products) and (self._is_provisional or not (self._check or self._failure)):
            try:
                native = runtime.load()
                obtained = kernels.obtain([call.request for call in self.calls])
                self._failure, self._is_provisional = None, kernels.is_provisional(obtained)
                for call, kernel in zip(self.calls, obtained):
                    if isinstance(kernel, BuildError):
                        raise kernel
                    call.bind(kernel)
                for calls in self.products:
                    calls.bind()
                self._check = native.InputCheck(self.assumptions)
            except BuildError as error:
                self._failure = error.reason
        if self._failure and not self._is_provisional:
            fall_back(self._failure)
        return self._failure


def _overrides() -> str | None:
    """A block knows which calls could reach the kernel, and fuses the others."""
    return "a kernel is registered over one of ATen's" if overrides.current() else None


@has_side_effect
def admit(admission: Admission, *inputs: object) -> None:
    admission.admit(inputs)
