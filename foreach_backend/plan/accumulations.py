"""Cuts up a running total of arrays, so that its kernels do not grow with the list."""

from __future__ import annotations

from ..policy import ARRAYS_PER_PIECE, MIN_ARRAY_ACCUMULATION
from .dependencies import Links
from .program import Program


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
