"""Turns a graph's running total of 0-dim items into one op, so that its kernel does not grow with the list.

The planner takes a program's ops as they are given. A block's totals are found by csrc/runtime/schedule/phases.cpp.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from ...plan.program import Op, Program
from ...plan.signature import Signature
from ...policy import MIN_ACCUMULATION


@dataclass
class _Run:
    signature: Signature
    start: int  # the view that holds the first total
    head: int | None  # the op that wrote it
    steps: list[int]
    items: list[int]


def fuse_accumulations(program: Program) -> Program:
    """Op indices are kept: a run's last op becomes the accumulation, and the others do nothing."""
    ops = list(program.ops)
    for run in _find_runs(program):
        if len(run.steps) < MIN_ACCUMULATION:
            continue
        last = ops[run.steps[-1]]
        for step in run.steps:
            ops[step] = Op(covers=())
        ops[run.steps[-1]] = replace(
            last,
            signature=run.signature.accumulation,
            operands=((run.start,), tuple(run.items)),
            after=tuple({plain for step in run.steps for plain in program.ops[step].after}),
            covers=tuple(run.steps),
        )
        # `0 + first`, as in sum(), would otherwise make the first tensor's chain differ from the rest.
        if run.head is not None and (head := ops[run.head].signature) and head.op_def is run.signature.op_def:
            ops[run.head] = replace(ops[run.head], detached=True)
    return Program(program.views, ops)


def _is_step(op: Op) -> bool:
    return op.signature is not None and op.signature.accumulation is not None and op.operands[0] != op.operands[1]


def _find_runs(program: Program) -> list[_Run]:
    views = program.views
    reads = Counter(view for op in program.ops for view in op.inputs())
    sharers = Counter(segment for view in views for segment in view.segments)
    last_write = {view: index for index, op in enumerate(program.ops) for view in op.outputs()}

    def alone(view: int) -> bool:
        return all(sharers[segment] == 1 for segment in views[view].segments)

    def is_final(view: int, index: int) -> bool:
        return alone(view) and last_write.get(view, -1) < index

    runs: list[_Run] = []
    open_runs: dict[int, _Run] = {}  # by the view that holds the total so far
    writer: dict[int, int] = {}
    for index, op in enumerate(program.ops):
        touched = {view: open_runs.pop(view, None) for view in {*op.inputs(), *op.outputs()}}
        if _is_step(op):
            assert op.signature is not None
            (total,), (item,) = op.operands[:2]
            in_place = op.signature.destination is not None
            if not in_place and touched[item] and not touched[total]:
                total, item = item, total
            typed = views[item].dtype == op.signature.dtype
            if typed and is_final(item, index) and (alone(total) if in_place else is_final(total, index)):
                run = touched[total]
                vanishes = views[total].fresh is not None and not views[total].live and reads[total] == 1
                continues = run and run.signature is op.signature and program.ops[run.steps[0]].epoch == op.epoch
                if run is None or not continues or not (in_place or vanishes):
                    run = _Run(op.signature, total, writer.get(total), [], [])
                    runs.append(run)
                run.steps.append(index)
                run.items.append(item)
                open_runs[op.output] = run
        writer.update(dict.fromkeys(op.outputs(), index))
    return runs
