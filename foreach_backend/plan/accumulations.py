"""Turns a running total over the list into one op, so that its kernel does not grow with the list."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from ..policy import MIN_ACCUMULATION
from .program import Op, Program
from .signature import Signature


@dataclass
class _Run:
    signature: Signature
    start: int  # the place that holds the first total
    head: int | None  # the op that wrote it
    steps: list[int]
    items: list[int]


def fuse_folds(program: Program) -> Program:
    """Op indices are kept: a run's last op becomes the fold, and the others do nothing."""
    ops = list(program.ops)
    for run in _find_runs(program):
        if len(run.steps) < MIN_ACCUMULATION:
            continue
        last = ops[run.steps[-1]]
        for step in run.steps:
            ops[step] = Op(covers=())
        ops[run.steps[-1]] = replace(
            last,
            signature=run.signature.fold,
            operands=((run.start,), tuple(run.items)),
            after=tuple({plain for step in run.steps for plain in program.ops[step].after}),
            covers=tuple(run.steps),
        )
        # `0 + first`, as in sum(), would otherwise make the first tensor's chain differ from the rest.
        if run.head is not None and (head := ops[run.head].signature) and head.row is run.signature.row:
            ops[run.head] = replace(ops[run.head], detached=True)
    return Program(program.places, ops)


def _is_step(op: Op) -> bool:
    return op.signature is not None and op.signature.fold is not None and op.operands[0] != op.operands[1]


def _find_runs(program: Program) -> list[_Run]:
    places = program.places
    reads = Counter(place for op in program.ops for place in op.inputs())
    sharers = Counter(segment for place in places for segment in place.segments)
    last_write = {place: index for index, op in enumerate(program.ops) for place in op.outputs()}

    def alone(place: int) -> bool:
        return all(sharers[segment] == 1 for segment in places[place].segments)

    def settled(place: int, index: int) -> bool:
        return alone(place) and last_write.get(place, -1) < index

    runs: list[_Run] = []
    open_runs: dict[int, _Run] = {}  # by the place that holds the total so far
    writer: dict[int, int] = {}
    for index, op in enumerate(program.ops):
        touched = {place: open_runs.pop(place, None) for place in {*op.inputs(), *op.outputs()}}
        if _is_step(op):
            assert op.signature is not None
            (total,), (item,) = op.operands[:2]
            in_place = op.signature.destination is not None
            if not in_place and touched[item] and not touched[total]:
                total, item = item, total
            typed = places[item].dtype == op.signature.dtype
            if typed and settled(item, index) and (alone(total) if in_place else settled(total, index)):
                run = touched[total]
                vanishes = places[total].fresh is not None and not places[total].live and reads[total] == 1
                continues = run and run.signature is op.signature and program.ops[run.steps[0]].epoch == op.epoch
                if run is None or not continues or not (in_place or vanishes):
                    run = _Run(op.signature, total, writer.get(total), [], [])
                    runs.append(run)
                run.steps.append(index)
                run.items.append(item)
                open_runs[op.output] = run
        writer.update(dict.fromkeys(op.outputs(), index))
    return runs
