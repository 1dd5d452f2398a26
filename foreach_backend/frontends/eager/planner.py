"""Answers the recorder's questions about an operator, a call or a structure that it sees for the first time."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ... import reasons
from ...backends import backend_of, kernels, random_ops
from ...compat import aten
from ...diagnostics import report
from ...errors import BuildError, Unfusable, fall_back
from ...ir.body import Map
from ...ops.context import ArgType, Kind
from ...ops.opaque import BATCHED
from ...plan import Arrangement, Op, Program, Stage, View, plan
from ...plan.executable import Binding, Step, Task
from ...plan.groups import Group, group_stages
from ...plan.signature import Signature, describe, with_lazy_numbers
from ...reasons import Reason
from . import overrides
from .operators import Match, classify

__all__ = [
    "classify",
    "describe_call",
    "overrides",
    "plan_component",
    "random_ops",
    "schedule",
    "warn_of_a_cut_batch",
    "why_unusable",
]

# The dispatcher passes these options as integers, which index the values here.
_ENUMS: dict[str, Sequence[object]] = {
    "layout": (torch.strided,),
    "memory_format": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
}


@report.timed("planning")
def describe_call(
    binding: Match, types: list[tuple[int, torch.dtype, torch.device]], values: list[Any]
) -> Signature | Unfusable:
    arguments = aten.schema(binding.overload).arguments
    options = {}
    for at, value in zip(binding.options, values, strict=True):
        name = arguments[at].name
        known = _ENUMS.get(name)
        options[name] = value if known is None or value is None else known[value] if value < len(known) else ...
    if any(value is ... for value in options.values()):
        return Unfusable(reasons.unsupported("one of its options is not supported"))

    def probe(operands: list[Any], out: torch.Tensor | None, chosen: dict[str, Any]) -> Any:
        return binding.call([*operands, out], list(chosen.values()))

    given = [ArgType(Kind(kind), dtype, device) for kind, dtype, device in types]
    lazy = {at: arg for at, arg in enumerate(given) if arg.kind is Kind.LAZY}
    args = [ArgType(Kind.NUMBER, arg.dtype) if at in lazy else arg for at, arg in enumerate(given)]
    try:
        signature = describe(binding.op_def, args, options, binding.destination, probe)
        signature = with_lazy_numbers(signature, lazy) if lazy else signature
    except Unfusable as refusal:
        return refusal
    return Unfusable(reason) if (reason := why_unusable(signature.device)) else signature


def why_unusable(device: torch.device) -> Reason | None:
    if reason := backend_of(device).why_unsupported():
        return reason
    try:
        backend_of(device).prepare()
    except BuildError as error:
        fall_back(error.reason)
        return error.reason
    return None


@functools.cache
def warn_of_a_cut_batch() -> None:
    """The runtime calls this in the middle of a flush, which a warning that is made an error must not end."""
    text = "foreach_backend: memory is too short for a batch of matrices, so it is cut. Replicas may now differ in bits"
    with contextlib.suppress(RuntimeWarning):
        warnings.warn(text, RuntimeWarning, stacklevel=1)


class Plan(NamedTuple):
    program: Program
    stages: list[Stage]


@report.timed("planning")
def plan_component(
    views: list[tuple[torch.dtype, object, bool, int, int, int | None, bool]],
    details: list[tuple[int, int, int, int | None, bool, bool]],
    ops: list[tuple[Signature | str, list[list[int]], int, bool]],
) -> Plan:
    """Plans one component of a trace.

    `details` is empty unless the component has slices or views. An opaque op has its name in place of a signature, and
    its two lists of operands are the views that it reads and those that it writes.
    """
    program = Program()
    made = {views[output][5] for _, _, output, _ in ops}.union(
        views[at][5] for name, operands, _, _ in ops if isinstance(name, str) for at in operands[1]
    )
    for dtype, domain, scalar, first, end, fresh, live in views:
        fresh = fresh if fresh in made else None  # an empty view of a result is in a component of its own
        program.views.append(View(dtype, domain, scalar, range(first, end), fresh, live or fresh is None))
    for view, (alias, rank, ones, order, contiguous, expanded) in zip(program.views, details):
        view.alias = alias
        view.arrangement = Arrangement(tuple(bool(ones >> dim & 1) for dim in range(rank)), order, contiguous, expanded)
    for signature, operands, output, short in ops:
        if isinstance(signature, str):
            program.ops.append(Op(reads=tuple(operands[0]), writes=tuple(operands[1]), opaque=signature))
        else:
            own = tuple(map(tuple, operands[: len(signature.args)]))
            program.ops.append(program.call(signature, own, output, short))
    return Plan(program, plan(program))


class Scratch(NamedTuple):
    """The temporaries that a plan stores."""

    views: list[int]
    live_sets: list[list[int]]  # for each step that adds a temporary, all the temporaries that are then held
    cached: list[int]  # the views that a wave must fit in the cache; empty unless several steps go over one array
    readers: list[int]  # for each temporary, an opaque op that reads it, or -1
    sorted_by: int | None  # rows in which this view has the same shape should be neighbours, to share a batch


class Schedule(NamedTuple):
    fused: list[bool]  # per plan
    failures: list[Reason | None]  # per plan: why its kernels could not be built
    steps: list[Step]
    scratch: list[Scratch]  # per plan
    is_provisional: bool  # some kernel may not run yet, so the schedule holds for this flush only


@report.timed("planning")
def schedule(entries: list[tuple[Plan, bool]]) -> Schedule:
    """Each entry is a plan, and whether it is worth kernels even if no other plan shares them."""
    plans = [entry[0] for entry in entries]
    fused = [False] * len(plans)
    for group in _groups(plans, range(len(plans))):
        if len(group.members) > 1 or entries[group.members[0][0]][1]:
            for owner, _ in group.members:
                fused[owner] = True

    groups = _groups(plans, [owner for owner, chosen in enumerate(fused) if chosen])
    obtained = kernels.obtain([group.request() for group in groups if group.body])
    built = iter(obtained)
    chosen = [next(built) if group.body else None for group in groups]
    failures: list[Reason | None] = [None] * len(plans)
    for group, kernel in zip(groups, chosen, strict=True):
        if isinstance(kernel, BuildError):
            for owner, _ in group.members:
                fused[owner], failures[owner] = False, kernel.reason

    steps = []
    slots: list[dict[int, int]] = [{} for _ in plans]  # for each plan, the number of each temporary, by view
    for group, kernel in zip(groups, chosen, strict=True):
        if members := [(owner, stage) for owner, stage in group.members if fused[owner]]:
            assert not isinstance(kernel, BuildError)
            tasks = [_task(owner, plans[owner].program, stage, kernel, slots[owner]) for owner, stage in members]
            name = members[0][1].opaque
            steps.append(Step(kernel.native, tasks) if kernel else Step(None, tasks, kernels.label_for(name)))
    scratch = [
        Scratch(list(own), [], _cached(plan), _readers(plan.program, own), _first_factor(plan.program))
        for own, plan in zip(slots, plans)
    ]
    _follow_lifetimes(steps, scratch)
    return Schedule(fused, failures, steps, scratch, kernels.is_provisional(obtained))


def _groups(plans: list[Plan], owners: Sequence[int]) -> list[Group[int]]:
    return group_stages((owner, stage) for owner in owners for stage in plans[owner].stages)


def _task(owner: int, program: Program, stage: Stage, kernel: kernels.Kernel | None, slots: dict[int, int]) -> Task:
    def slot_of(at: int) -> int | None:
        view = program.views[at]
        return None if view.live or view.fresh is None else slots.setdefault(view.fresh, len(slots))

    if kernel is None:
        op = program.ops[stage.ops[0]]
        uses = (*((at, False) for at in op.reads), *((at, True) for at in op.writes))
        return Task(owner, stage.ops, [Binding((at,), stored, None, slot_of(at)) for at, stored in uses], [], None)
    operands = []
    for at in kernel.kept:
        memory, like = stage.operands[at][0]
        if not stage.uses(at):
            operands.append(Binding((), kernel.stores[at]))
        elif stage.body and stage.body.operands[at].map is Map.POSITION:
            operands.append(Binding((), False, memory))
        else:
            operands.append(Binding((memory,), kernel.stores[at], like, slot_of(memory)))
    return Task(
        owner, stage.ops, operands, [(op, slot.position, slot.part) for op, slot in stage.numbers], stage.slices
    )


def _cached(plan: Plan) -> list[int]:
    uses = Counter(
        memory
        for stage in plan.stages
        for memory in {sources[0].memory for at, sources in enumerate(stage.operands) if stage.uses(at)}
        if backend_of(stage.device).has_cached_waves and not plan.program.views[memory].scalar
    )
    return [at for at in uses if plan.program.views[at].live] if max(uses.values(), default=0) > 1 else []


def _readers(program: Program, slots: dict[int, int]) -> list[int]:
    readers = {program.views[at].fresh: index for index, op in enumerate(program.ops) for at in op.reads}
    return [readers.get(view, -1) for view in slots]


def _first_factor(program: Program) -> int | None:
    products = (op for op in program.ops if op.opaque and op.opaque.removesuffix("_") in BATCHED)
    return next((op.reads["add" in str(op.opaque)] for op in products), None)


def _follow_lifetimes(steps: list[Step], scratch: list[Scratch]) -> None:
    """Has the last task that uses a temporary free it, and notes which temporaries are held together."""
    uses = [
        [(task.plan, x.scratch) for task in step.tasks for x in task.operands if x.scratch is not None]
        for step in steps
    ]
    last = {use: number for number, own in enumerate(uses) for use in own}
    held: list[set[int]] = [set() for _ in scratch]
    for number, step in enumerate(steps):
        for plan_number, slot in uses[number]:
            held[plan_number].add(slot)
        for at, task in enumerate(step.tasks):
            own, live_sets = held[task.plan], scratch[task.plan].live_sets
            if own and not any(own.issubset(live_set) for live_set in live_sets):
                live_sets.append(sorted(own))
            step.tasks[at] = task._replace(frees=tuple(slot for slot in own if last[task.plan, slot] == number))
            own.difference_update(step.tasks[at].frees)
