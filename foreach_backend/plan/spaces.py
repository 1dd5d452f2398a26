"""Finds the axes that each op needs, and the ops that work on one result of a row at a time."""

from __future__ import annotations

from dataclasses import replace

from networkx.utils import UnionFind

from ..ops import ShapeRule
from .program import Op, Place, Program, Space

# A longer row would fall out of the cache between two passes, and is too much work for one block of a GPU.
SHORT_ROW = 1 << 15


def assign_spaces(program: Program) -> Program:
    places = program.places
    ops = [replace(op, space=space) if (space := _own_space(op, places)) else op for op in program.ops]
    reductions = [op for op in ops if op.space and op.space.reduced]
    if not reductions:
        return Program(places, ops)

    written = {op.output for op in ops if op.signature is not None}
    families = UnionFind()
    for op in filter(_is_array_work, ops):
        families.union(op.output, *(at for at in op.inputs() if at in written and places[at].domain == op.domain))
    looped = {families[op.operands[0][0]] for op in reductions}
    spaces = {families[op.output]: op.space for op in reversed(reductions) if families[op.output] not in looped}
    for index, op in enumerate(ops):
        if _is_array_work(op) and op.space is None and (space := spaces.get(families[op.output])):
            arrays = [places[at] for at in (*op.inputs(), op.output) if not places[at].scalar]
            if all(place.domain == op.domain and place.arrangement.contiguous for place in arrays):
                ops[index] = replace(op, space=space, per_row=True)
    return Program(places, ops)


def _is_array_work(op: Op) -> bool:
    return op.is_elementwise and not op.scalar


def _own_space(op: Op, places: list[Place]) -> Space | None:
    signature = op.signature
    if signature is None or (signature.shape is ShapeRule.BROADCAST and not signature.draws):
        return None
    if not signature.reduces or places[op.output].scalar:
        return Space()
    (source,) = op.operands[0]
    ones = places[source].arrangement.ones
    dims = {dim % len(ones) for dim in signature.dims} or range(len(ones))
    return Space(op.domain, tuple(dim in dims for dim in range(len(ones))), ones, op.short)
