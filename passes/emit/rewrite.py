"""Writes the new graph: the plain nodes as they were, and one node for each group."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ...backends import random_ops
from ...backends.kernels import name_of
from ...plan import Stage
from ...plan.groups import Group
from ..lower.lowering import Fused, Lowering, Plain, Product, Ref
from ..lower.memory import Anchor, Region, Window
from ..partition.waves import Demand, schedule
from .admission import Admission, Assumption, admit
from .fused_call import FusedCall, Number, ProductCalls, launch, multiply
from .members import MemberWriter


def rewrite(lowering: Lowering) -> GraphModule:
    return _Rewrite(lowering).run(*schedule(lowering))


class _Rewrite:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self.copies: dict[Node, Node] = {}
        self.tensors: dict[Ref, Node] = {}
        self.early_writes: Counter[Ref] = Counter()  # to temporaries that do not exist yet

    def run(self, groups: list[Group[None]], demand: Demand | None) -> GraphModule:
        lowering, module = self.lowering, self.lowering.module
        nodes = list(module.graph.nodes)
        placeholders, attributes = ([node for node in nodes if node.op == op] for op in ("placeholder", "get_attr"))
        for node in (*placeholders, *attributes):
            self._copy(node)
        inputs = [*placeholders, *(node for node in attributes if node in lowering.inputs)]
        assumptions = list(_assumptions(lowering, inputs))
        admission = Admission(
            lowering.original.forward, len(placeholders), assumptions, [], lowering.unfused, lowering.not_static, demand
        )
        admission.drawn_on = {node.args[1] for node in nodes if node.target is random_ops.reserve}
        check = self.graph.call_function(admit, (self._attach("admission", admission), *map(self.copies.get, inputs)))
        for node in nodes if lowering.not_static else ():
            if node.op.startswith("call_"):
                self._copy(node)
        for group in groups:
            if group.body:
                admission.calls.append(self._fuse(group))
            elif group.members[0][1].opaque:
                admission.products.append(self._multiply(group))
            else:
                self._emit_plain(group.members[0][1])
        self._copy(nodes[-1])
        self.graph.on_generate_code(lambda _: lambda lines: _catch_bypass(lines, check.name))
        return GraphModule(self.attributes, self.graph, "FusedGraph")

    def _attach(self, name: str, value: object) -> Node:
        name = f"{name}_{len(self.attributes)}"
        self.attributes[name] = value
        return self.graph.get_attr(name)

    def _copy(self, node: Node) -> Node:
        if node.op in ("get_attr", "call_module"):
            self.attributes[str(node.target)] = operator.attrgetter(str(node.target))(self.lowering.module)
        if node in self.lowering.constant_views:
            arguments = self._value(node.all_input_nodes[0]), tuple(self.lowering.values[node].shape)
            self.copies[node] = self.graph.call_method(str(node.target).removesuffix("_as"), arguments)
            return self.copies[node]
        source = self.lowering.size_sources.get(node)
        self.copies[node] = self.graph.node_copy(
            node, lambda x: self._value(source if source and x is node.args[0] else x)
        )
        return self.copies[node]

    def _value(self, node: Node) -> Any:
        node = self.lowering.replaced.get(node, node)
        if node in self.copies:
            return self.copies[node]
        refs, is_tensor = self.lowering.refs[node], isinstance(self.lowering.values.get(node), torch.Tensor)
        return self._tensor(refs[0]) if is_tensor else list(map(self._tensor, refs))

    def _tensor(self, ref: Ref) -> Node:
        if ref not in self.tensors:
            assert ref.node is not None, "a result is used before it is stored"
            self.tensors[ref] = self.copies.get(ref.node) or self._copy(ref.node)
        return self.tensors[ref]

    def _exists(self, ref: Ref) -> bool:
        return ref.node is not None or ref in self.tensors

    def _emit_plain(self, stage: Stage) -> None:
        origin = self.lowering.origins[stage.ops[0]]
        assert isinstance(origin, Plain)
        node, item, result = origin
        if item is None:
            self._copy(node)
            return

        def single(arg: Any) -> Any:
            return map_arg([arg[item]] if isinstance(arg, (list, tuple)) else arg, self._value)

        kwargs = {name: single(arg) for name, arg in node.kwargs.items()}
        call = self.graph.create_node(node.op, node.target, tuple(map(single, node.args)), kwargs)
        if result:
            self.tensors[result] = self.graph.call_function(operator.getitem, (call, 0))

    def _multiply(self, group: Group[None]) -> ProductCalls:
        origins = (self.lowering.origins[stage.ops[0]] for _, stage in group.members)
        products = [origin for origin in origins if isinstance(origin, Product)]
        calls = ProductCalls(products[0].name, len(products))
        arguments = (map_arg(x, self._value) for product in products for x in product.arguments)
        node = self.graph.call_function(multiply, (self._attach(calls.name, calls), *arguments))
        for index, product in enumerate(products):
            if product.result:
                self.tensors[product.result] = self.graph.call_function(operator.getitem, (node, index))
        return calls

    def _fuse(self, group: Group[None]) -> FusedCall:
        arguments: dict[Node, int] = {}
        results: list[Ref] = []
        members, bumps = [], []

        def argument(ref: Ref) -> int:
            return arguments.setdefault(self._tensor(ref), len(arguments))

        for _, stage in group.members:
            writer = MemberWriter(self.lowering, stage, argument, self._exists)
            members.append(writer.member(list(self._numbers(stage, arguments))))
            results += writer.results
            for origin in (self.lowering.origins[index] for index in stage.ops):
                if not (isinstance(origin, Fused) and origin.written):
                    continue
                if self._exists(origin.written):
                    bumps.append(argument(origin.written))
                else:
                    self.early_writes[origin.written] += 1
        bumps += [~index for index, ref in enumerate(results) for _ in range(self.early_writes.pop(ref, 0))]
        ops = sum(len(stage.ops) for _, stage in group.members)
        call = FusedCall(group.request(), members, bumps, ops, len(arguments))
        node = self.graph.call_function(launch, (self._attach(name_of(call.request.ops), call), *arguments))
        for index, ref in enumerate(results):
            self.tensors[ref] = self.graph.call_function(operator.getitem, (node, index))
        return call

    def _numbers(self, stage: Stage, arguments: dict[Node, int]) -> Iterator[Number]:
        for index, slot in stage.numbers:
            origin, signature = self.lowering.origins[index], self.lowering.program.ops[index].signature
            assert isinstance(origin, Fused) and signature is not None
            value = origin.call.operands[slot.position]
            if isinstance(value, Node):
                yield Number(slot, 0, arguments.setdefault(self._value(value), len(arguments)), signature.judge_number)
            else:
                yield Number(slot, value)


def _assumptions(lowering: Lowering, inputs: list[Node]) -> Iterator[Assumption]:
    clusters: dict[Region, int] = {}
    firsts: dict[Anchor, int] = {}
    tensors = [(argument, lowering.inputs[node]) for argument, node in enumerate(inputs) if node in lowering.inputs]
    for index, (argument, ref) in enumerate(tensors):
        view, example, region = Window.of(ref.example), ref.example, ref.anchor.region
        sizes, strides = ([x if isinstance(x, int) else -1 for x in values] for values in (view.sizes, view.strides))
        first = firsts.setdefault(ref.anchor, index)
        yield Assumption(
            argument,
            example.dtype,
            example.device,
            sizes,
            strides,
            cluster=clusters.setdefault(region, len(clusters)),
            same_as=-1 if first == index else first,
            written=lowering.writes[region] > 0,
            may_need_grad=example.requires_grad and lowering.grad_enabled_at_entry,
        )


def _catch_bypass(lines: list[str], admission: str) -> list[str]:
    """A graph has no early return, so this one is added to its source."""
    source = "".join(lines).splitlines(keepends=True)
    at = next(index for index, line in enumerate(source) if line.startswith(f"{admission} = "))
    handler = [
        "except RuntimeError as bypass:\n",
        "    if not hasattr(bypass, 'run'): raise\n",
        "    return bypass.run()\n",
    ]
    return [*source[:at], "try:\n", f"    {source[at]}", *handler, *source[at + 1 :]]
