"""A graph as the planner's program, with what it takes to get back from one to the other."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ...compat import aten, fx
from ...diagnostics.report import Unfused
from ...plan import Op, Program
from ...reasons import Reason
from ...watch.authors import is_users
from .calls import Call, name_of
from .memory import Anchor, Memory, Region


class NotStatic(Exception):
    """The graph's fake tensors do not describe its memory, so only eager mode can fuse it."""


@dataclass(eq=False)
class Ref:
    """A tensor of the graph."""

    example: torch.Tensor
    anchor: Anchor
    view: int
    node: Node | None = None  # that gives it; none for the result of a fused op, or for an item of a list
    needs: tuple[int, ...] = ()  # the plain ops that must run before it exists
    counter: Ref | None = None  # the tensor whose version a write to this one bumps


class Fused(NamedTuple):
    call: Call
    written: Ref | None


class Product(NamedTuple):
    name: str
    arguments: tuple[Any, ...]  # all of ATen's, by position
    result: Ref | None = None  # unless it is in place


class Plain(NamedTuple):
    node: Node
    item: int | None = None  # of a foreach op whose other items are fused
    result: Ref | None = None


class Lowering:
    def __init__(self, module: GraphModule, values: dict[Node, Any]) -> None:
        self.module, self.values = module, values
        self.original = module  # before any node was spelled another way
        self.program = Program()
        self.memory = Memory(self.program.views)
        self.origins: list[Fused | Product | Plain] = []  # of each op
        self.inputs: dict[Node, Ref] = {}
        self.refs: dict[Node, list[Ref]] = {}  # the tensors in each node's value
        self.needs: dict[Node, tuple[int, ...]] = {}  # the plain ops behind it; unset for a fused foreach op's list
        self.holders: dict[int, Ref] = {}  # by view: a tensor that a kernel can be handed
        self.storages: dict[int, list[Anchor]] = {}  # by fake storage
        self.replaced: dict[Node, Node] = {}  # nodes with the very value of an earlier one
        self.size_sources: dict[Node, Node] = {}  # size queries that can ask an input instead
        self.constant_views: set[Node] = set()  # such as `view_as`, with sizes that need no second tensor
        self.dimensions: dict[int, int] = {}  # by the view of an indexing op's result
        self.writes: Counter[Region] = Counter()
        self.barrier: int | None = None  # the last op that nothing may be moved across
        self.grad_mode = self.memory.token()
        self.grad_enabled_at_entry = torch.is_grad_enabled()
        self.grad_enabled = [self.grad_enabled_at_entry]  # a stack, for inference mode
        self.unfused: Counter[Unfused] = Counter()
        self.not_static: str | None = None
        self.wants_gradients = False  # some op would fuse but for them

    def add_ref(self, example: torch.Tensor, anchor: Anchor, node: Node | None, needs: tuple[int, ...] = ()) -> Ref:
        ref = Ref(example, anchor, self.memory.view(anchor, example), node, needs)
        ref.counter = ref
        as_stored = example.dtype == self.program.views[ref.view].dtype and not (example.is_conj() or example.is_neg())
        if node and as_stored:
            self.hold(ref)
        return ref

    def add_result(self, example: torch.Tensor, region: Region, needs: tuple[int, ...] = ()) -> Ref:
        """A new tensor that a launch makes."""
        ref = self.add_ref(example, Anchor(region), None, needs)
        self.hold(ref)
        self.storages[aten.storage_key(example)] = [ref.anchor]
        return ref

    def hold(self, ref: Ref) -> None:
        if self.holders.setdefault(ref.view, ref) is ref:
            self.program.views[ref.view].alias = self.memory.alias_of(ref.view, may_lead=True)

    def needs_for(self, view: int) -> tuple[int, ...]:
        """The plain ops that must run before a kernel can be handed the view."""
        alias = self.program.views[view].alias
        return self.holders[view].needs + (() if alias is None else self.holders[alias].needs)

    def add_op(self, op: Op, origin: Fused | Product | Plain, after: Iterable[int]) -> None:
        op.after = (*after, *(() if self.barrier is None else (self.barrier,)))
        op.epoch = 0 if self.barrier is None else self.barrier + 1
        self.program.ops.append(op)
        self.origins.append(origin)
        self.writes.update(self.memory.regions[view] for view in op.outputs())

    def replace(self, node: Node, earlier: Node) -> None:
        self.replaced[node] = self.replaced.get(earlier, earlier)
        self.refs[node], self.needs[node] = self.refs.get(earlier, []), self.needs.get(earlier, ())

    def refs_of(self, nodes: Iterable[Node]) -> list[Ref]:
        return [ref for node in nodes for ref in self.refs.get(node, ())]

    def needs_of(self, nodes: Iterable[Node]) -> set[int]:
        return {index for node in nodes for index in self.needs.get(node, ())}

    def count_unfused(self, node: Node, reason: Reason, times: int = 1) -> None:
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        file, line = next((frame for frame in reversed(frames) if is_users(frame[0])), ("", 0))
        op = name_of(node) or getattr(node.target, "__name__", str(node.target))
        tensors = [x for source in node.all_input_nodes for x in fx.tensors_in(self.values.get(source))]
        size = sum((fx.hint(x.numel()) or 0) * x.itemsize for x in tensors)
        self.unfused[Unfused(op, reason, file, int(line), size // max(times, 1))] += times
