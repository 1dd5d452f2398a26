"""What the recorder asks about an operator, a call or a structure that it sees for the first time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import kernels, report
from ..errors import BuildError, Unfusable, fall_back
from ..executable import Step, Task
from ..jit import cuda
from ..ops import ShapeRule
from ..ops.context import ArgType, Kind
from ..plan import Op, Place, Program, Stage, plan
from ..plan.groups import Group, group_stages
from ..private import aten
from ..signature import Signature, describe
from .operators import Binding, classify

__all__ = ["classify", "describe_call", "plan_component", "schedule"]

# The dispatcher passes these as integers.
_ENUMS: dict[str, Sequence[object]] = {
    "layout": (torch.strided,),
    "memory_format": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
}


@report.timed("planning")
def describe_call(
    binding: Binding, types: list[tuple[int, torch.dtype, torch.device]], values: list[Any]
) -> Signature | Unfusable:
    arguments = aten.schema(binding.overload).arguments
    options = {}
    for at, value in zip(binding.options, values, strict=True):
        name = arguments[at].name
        known = _ENUMS.get(name)
        options[name] = value if known is None or value is None else known[value] if value < len(known) else ...
    if any(value is ... for value in options.values()):
        return Unfusable("one of its options is not supported")

    def probe(operands: list[Any], out: torch.Tensor | None, chosen: dict[str, Any]) -> Any:
        return binding.call([*operands, out], list(chosen.values()))

    try:
        signature = describe(
            binding.row,
            [ArgType(Kind(kind), dtype, device) for kind, dtype, device in types],
            options,
            binding.destination,
            probe,
        )
        if signature.device.type == "cuda":
            cuda.driver_version()  # results take their placeholder memory from the driver
        return signature
    except Unfusable as reason:
        return reason
    except BuildError as error:
        fall_back(str(error))
        return Unfusable(str(error))


class Plan(NamedTuple):
    program: Program
    stages: list[Stage]


@report.timed("planning")
def plan_component(
    places: list[tuple[torch.dtype, object, bool, int, int, bool, bool]],
    ops: list[tuple[Signature, list[list[int]], int]],
) -> Plan:
    program = Program()
    for dtype, domain, scalar, first, end, temporary, live in places:
        program.places.append(Place(dtype, domain, scalar, range(first, end), temporary, live))
    for signature, operands, output in ops:
        if signature.shape is ShapeRule.REDUCE_DIMS:
            program.places[output].temporary = False
            program.ops.append(Op(reads=tuple(operands[0]), writes=(output,)))
        else:
            program.ops.append(program.call(signature, tuple(map(tuple, operands[: len(signature.args)])), output))
    return Plan(program, plan(program))


class Schedule(NamedTuple):
    fused: list[bool]  # per plan
    failures: list[str | None]  # per plan: why its kernels could not be built
    steps: list[Step]


@report.timed("planning")
def schedule(entries: list[tuple[Plan, bool]]) -> Schedule:
    """Each entry is a plan, and whether it is known to be part of a loop."""
    plans = [entry[0] for entry in entries]
    fused = [False] * len(plans)
    for group in _groups(plans, range(len(plans))):
        if group.body and (len(group.members) > 1 or entries[group.members[0][0]][1]):
            for owner, _ in group.members:
                fused[owner] = True

    groups = _groups(plans, [owner for owner, chosen in enumerate(fused) if chosen])
    built = iter(kernels.obtain([group.request() for group in groups if group.body]))
    chosen = [next(built) if group.body else None for group in groups]
    failures: list[str | None] = [None] * len(plans)
    for group, kernel in zip(groups, chosen, strict=True):
        for owner, _ in group.members if isinstance(kernel, BuildError) else ():
            fused[owner], failures[owner] = False, str(kernel)

    steps = []
    needed_later: set[tuple[int, int]] = set()
    for group, kernel in reversed(list(zip(groups, chosen, strict=True))):
        members = [(owner, stage) for owner, stage in group.members if fused[owner]]
        if members:
            assert not isinstance(kernel, BuildError)
            tasks = [_task(owner, plans[owner].program, stage, kernel, needed_later) for owner, stage in members[::-1]]
            steps.append(Step(kernel and kernel.native, tasks[::-1]))
    return Schedule(fused, failures, steps[::-1])


def _groups(plans: list[Plan], owners: Sequence[int]) -> list[Group[int]]:
    return group_stages((owner, stage) for owner in owners for stage in plans[owner].stages)


def _task(
    owner: int, program: Program, stage: Stage, kernel: kernels.Kernel | None, needed_later: set[tuple[int, int]]
) -> Task:
    if kernel is None:
        operands, used = [], set(program.ops[stage.ops[0]].reads)
    else:
        operands = [(stage.operands[at] if stage.uses(at) else (), kernel.stores[at]) for at in kernel.kept]
        used = {place for places, _ in operands for place in places}
    frees = [place for place in used if not program.places[place].live and (owner, place) not in needed_later]
    needed_later.update((owner, place) for place in used)
    return Task(owner, stage.ops, operands, [(op, slot.position, slot.part) for op, slot in stage.numbers], frees)
