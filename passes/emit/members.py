"""Describes one stage to the runtime: the argument or new tensor behind each operand, and its sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...ir.body import Map
from ...ops import ShapeRule
from ...ops.context import Kind
from ...plan import Op, Stage
from ...plan.executable import Binding
from ..lower.lowering import Lowering, Ref
from .fused_call import Derivation, Member, Number


def _fixed(sizes: Any, strides: Any = None) -> Derivation:
    return Derivation([(None, size) for size in sizes], strides)


class MemberWriter:
    """`argument` gives a tensor's position among the call's arguments, and `exists` says if it has been made."""

    def __init__(
        self, lowering: Lowering, stage: Stage, argument: Callable[[Ref], int], exists: Callable[[Ref], bool]
    ) -> None:
        self.lowering, self.stage, self.argument, self.exists = lowering, stage, argument, exists
        self.creators = {op.output: op for op in stage.spliced if op.creates}
        self.derivations: list[Derivation] = []
        self.derived: dict[tuple[int, bool], int] = {}
        self.results: list[Ref] = []

    def member(self, numbers: list[Number]) -> Member:
        stage = self.stage
        operands = [self._binding(at) for at in range(len(stage.operands))]
        slices = stage.slices and stage.slices._replace(like=self._geometry(stage.slices.like, by_constants=True))
        return Member(operands, slices, self.derivations, numbers)

    def _binding(self, at: int) -> Binding:
        assert self.stage.body is not None
        sources, holders, stored = self.stage.operands[at], self.lowering.holders, self.stage.stores[at]
        if not self.stage.uses(at):
            return Binding((), stored)
        memory, like = sources[0]
        geometry = None if like is None else self._geometry(like, by_constants=True)
        if self.stage.body.operands[at].map is Map.POSITION:
            return Binding((), False, self._geometry(memory) if geometry is None else geometry)
        if stored and not self.exists(holders[memory]):
            self.results.append(holders[memory])
            return Binding((self._geometry(memory),), stored, geometry)
        return Binding(tuple(self.argument(holders[source.memory]) for source in sources), stored, geometry)

    def _geometry(self, view: int, by_constants: bool = False) -> int:
        """A view of the runtime's with these sizes and strides. A new tensor's follow ATen's rules to the letter."""
        window, facts = self.lowering.memory.windows[view], self.lowering.program.views[view]
        is_lazy = facts.fresh is not None and facts.alias not in (None, view)
        fixed = is_lazy or (by_constants and window.byte_range() is not None)
        if not fixed and view not in self.creators:
            return self.argument(self.lowering.holders[view])
        if (view, fixed) not in self.derived:
            derivation = _fixed(window.sizes, window.strides) if fixed else self._derive(self.creators[view])
            self.derived[view, fixed] = ~len(self.derivations)
            self.derivations.append(derivation)
        return self.derived[view, fixed]

    def _derive(self, op: Op) -> Derivation:
        signature = op.signature
        assert signature is not None
        if signature.shape is ShapeRule.STACK:
            return _fixed([len(op.operands[0])])
        if signature.is_random:
            return _fixed(self.lowering.memory.windows[op.output].sizes)
        if self.lowering.program.views[op.output].scalar or signature.args[-1].kind is Kind.LIST:
            return Derivation([])
        operands = tuple(self._geometry(views[0]) if views else None for views in op.operands)
        if signature.shape is ShapeRule.BROADCAST:
            return Derivation(None, None, signature.stride_rule, operands, signature.stride_inputs)
        tensors = [operand for operand in operands if operand is not None]
        rank = len(self.lowering.memory.windows[op.operands[0][0]].sizes)
        if signature.shape is ShapeRule.SLICEWISE:
            return Derivation([(tensors[0], dim) for dim in range(rank)])
        if signature.shape is ShapeRule.GATHER:
            return Derivation([(tensors[1], dim) for dim in range(rank)])
        if signature.shape is ShapeRule.SELECT:
            chosen = self.lowering.dimensions[op.output] % rank
            return Derivation([(tensors[1], 0) if dim == chosen else (tensors[0], dim) for dim in range(rank)])
        gone = signature.reduced_dims(rank)
        dims = (dim for dim in range(rank) if signature.keepdim or dim not in gone)
        return Derivation([(None, 1) if dim in gone else (tensors[0], dim) for dim in dims])
