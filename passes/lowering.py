"""Turns a graph into the planner's program, and remembers how to get back from one to the other."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ..errors import Unfusable
from ..plan import Op, Program
from ..report import Unfused
from ..signature import Signature
from . import effects, fx_private
from .calls import CASTS, Call, Previous, name_of, read_calls
from .effects import Effect
from .memory import Anchor, Memory, Region, View, anchor_inputs
from .typer import Typer

NEEDS_GRAD = "it needs gradients"


class NotStatic(Exception):
    """The graph's fake tensors do not describe its memory, so only eager mode can fuse it."""


@dataclass(eq=False)
class Ref:
    """A tensor of the graph."""

    example: torch.Tensor
    anchor: Anchor
    place: int
    node: Node | None = None  # that gives it; none for the result of a fused op, or for an item of a list
    needs: tuple[int, ...] = ()  # the plain ops that must run before it exists
    counter: Ref | None = None  # the tensor whose version a write to this one bumps


class Fused(NamedTuple):
    call: Call
    written: Ref | None


class Plain(NamedTuple):
    node: Node
    item: int | None = None  # of a foreach op whose other items are fused
    result: Ref | None = None


class Lowering:
    def __init__(self, module: GraphModule, example_inputs: Sequence[Any] | None) -> None:
        self.module, self.values = module, fx_private.example_values(module, example_inputs)
        self.grad_enabled_at_entry = torch.is_grad_enabled()
        self.has_barriers = False
        self.program = Program()
        self.origins: list[Fused | Plain] = []  # of each op
        self.inputs: dict[Node, Ref] = {}
        self.refs: dict[Node, list[Ref]] = {}  # the tensors in each node's value
        self.holders: dict[int, Ref] = {}  # by place: a tensor that a kernel can be handed
        self.replaced: dict[Node, Node] = {}  # nodes with the very value of an earlier one
        self.size_sources: dict[Node, Node] = {}  # size queries that can ask an input instead
        self.unfused: Counter[Unfused] = Counter()
        self.not_static: str | None = None
        try:
            _Walk(self).run()
        except NotStatic as reason:
            self.not_static = str(reason)
            self.program = Program()


