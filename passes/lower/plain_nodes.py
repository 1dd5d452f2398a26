"""Lowers the nodes that PyTorch or Python runs, and drops those that need not run at all."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ...compat import aten, fx
from ...ops.effects import SIZE_QUERIES, is_computation
from ...plan import Op
from ...reasons import Reason
from . import effects
from .effects import Effect
from .lowering import Lowering, NotStatic, Plain, Ref
from .memory import Anchor, Region, Window, surely_contiguous

_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "_unsafe_view")
_LIKE_ANOTHER = ("view_as", "reshape_as", "expand_as")


def _is_fixed(ref: Ref) -> bool:
    return all(isinstance(size, int) for size in ref.example.shape)


class PlainNodes:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self.generator = lowering.memory.token()
        self.contiguous = surely_contiguous(lowering.module, lowering.values)
        self.computed: dict[Hashable, Node] = {}
        self.input_regions = {ref.anchor.region for ref in lowering.inputs.values()}
        self.input_of_size = {Window.of(ref.example).sizes: node for node, ref in lowering.inputs.items()}

    def may_alias(self, node: Node, name: str | None, operand: Ref) -> bool:
        sure = self.lowering.memory.is_sure(operand.view) or operand.anchor.region in self.input_regions
        return effects.may_return_its_operand(node, name, sure) or self._has_unsure_strides(node, name, operand)

    def _has_unsure_strides(self, node: Node, name: str | None, operand: Ref) -> bool:
        """ATen works out the stride of a size-1 dimension afresh, where a fake view may keep an unusual one."""
        result = self.lowering.values.get(node)
        if name not in _RESHAPES or not isinstance(result, torch.Tensor):
            return False
        if 1 not in (window := Window.of(result)).sizes:
            return False
        memory, region = self.lowering.memory, operand.anchor.region
        # A fake result may have the usual strides where the real one inherits unusual ones.
        if memory.has_unusual_ones and region.fused and memory.windows[region.views[0]].sizes == window.sizes:
            return True
        return not (window.is_canonical() and Window.of(operand.example).is_canonical())

    def is_view(self, node: Node, name: str | None, operands: list[Ref]) -> bool:
        storages = set(map(aten.storage_key, fx.tensors_in(self.lowering.values.get(node))))
        aliases = bool(operands) and storages == {aten.storage_key(operands[0].example)}
        return aliases and effects.effect_of(node, name, True) is Effect.READS

    def add_item(self, node: Node, items: list[Ref]) -> None:
        """Of a list or a tuple."""
        lowering, (source, *others), index = self.lowering, node.all_input_nodes, node.args[1]
        from_fused_op = source not in lowering.needs and items
        if from_fused_op and isinstance(index, int):
            lowering.refs[node], lowering.needs[node] = [items[index]], items[index].needs
            return
        after = lowering.needs_of([source, *others]).union(*(ref.needs for ref in items if from_fused_op))
        self._add_results(node, items)
        lowering.add_op(Op(reads=tuple(ref.view for ref in items if from_fused_op)), Plain(node), after)

    def add(self, node: Node, name: str | None, operands: list[Ref], reason: Reason) -> None:
        lowering, inputs = self.lowering, node.all_input_nodes
        name = str(node.args[1]) if node.target is getattr else name
        effect = effects.effect_of(node, name, bool(operands))
        source = name in SIZE_QUERIES and operands and self.input_of_size.get(Window.of(operands[0].example).sizes)
        if isinstance(source, Node):
            lowering.size_sources[node] = source
            inputs, operands = inputs[1:], []
        if name in _LIKE_ANOTHER and len(operands) == 2 and node.op == "call_method" and _is_fixed(operands[1]):
            lowering.constant_views.add(node)
            inputs, operands = inputs[:1], operands[:1]
        after = lowering.needs_of(inputs).union(*(ref.needs for ref in operands))
        unsure = bool(operands) and self.may_alias(node, name, operands[0])
        is_view = not unsure and self.is_view(node, name, operands)
        if self._add_repeat(node, name, effect, operands) or (is_view and self._add_alias(node, name, operands, after)):
            return

        # A view needs its base to exist, and no more. Any other operand may be read as a number.
        subject = operands[0] if operands and node.args and node.args[0] is inputs[0] else None
        if subject and is_view:
            untouched = subject.anchor.region in self.input_regions
        else:
            untouched = effect is Effect.METADATA and name not in ("zeros", "ones", "empty", "full", "scalar_tensor")
        reads = [ref.view for ref in operands if not (untouched and ref is subject) or ref.anchor.region.fused]
        reads += [lowering.grad_mode] * (effect is not Effect.NONE)
        mutates = effect in (Effect.WRITES, Effect.BARRIER)
        writes = [ref.view for ref in operands if mutates] + self._add_results(node, operands, unsure)
        writes += [self.generator] * effects.is_random(node, name) + [lowering.grad_mode] * (effect is Effect.GRAD_MODE)
        index = len(lowering.program.ops)
        if effect is Effect.BARRIER:
            after.update(range(lowering.barrier or 0, index))
        lowering.add_op(Op(reads=tuple(reads), writes=tuple(writes)), Plain(node), after)
        if effect is Effect.BARRIER:
            lowering.barrier = index
            self.computed.clear()
        self._follow_grad_mode(node)
        if (lowering.refs[node] or (operands and mutates)) and not is_view and is_computation(name):
            items = node.args[0] if name and name.startswith("_foreach_") and node.args else None
            lowering.count_unfused(node, reason, len(items) if isinstance(items, (list, tuple)) else 1)

    def _add_repeat(self, node: Node, name: str | None, effect: Effect, operands: list[Ref]) -> bool:
        """Dynamo repeats the arithmetic on a changing float, and the `item` that reads it, in every iteration."""
        if effect is not Effect.NONE and name != "item":
            return False
        lowering = self.lowering
        spelled = map_arg((node.args, node.kwargs), lambda arg: lowering.replaced.get(arg, arg))
        key = node.target, repr(spelled), *(lowering.writes[ref.anchor.region] for ref in operands)
        earlier = self.computed.setdefault(key, node)
        if earlier is not node:
            lowering.replace(node, earlier)
        return earlier is not node

    def _add_alias(self, node: Node, name: str | None, operands: list[Ref], needs: set[int]) -> bool:
        """A view that some tensor holds already, or one of a whole temporary, is made only if it is seen."""
        lowering, base = self.lowering, operands[0]
        example = lowering.values[node]
        if not isinstance(example, torch.Tensor) or example.requires_grad or len(operands) > 1:
            return False
        view = lowering.memory.view(base.anchor, example)
        of_temporary = base.anchor.region.fused and lowering.memory.alias_of(view) == base.anchor.region.views[0]
        is_held = view in lowering.holders and (view == base.view or base.anchor.region in self.input_regions)
        is_plain = example.dtype == lowering.program.views[view].dtype and not (example.is_conj() or example.is_neg())
        if not (is_held or (of_temporary and (is_plain or view in lowering.holders))):
            return False
        own_counter = node.target is fx.GET_DATA or name == "data"
        ref = Ref(example, base.anchor, view, node, tuple(needs), None if own_counter else base.counter)
        lowering.needs[node], lowering.refs[node] = ref.needs, [ref]
        lowering.hold(ref)
        return True

    def _add_results(self, node: Node, operands: list[Ref], may_alias: bool = False) -> list[int]:
        """For the op that is added next. Returns the views that the node allocates."""
        lowering = self.lowering
        value, needs = lowering.values.get(node), (len(lowering.program.ops),)
        if node.users and node not in lowering.values and node.op != "call_function":
            raise NotStatic(f"the type of {node.name} is not known")
        fresh, lowering.refs[node], lowering.needs[node] = [], [], needs
        by_identity = {id(ref.example): ref.anchor for ref in operands}
        by_storage = {aten.storage_key(ref.example): ref.anchor for ref in reversed(operands)}
        for example in fx.tensors_in(value):
            storage = aten.storage_key(example)
            anchor = by_identity.get(id(example)) or by_storage.get(storage)
            if may_alias:
                anchor = Anchor(operands[0].anchor.region, ~needs[0])
                anchor.region.exact = False
            elif anchor is None:
                own = Anchor(Region(sure=node in self.contiguous))
                anchor, *others = set(lowering.storages.setdefault(storage, [own]))
                if others:
                    raise NotStatic(f"{node.name} returns a view of several inputs")
                fresh.append(lowering.memory.view(anchor, example))
            lowering.refs[node].append(lowering.add_ref(example, anchor, node if example is value else None, needs))
        return fresh

    def _follow_grad_mode(self, node: Node) -> None:
        enabled = self.lowering.grad_enabled
        if node.target is fx.SET_GRAD_ENABLED:
            enabled[-1] = node.args[0] is not False
        elif node.target is fx.ENTER_INFERENCE_MODE:
            enabled.append(node.args[0] is not True)
        elif node.target is fx.EXIT_INFERENCE_MODE:
            enabled[:] = enabled[:-1] or [True]
