"""Lowers a graph, node by node."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ... import reasons
from ...compat import aten, fx
from ...errors import Unfusable
from . import effects
from .calls import CASTS, name_of, read_calls
from .compositions import find_einsum, find_outer_product, find_pair, find_summed_stack
from .fusable_nodes import FusableNodes
from .joins import find_join
from .lowering import Lowering, NotStatic
from .memory import anchor_inputs, surely_contiguous
from .plain_nodes import PlainNodes
from .products import add_product, is_product
from .random_calls import find_random_op
from .respelling import respell


def lower(module: GraphModule, example_inputs: Sequence[Any] | None) -> Lowering:
    values = fx.example_values(module, example_inputs)
    find_random = partial(find_random_op, surely_contiguous(module, values))
    finders = find_join, find_random, find_pair, find_einsum, find_outer_product, find_summed_stack
    lowering = Lowering(*respell(module, values, *finders))
    lowering.original = module
    try:
        _walk(lowering, list(lowering.module.graph.nodes))
    except NotStatic as reason:
        lowering = Lowering(module, values)
        lowering.not_static = str(reason)
    return lowering


def _walk(lowering: Lowering, nodes: list[Node]) -> None:
    if not all(fx.is_ordinary(x) for value in lowering.values.values() for x in fx.tensors_in(value)):
        raise NotStatic("the graph has sparse tensors or tensor subclasses")
    _add_inputs(lowering, [node for node in nodes if node.op in ("placeholder", "get_attr")])
    fusable, plain = FusableNodes(lowering), PlainNodes(lowering)
    for node in nodes:
        if node.op.startswith("call_"):
            _add_node(lowering, node, fusable, plain)
    lowering.memory.finish(ref.view for ref in lowering.refs_of(nodes[-1].all_input_nodes))


def _add_inputs(lowering: Lowering, nodes: list[Node]) -> None:
    examples = {node: lowering.values[node] for node in nodes if fx.tensors_in(lowering.values.get(node))}
    if not all(isinstance(example, torch.Tensor) for example in examples.values()):
        raise NotStatic("the graph takes a list of tensors as one input")
    for (node, example), anchor in zip(examples.items(), anchor_inputs(list(examples.values()))):
        lowering.inputs[node] = lowering.add_ref(example, anchor, node)
        lowering.refs[node] = [lowering.inputs[node]]
        lowering.storages.setdefault(aten.storage_key(example), []).append(anchor)


def _add_node(lowering: Lowering, node: Node, fusable: FusableNodes, plain: PlainNodes) -> None:
    name, inputs = name_of(node), node.all_input_nodes
    if effects.reshapes(node, name):
        raise NotStatic(f"the graph calls {name or node.name}")
    operands = lowering.refs_of(inputs)
    if node.target is operator.getitem and inputs and isinstance(lowering.values.get(inputs[0]), (list, tuple)):
        return plain.add_item(node, operands)
    if operands and plain.may_alias(node, name, operands[0]):
        return plain.add(node, name, operands, reasons.OPAQUE)
    if name in (*CASTS, "positive") and operands and lowering.values.get(node) is operands[0].example:
        return lowering.replace(node, inputs[0])
    reason = reasons.OPAQUE
    if name and operands and not plain.is_view(node, name, operands):
        try:
            if is_product(name):
                return add_product(lowering, node, name)
            return fusable.add(node, *read_calls(node, name, lowering.values))
        except Unfusable as error:
            reason = error.reason
    plain.add(node, name, operands, reason)
