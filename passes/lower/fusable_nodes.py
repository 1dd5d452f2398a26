"""Lowers the nodes that definitions in the op table cover."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ... import reasons
from ...errors import Unfusable
from ...ops import ShapeRule, StrideRule
from ...plan import Op
from ...plan.signature import Signature
from ...reasons import Reason
from .calls import Call, Previous
from .lowering import Fused, Lowering, Plain, Ref
from .memory import Anchor, Region, Window
from .typer import Typer, has_short_slices


class FusableNodes:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering, self.typer = lowering, Typer()

    def add(self, node: Node, calls: list[Call], foreach: bool) -> None:
        """Raises Unfusable, and adds nothing, if the whole node is to run plainly."""
        lowering = self.lowering
        if lowering.grad_enabled[-1] and any(x.example.requires_grad for x in lowering.refs_of(node.all_input_nodes)):
            lowering.wants_gradients |= not calls[0].op_def.shape.is_indexed
            raise Unfusable(reasons.NEEDS_GRAD)
        value = lowering.values.get(node)
        examples = list(value) if foreach and value else [value] * len(calls)
        verdicts: list[Signature | Reason] = []
        for call, example in zip(calls, examples):
            try:
                verdicts.append(self._signature(call, example))
            except Unfusable as refusal:
                if not foreach or refusal.refused:
                    raise
                verdicts.append(refusal.reason)
        if isinstance(verdicts[0], Reason) and not any(isinstance(verdict, Signature) for verdict in verdicts):
            raise Unfusable(verdicts[0])
        if any(isinstance(verdict, Signature) and verdict.even_list for verdict in verdicts):
            self._require_even_list(calls)
        results: list[Ref] = []
        for item, (call, example, verdict) in enumerate(zip(calls, examples, verdicts)):
            if isinstance(verdict, Signature):
                results.append(self._add_fused(call, verdict, example, results[-1:]))
            else:
                results.append(self._add_odd_item(node, item, call, example))
                lowering.count_unfused(node, verdict)
        lowering.refs[node] = results if foreach else results[-1:]
        if not foreach:
            lowering.needs[node] = results[-1].needs

    def _require_even_list(self, calls: list[Call]) -> None:
        tensors = [ref.example for call in calls for ref in self.lowering.refs_of(call.nodes)]
        if len({(x.dtype, x.device) for x in tensors}) > 1 or not all(Window.of(x).is_dense() for x in tensors):
            raise Unfusable(reasons.UNEVEN_LIST)

    def _signature(self, call: Call, result: Any) -> Signature:
        lowering, values = self.lowering, self.lowering.values
        if any(isinstance(values.get(node), (list, tuple)) for node in call.nodes):
            raise Unfusable(reasons.unsupported("it takes a list that the graph does not spell out"))
        operands = [result if x is Previous else map_arg(x, lambda node: values.get(node, ...)) for x in call.operands]
        signature = self.typer.signature(call, operands)
        expected = signature.dtype, signature.device
        if signature.destination is not None:
            written = lowering.refs[call.operands[signature.destination]][0].view
            others = [ref.view for ref in lowering.refs_of(call.nodes)]
            others = [at for at in others if at != written] if signature.shape is ShapeRule.BROADCAST else others[1:]
            if any(lowering.memory.may_overlap(other, written) for other in others):
                raise Unfusable(reasons.OVERLAPS_OPERAND)
        elif not (isinstance(result, torch.Tensor) and (result.dtype, result.device) == expected):
            raise Unfusable(reasons.AUTOCAST)
        return signature

    def _add_fused(self, call: Call, signature: Signature, example: Any, previous: list[Ref]) -> Ref:
        lowering = self.lowering
        operands = []
        after: set[int] = set()
        for operand in call.operands:
            nodes = [x for x in (operand if isinstance(operand, (list, tuple)) else [operand]) if isinstance(x, Node)]
            refs = previous if operand is Previous else lowering.refs_of(nodes)
            operands.append(tuple(ref.view for ref in refs))
            after.update(lowering.needs_of(nodes), *(lowering.needs_for(ref.view) for ref in refs))
        if signature.destination is None:
            sure = self._is_sure(signature, Window.of(example), [at for views in operands for at in views])
            result = lowering.add_result(example, Region(fused=True, sure=sure))
            if signature.shape.is_indexed:
                lowering.dimensions[result.view] = call.operands[1]
        else:
            result = lowering.refs[call.operands[signature.destination]][0]
        has_axes = signature.reduces or signature.shape is ShapeRule.SLICEWISE
        short = has_axes and has_short_slices(signature, lowering.holders[operands[0][0]].example)
        op = lowering.program.call(signature, tuple(operands), result.view, short)
        lowering.add_op(op, Fused(call, None if signature.destination is None else result.counter), after)
        return result

    def _is_sure(self, signature: Signature, result: Window, operands: list[int]) -> bool:
        """True where ATen's rules leave no doubt that the result has the fake one's strides."""
        memory = self.lowering.memory
        if signature.stride_rule is StrideRule.CONTIGUOUS:
            return result.is_contiguous()
        windows = [memory.windows[at] for at in operands if memory.windows[at].sizes]
        alike = all(window.order() == result.order() for window in windows)
        in_rows = result.is_contiguous() and all(window.without_repeats().is_contiguous() for window in windows)
        return (alike or in_rows) and all(map(memory.is_sure, operands))

    def _add_odd_item(self, node: Node, item: int, call: Call, example: Any) -> Ref:
        lowering, nodes = self.lowering, call.nodes
        needs = (len(lowering.program.ops),)
        fresh = lowering.add_ref(example, Anchor(Region(sure=False)), node, needs) if call.destination is None else None
        result = fresh or lowering.refs[call.operands[0]][0]
        reads = (lowering.grad_mode, *(ref.view for ref in lowering.refs_of(nodes)))
        lowering.add_op(Op(reads=reads, writes=(result.view,)), Plain(node, item, fresh), lowering.needs_of(nodes))
        return result
