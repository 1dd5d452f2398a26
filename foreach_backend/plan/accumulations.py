"""Keeps the kernels of a running total from growing with the list. 0-dim items become one op, and arrays are cut up."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from ..policy import ARRAYS_PER_PIECE, MIN_ACCUMULATION, MIN_ARRAY_ACCUMULATION
from .dependencies import Links
from .program import Op, Program
from .signature import Signature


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


def cut_array_accumulations(program: Program, links: list[Links]) -> None:
    """Cuts each long run of `total = op(total, another array)` into full pieces, and then single steps.

    The last step is always a single one, since it shares its kernel with what follows.
    """
    ops = program.ops
    runs: dict[int, list[int]] = {}  # by the latest step
    for index, op in enumerate(ops):
        if not op.is_elementwise or op.scalar:
            continue
        arrays = {view for view in op.inputs() if not program.views[view].scalar}
        sources = (links[index].sources[view] for view in sorted(arrays))
        previous = next((at for at in sources if at in runs and ops[at].signature is op.signature), None)
        goes_on = previous is not None and arrays - {ops[previous].output, *ops[previous].inputs()}
        runs[index] = runs.pop(previous) if goes_on and previous is not None else []
        runs[index].append(index)
    for run in runs.values():
        in_pieces = (len(run) - 1) // ARRAYS_PER_PIECE * ARRAYS_PER_PIECE
        for at in range(1, len(run)) if len(run) >= MIN_ARRAY_ACCUMULATION else ():
            if at % ARRAYS_PER_PIECE == 0 or at > in_pieces:
                links[run[at]].waits[run[at - 1]] = False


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