class _Walk:
    def __init__(self, result: Lowering) -> None:
        self.result, self.values, self.refs, self.ops = result, result.values, result.refs, result.program.ops
        self.memory, self.typer = Memory(result.program.places), Typer()
        self.generator, self.grad_mode = self.memory.token(), self.memory.token()
        self.grad_modes = [result.grad_enabled_at_entry]
        self.needs: dict[Node, tuple[int, ...]] = {}
        self.barrier: int | None = None
        self.pure: dict[Hashable, Node] = {}
        self.writes: Counter[Region] = Counter()
        self.storages: dict[int, list[Anchor]] = {}
        self.input_of_size: dict[Hashable, Node] = {}

    def run(self) -> None:
        nodes = list(self.result.module.graph.nodes)
        if not all(fx_private.is_ordinary(x) for value in self.values.values() for x in fx_private.tensors_in(value)):
            raise NotStatic("the graph has sparse tensors or tensor subclasses")
        self._add_inputs([node for node in nodes if node.op in ("placeholder", "get_attr")])
        for node in nodes:
            if node.op.startswith("call_"):
                self._add(node)
        self.memory.finish(ref.place for ref in self._operand_refs(nodes[-1].all_input_nodes))

    def _add_inputs(self, nodes: list[Node]) -> None:
        if any(fx_private.tensors_in(v) and not isinstance(v, torch.Tensor) for v in map(self.values.get, nodes)):
            raise NotStatic("the graph takes a list of tensors as one input")
        nodes = [node for node in nodes if isinstance(self.values.get(node), torch.Tensor)]
        for node, anchor in zip(nodes, anchor_inputs([self.values[node] for node in nodes])):
            ref = self.result.inputs[node] = self._ref(self.values[node], anchor, node)
            self.refs[node] = [ref]
            self.storages.setdefault(fx_private.storage_id(ref.example), []).append(anchor)
            self.input_of_size.setdefault(View.of(ref.example).sizes, node)

    def _ref(self, example: torch.Tensor, anchor: Anchor, node: Node | None, needs: tuple[int, ...] = ()) -> Ref:
        ref = Ref(example, anchor, self.memory.place(anchor, example), node, needs)
        ref.counter = ref
        if node and example.dtype == self.memory.places[ref.place].dtype and not (example.is_conj() or example.is_neg()):
            self.result.holders.setdefault(ref.place, ref)
        return ref

    def _operand_refs(self, nodes: Iterable[Node]) -> list[Ref]:
        return [ref for node in nodes for ref in self.refs.get(node, ())]

    def _needs_of(self, nodes: Iterable[Node]) -> tuple[int, ...]:
        return tuple({index for node in nodes for index in self.needs.get(node, ())})

    def _append(self, op: Op, origin: Fused | Plain, after: Iterable[int]) -> int:
        op.after = (*after, *(() if self.barrier is None else (self.barrier,)))
        op.epoch = 0 if self.barrier is None else self.barrier + 1
        self.result.origins.append(origin)
        for place in op.outputs():
            self.memory.regions[place].written = True
            self.writes[self.memory.regions[place]] += 1
        return len(self.ops) - 1

    def _add(self, node: Node) -> None:
        name = name_of(node)
        if effects.reshapes(node, name):
            raise NotStatic(f"the graph calls {name or node.name}")
        operands = self._operand_refs(node.all_input_nodes)
        first = node.args[0] if node.args else None
        if node.target is operator.getitem and isinstance(self.values.get(first), (list, tuple)):  # type: ignore[arg-type]
            return self._add_item(node, operands)
        value = self.values.get(node)
        if name in CASTS and operands and isinstance(value, torch.Tensor) and value is operands[0].example:
            return self._replace(node, node.all_input_nodes[0])
        reason = "it has no fused form"
        if name and operands and not self._is_view(node, name, operands):
            try:
                return self._add_calls(node, *read_calls(node, name, self.values))
            except Unfusable as error:
                reason = str(error)
        self._add_plain(node, name, operands, reason)

    def _replace(self, node: Node, earlier: Node) -> None:
        self.result.replaced[node] = self.result.replaced.get(earlier, earlier)
        self.refs[node], self.needs[node] = self.refs.get(earlier, []), self.needs.get(earlier, ())

    def _is_view(self, node: Node, name: str | None, operands: list[Ref]) -> bool:
        results = fx_private.tensors_in(self.values.get(node))
        if not (results and operands):
            return False
        aliases = all(fx_private.storage_id(x) == fx_private.storage_id(operands[0].example) for x in results)
        return aliases and effects.effect_of(node, name, True) is Effect.READS

    def _add_item(self, node: Node, items: list[Ref]) -> None:
        source, index = node.args
        assert isinstance(source, Node)
        chosen = isinstance(index, int) and isinstance(self.values[source][index], torch.Tensor)
        if chosen and source not in self.needs:  # an item of a fused foreach op
            self.refs[node], self.needs[node] = [items[index]], items[index].needs  # type: ignore[call-overload]
            return
        self.ops.append(Op(reads=() if source in self.needs else tuple(ref.place for ref in items)))
        after = self._needs_of(node.all_input_nodes) + (() if source in self.needs else tuple(i for ref in items for i in ref.needs))
        self._add_results(node, items, self._append(self.ops[-1], Plain(node), after))

    def _add_calls(self, node: Node, calls: list[Call], foreach: bool) -> None:
        if self.grad_modes[-1] and any(ref.example.requires_grad for ref in self._operand_refs(node.all_input_nodes)):
            raise Unfusable(NEEDS_GRAD)
        value = self.values.get(node)
        examples = list(value) if foreach and value else [value] * len(calls)
        verdicts: list[Signature | Unfusable] = []
        for call, example in zip(calls, examples):
            try:
                verdicts.append(self._signature(call, example))
            except Unfusable as reason:
                if not foreach or reason.refused:
                    raise
                verdicts.append(reason)
        if not any(isinstance(verdict, Signature) for verdict in verdicts):
            raise Unfusable(str(verdicts[0]))
        results: list[Ref] = []
        for item, (call, example, verdict) in enumerate(zip(calls, examples, verdicts)):
            if isinstance(verdict, Signature):
                results.append(self._add_fused(call, verdict, example, results[-1] if results else None))
            else:
                results.append(self._add_odd_item(node, item, call, example, str(verdict)))
        self.refs[node] = results if foreach else results[-1:]
        if not foreach:
            self.needs[node] = results[-1].needs

    def _signature(self, call: Call, result: Any) -> Signature:
        operands = [result if x is Previous else map_arg(x, lambda node: self.values.get(node, ...)) for x in call.operands]
        if any(isinstance(x, Node) and isinstance(self.values.get(x), (list, tuple)) for x in call.operands):
            raise Unfusable("it takes a list that the graph does not spell out")
        signature = self.typer.signature(call, operands)
        refs = [ref for x in call.operands if isinstance(x, Node) for ref in self.refs.get(x, ())]
        if signature.destination is None:
            if not isinstance(result, torch.Tensor) or (result.dtype, result.device) != (signature.dtype, signature.device):
                raise Unfusable("autocast or another mode changes its dtype")
        else:
            written = self.refs[call.operands[signature.destination]][0].place
            if any(ref.place != written and self.memory.may_overlap(ref.place, written) for ref in refs):
                raise Unfusable("the written tensor overlaps an operand")
        return signature

    def _add_fused(self, call: Call, signature: Signature, example: Any, previous: Ref | None) -> Ref:
        operands, after = [], set()
        for operand in call.operands:
            nodes = [x for x in (operand if isinstance(operand, (list, tuple)) else [operand]) if isinstance(x, Node)]
            refs = [previous] if operand is Previous and previous else self._operand_refs(nodes)
            operands.append(tuple(ref.place for ref in refs))
            after.update(self._needs_of(nodes), *(self.result.holders[ref.place].needs for ref in refs))
        if signature.destination is None:
            result = self._ref(example, Anchor(Region(fused=True)), None)
            self.result.holders[result.place] = result
            self.storages[fx_private.storage_id(example)] = [result.anchor]
        else:
            result = self.refs[call.operands[signature.destination]][0]
        op = self.result.program.add_call(signature, tuple(operands), result.place)
        self._append(op, Fused(call, None if signature.destination is None else result.counter), after)
        return result

    def _add_odd_item(self, node: Node, item: int, call: Call, example: Any, reason: str) -> Ref:
        nodes = [operand for operand in call.operands if isinstance(operand, Node)]
        fresh = None if call.destination is not None else self._ref(example, Anchor(Region()), node, (len(self.ops),))
        result = fresh or self.refs[call.operands[0]][0]
        reads = (self.grad_mode, *(ref.place for ref in self._operand_refs(nodes)))
        self.ops.append(Op(reads=reads, writes=(result.place,)))
        self._append(self.ops[-1], Plain(node, item, fresh), self._needs_of(nodes))
        self._count(node, reason)
        return result

    def _add_plain(self, node: Node, name: str | None, operands: list[Ref], reason: str) -> None:
        name = str(node.args[1]) if node.target is getattr else name
        effect = effects.effect_of(node, name, bool(operands))
        nodes = node.all_input_nodes
        if name in effects.SIZE_QUERIES and operands and (source := self.input_of_size.get(View.of(operands[0].example).sizes)):
            self.result.size_sources[node] = source
            nodes, operands = nodes[1:], []
        if self._is_repeat(node, name, effect, operands):
            return
        after = {*self._needs_of(nodes), *(index for ref in operands for index in ref.needs)}
        view = self._is_view(node, name, operands)
        if view and self._add_alias(node, name, operands, tuple(after)):
            return
        # A view needs its base to exist, and no more. Only an input's strides are sure to make `reshape` a view.
        if effect is Effect.METADATA or (view and self._is_input(operands[0])):
            reads = [ref.place for ref in operands if ref.anchor.region.fused]
            reads += [ref.place for ref in operands[1:] if view]
        else:
            reads = [ref.place for ref in operands]
        op = Op(reads=(*reads, *(() if effect is Effect.NONE else (self.grad_mode,))))
        writes = [ref.place for ref in operands if effect in (Effect.WRITES, Effect.BARRIER)]
        writes += [self.generator] * effects.is_random(node, name) + [self.grad_mode] * (effect is Effect.GRAD_MODE)
        self.ops.append(op)
        op.writes = (*writes, *self._add_results(node, operands, len(self.ops) - 1))
        if effect is Effect.BARRIER:
            after.update(range(self.barrier or 0, len(self.ops) - 1))
        index = self._append(op, Plain(node), after)
        if effect is Effect.BARRIER:
            self.barrier, self.result.has_barriers = index, True
            self.pure.clear()
        self._follow_grad_mode(node)
        computes = self.refs[node] or (operands and effect in (Effect.WRITES, Effect.BARRIER))
        if computes and not view and effects.is_computation(name):
            self._count(node, reason, len(node.args[0]) if name and name.startswith("_foreach_") and isinstance(node.args[0], (list, tuple)) else 1)

    def _is_input(self, ref: Ref) -> bool:
        first = self.result.holders.get(ref.anchor.region.places[0])
        return first is not None and first.node in self.result.inputs

    def _is_repeat(self, node: Node, name: str | None, effect: Effect, operands: list[Ref]) -> bool:
        """Dynamo repeats the arithmetic on a changing float, and the `item` that reads it, in every iteration."""
        if effect is not Effect.NONE and name != "item":
            return False
        spelled = map_arg((node.args, node.kwargs), lambda arg: self.result.replaced.get(arg, arg))
        key = node.target, repr(spelled), *(self.writes[ref.anchor.region] for ref in operands)
        earlier = self.pure.setdefault(key, node)
        if earlier is not node:
            self._replace(node, earlier)
        return earlier is not node

    def _add_alias(self, node: Node, name: str | None, operands: list[Ref], needs: tuple[int, ...]) -> bool:
        """A view of a place that some tensor holds already is made only if PyTorch or the caller is to see it."""
        example, base = self.values[node], operands[0]
        if not isinstance(example, torch.Tensor) or example.requires_grad or len(operands) > 1:
            return False
        place = self.memory.place(base.anchor, example)
        if place not in self.result.holders:
            return False
        own_counter = node.target is fx_private.GET_DATA or name == "data"
        self.refs[node] = [Ref(example, base.anchor, place, node, needs, None if own_counter else base.counter)]
        self.needs[node] = needs
        return True

    def _add_results(self, node: Node, operands: list[Ref], index: int) -> list[int]:
        """Returns the places that the node allocates."""
        value = self.values.get(node)
        if node.users and node not in self.values and node.op != "call_function":
            raise NotStatic(f"the type of {node.name} is not known")
        fresh, self.refs[node], self.needs[node] = [], [], (index,)
        by_identity = {id(ref.example): ref.anchor for ref in operands}
        by_storage = {fx_private.storage_id(ref.example): ref.anchor for ref in reversed(operands)}
        for example in fx_private.tensors_in(value):
            storage = fx_private.storage_id(example)
            anchor = by_identity.get(id(example)) or by_storage.get(storage)
            if anchor is None:
                known = self.storages.setdefault(storage, [Anchor(Region())])
                if len(set(known)) > 1:
                    raise NotStatic(f"{node.name} returns a view of several inputs")
                anchor = known[0]
                fresh.append(self.memory.place(anchor, example))
            self.refs[node].append(self._ref(example, anchor, node if example is value else None, (index,)))
        return fresh

    def _follow_grad_mode(self, node: Node) -> None:
        if node.target is fx_private.SET_GRAD_ENABLED:
            self.grad_modes[-1] = node.args[0] is not False
        elif node.target is fx_private.ENTER_INFERENCE_MODE:
            self.grad_modes.append(node.args[0] is not True)
        elif node.target is fx_private.EXIT_INFERENCE_MODE:
            self.grad_modes = self.grad_modes[:-1] or [True]

    def _count(self, node: Node, reason: str, times: int = 1) -> None:
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        file, line = frames[-1] if frames else ("", 0)
        op = name_of(node) or getattr(node.target, "__name__", str(node.target))
        self.result.unfused[Unfused(op, reason, file, int(line))] += times
