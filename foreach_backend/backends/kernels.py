"""The kernels of this process: each is built at most once, for any way in."""

from __future__ import annotations

import functools
import itertools
import sys
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .. import config, reasons
from ..diagnostics import report
from ..errors import BuildError, Postponed, fall_back
from ..ir.body import Axes, Body, Request
from ..ir.opcodes import Opcode
from ..ir.verifier import verify
from ..jit import runtime, toolchain
from . import backend_of
from .checks import Check
from .statements import Statements
from .target import Target

_NAMED_OPS = 4


@dataclass
class Kernel:
    native: Any
    stores: tuple[bool, ...]  # at least those asked for
    kept: list[int]  # the operands of the requested body that it takes
    check: Check | None


_kernels: defaultdict[tuple[Body, torch.device], list[Kernel]] = defaultdict(list)
_ids = itertools.count()


def obtain(requests: Sequence[Request]) -> list[Kernel | BuildError]:
    """Builds the missing ones side by side, and checks them. A failure is warned of once, and takes the kernel's place.

    The current streams must be those that the kernels are wanted for.
    """
    missing = list(dict.fromkeys(request for request in requests if _find(request) is None))
    # The cache may hold a pass, but what it holds must not decide what a graph is made of.
    errors: dict[Request, BuildError] = {x: Postponed(reasons.NEW_IN_CAPTURE) for x in missing if _is_captured(x)}
    missing = [request for request in missing if request not in errors]
    jobs = [functools.partial(_compile, request) for request in missing]
    with report.timed("building"):
        products = runtime.load().side_by_side(jobs, toolchain.most_jobs()) if jobs else ()
    for request, built in zip(missing, products):
        if error := built if isinstance(built, BuildError) else _load(request, *built):
            fall_back(error.reason)
            errors[request] = error
    return [_admit(kernel) if (kernel := _find(request)) else errors[request] for request in requests]


def is_provisional(obtained: Sequence[Kernel | BuildError]) -> bool:
    """True if `obtain` may answer otherwise next time, so that its answer must not be kept."""
    checks = (kernel.check for kernel in obtained if isinstance(kernel, Kernel) and kernel.check)
    return any(isinstance(x, Postponed) for x in obtained) or any(check.needs_default_stream for check in checks)


@functools.cache
def label_for(op: str) -> int:
    """What reports know the batched calls of an opaque op by."""
    report.note_kernel(number := next(_ids), f"{op}, as one of torch's batched calls", built=False)
    return number


def name_of(ops: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(ops))
    return "_".join(["fused", *distinct[:_NAMED_OPS], *["etc"] * (len(distinct) > _NAMED_OPS)])


def _find(request: Request) -> Kernel | None:
    """A kernel that can store more will do: which temporaries outlive a loop may differ from step to step."""
    able = [
        kernel
        for kernel in _kernels[request.body, request.device]
        if all(has or not wants for has, wants in zip(kernel.stores, request.stores, strict=True))
    ]
    return min(able, key=lambda kernel: sum(kernel.stores), default=None)


def _is_captured(request: Request) -> bool:
    try:
        backend_of(request.device).prepare()
    except BuildError:  # the build will meet it too
        return False
    return runtime.load().is_capturing(request.device)


def _admit(kernel: Kernel) -> Kernel | BuildError:
    if kernel.check is None:
        return kernel
    with report.timed("building"):
        return kernel.check.why_barred() or kernel


def _target_for(request: Request) -> Target[Any]:
    return backend_of(request.device).target(request.device)


def _compile(request: Request) -> tuple[Any, bool] | BuildError:
    try:
        target, (body, _) = _target_for(request), request.body.storing(request.stores)
        verify(body)
        source = target.source(body)
        if config.print_source():
            listing = textwrap.indent(f"{name_of(request.ops)}, for {request.device}\n{body}", "// ")
            print(f"{listing}\n{source}", file=sys.stderr)
        return target.compile(source)
    except BuildError as error:
        return error


def _load(request: Request, code: Any, built: bool) -> BuildError | None:
    body, kept = request.body.storing(request.stores)
    code_facts = Statements(body)
    number, name = next(_ids), f"foreach_backend::{name_of(request.ops)}"
    sizes = len(body.indices(Opcode.NUMBER)), code_facts.partial_bytes, code_facts.passes * body.has_slices
    packed = code_facts.packed_bytes(Axes.KEPT), code_facts.packed_bytes(Axes.REDUCED), body.crosses
    native = runtime.load().Kernel(number, name, request.device, body.operands, body.loaded, *sizes, *packed)
    target = _target_for(request)
    try:
        target.load(native, code, body)
    except RuntimeError as error:
        return BuildError(f"a kernel cannot be loaded: {error}")
    dtypes = sorted({str(operand.dtype).removeprefix("torch.") for operand in body.operands})
    report.note_kernel(number, f"{request.device} {'/'.join(dtypes)}: {', '.join(request.ops)}", built)
    check = Check(target, code, native, body, request.device, name_of(request.ops)) if target.model else None
    _kernels[request.body, request.device].append(Kernel(native, request.stores, kept, check))
    return None
