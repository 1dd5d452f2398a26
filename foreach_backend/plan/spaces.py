"""Finds the axes that each op needs, and the ops that work on one result of a slice at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from networkx.utils import UnionFind

from ..ops import ShapeRule
from .program import Op, Program, Space, View


def assign_spaces(program: Program) -> Program:
    views = program.views
    ops = [replace(op, space=space) if (space := _own_space(op, views)) else op for op in program.ops]
    reductions = [op for op in ops if op.space and op.space.reduced]
    if not reductions:
        return Program(views, ops)

    written = {op.output for op in ops if op.signature is not None}
    families = UnionFind()
    for op in filter(_is_array_work, ops):
        families.union(op.output, *(at for at in op.inputs() if at in written and views[at].domain == op.domain))
    looped = {families[op.operands[0][0]] for op in reductions}
    looped |= {families[op.output] for op in reductions if not op.reduces_into(op.output)}
    spaces = {families[op.output]: op.space for op in reversed(reductions) if families[op.output] not in looped}
    return Program(views, list(_with_per_slice_ops(ops, views, lambda op: spaces.get(families[op.output]))))


def _with_per_slice_ops(ops: list[Op], views: list[View], space_for: Callable[[Op], Space | None]) -> Iterator[Op]:
    """An op that waits for a reduction and then for an ordinary loop cannot join that reduction's kernel.

    So it stays an ordinary loop too. That matters for a matrix of one row, which has the shape of its column totals.
    """

    def memories(found: Iterable[int]) -> set[int]:
        return {at if (alias := views[at].alias) is None else alias for at in found}

    derived: set[int] = set()  # the memories that depend on a reduction along axes
    late: set[int] = set()  # those of them that an ordinary loop has written since the last such reduction
    for op in ops:
        inputs, outputs = memories(op.inputs()), memories(op.outputs())
        reduces = bool(op.space and op.space.reduced)
        if reduces:
            late.clear()
        if reduces or inputs & derived:
            derived |= outputs
        if _is_array_work(op) and op.space is None:
            if (space := space_for(op)) and not inputs & late and _is_flat(op, views):
                op = replace(op, space=space, per_slice=True)
            else:
                late |= outputs & derived
        yield op


def _is_flat(op: Op, views: list[View]) -> bool:
    arrays = [views[at] for at in (*op.inputs(), op.output) if not views[at].scalar]
    return all(view.domain == op.domain and view.arrangement.contiguous for view in arrays)


def _is_array_work(op: Op) -> bool:
    return op.is_elementwise and not op.scalar


def _own_space(op: Op, views: list[View]) -> Space | None:
    signature = op.signature
    if signature is None or (signature.shape is ShapeRule.BROADCAST and not signature.is_random):
        return None
    if not (signature.reduces or signature.shape is ShapeRule.SLICEWISE) or views[op.output].scalar:
        return Space()
    (source,) = op.operands[0]
    ones = views[source].arrangement.ones
    dims = signature.reduced_dims(len(ones))
    return Space(op.domain, tuple(dim in dims for dim in range(len(ones))), ones, op.short)


def space_of(ops: list[Op], members: Iterable[int]) -> Space | None:
    """That of the first op that has one or, if that is crossing, the one that it crosses."""
    spaces = [space for index in members if (space := ops[index].space)]
    return next((space for space in spaces if space.is_crossed_by(spaces[0])), spaces[0]) if spaces else None


def are_crossing(program: Program, members: Iterable[int]) -> bool:
    """True if the ops reduce the slices and the columns of the same elements, and one pass over those can do it all."""
    ops = [program.ops[index] for index in members]
    slices = space_of(ops, range(len(ops)))
    reductions = [op for op in ops if op.space and not op.per_slice]
    if slices is None or len({op.space[:2] for op in reductions if op.space}) != 2:
        return False
    if not all(op.reduces_into(op.output) for op in reductions):
        return False
    if not all(op.space is None or slices.fits(op.space) or slices.is_crossed_by(op.space) for op in ops):
        return False
    results = {op.output for op in ops if op.space}
    spreads = any(not results.isdisjoint(op.inputs()) for op in ops if not op.per_slice)
    return not spreads and all(program.views[op.operands[0][0]].arrangement.contiguous for op in reductions)
