"""Writes a stage's body: splices its ops' instructions together, and gives each operand its axes and its map."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch

from ..ir.body import Axes, Body, Map, Operand
from ..ir.builder import Builder, Value
from ..ir.opcodes import Opcode
from ..ops import ShapeRule
from ..ops.context import Kind
from .dependencies import Links
from .program import NumberRef, Op, Program, Slices, Source, Stage, View
from .spaces import space_of


def write_body(
    stage: Stage, program: Program, links: list[Links], own: list[int], repeated: set[int], stored: set[int]
) -> set[int | None]:
    """Fills in the stage. Returns the ops whose results it loads."""
    writer = _BodyWriter(stage, program, links, own)
    for index in sorted(repeated.union(own)):
        writer.splice(index)
    writer.finish(stored)
    return writer.loaded_sources


class _Key(NamedTuple):
    views: tuple[int, ...]
    operand: Operand  # without its result, which is known last
    owner: Hashable = None  # of an operand that no other use may share


class _BodyWriter(Builder):
    def __init__(self, stage: Stage, program: Program, links: list[Links], own: list[int]) -> None:
        super().__init__()
        self.stage, self.ops, self.views, self.links, self.own = stage, program.ops, program.views, links, own
        space = space_of(self.ops, own)
        has_slices = space and space.reduced and not all(self.ops[index].per_slice for index in own)
        self.space = space if has_slices else None
        self.crosses = any(self._is_crossing(self.ops[index]) for index in own)
        self.operands: dict[_Key, int] = {}
        self.loads: dict[int, Value] = {}
        self.results: dict[int, Value] = {}
        self.targets: dict[int, _Key] = {}  # of the ops that write through an index
        self.loaded_sources: set[int | None] = set()

    def _is_crossing(self, op: Op) -> bool:
        return bool(self.space and op.space and not self.space.fits(op.space))

    def _result_axis(self, op: Op) -> Axes:
        return Axes.REDUCED if self._is_crossing(op) else Axes.KEPT

    def splice(self, index: int) -> None:
        op = self.ops[index]
        signature = op.signature
        assert signature is not None
        first_number = len(self.stage.numbers)
        self.stage.numbers += [NumberRef(index, slot) for slot in signature.slots]
        if signature.shape.is_indexed:
            inputs = self._indexed_inputs(index, first_number)
        elif signature.is_random:  # its tensor gives only a shape, which the positions have too
            inputs = {}
        else:
            # Even an operand whose values go unused is loaded: it can decide the shape and strides.
            inputs = {at: self._input(index, at) for at, views in enumerate(op.operands) if views}
        values: list[Value] = []
        for opcode, dtype, args, detail in signature.instrs:
            if opcode is Opcode.LOAD:
                values.append(inputs[detail] if detail is not None else self._positions(op))
                continue
            if opcode is Opcode.NUMBER:
                detail += first_number
            elif opcode is Opcode.REDUCE and self.space:
                detail = detail._replace(removes=Axes.ALL ^ self._result_axis(op))
            elif opcode is Opcode.COUNT and self._is_crossing(op):
                detail = Axes.KEPT
            values.append(self.emit(opcode, dtype, *(values[arg] for arg in args), detail=detail))
        self.results[index] = values[signature.result]

    def finish(self, stored: set[int]) -> None:
        views, stage, results = self.views, self.stage, {}
        for view, index in {self.ops[index].output: index for index in self.own}.items():
            op = self.ops[index]
            axes = self._result_axis(op) if self.space and op.slices_at(view) else Axes.ALL
            axes = Axes.NONE if views[view].scalar else axes
            key = self.targets.get(index) or self._key((view,), axes)
            results[self._operand(key)] = self.results[index].view(views[view].dtype).index
        operands = (key.operand._replace(result=results.get(at)) for key, at in self.operands.items())
        stage.body = Body(tuple(operands), tuple(self.instrs))
        stage.operands = [tuple(map(self._source, key.views)) for key in self.operands]
        stage.stores = [at in results and key.views[0] in stored for key, at in self.operands.items()]
        stage.spliced = [self.ops[index].given or self.ops[index] for index in self.results]
        signatures = [op.signature for op in stage.spliced if op.signature]
        stage.device, stage.names = signatures[-1].device, tuple(signature.op_def.name for signature in signatures)
        if self.space:
            visitor = next(op for index in self.own if not (op := self.ops[index]).per_slice)
            memory, like = self._source(visitor.operands[0][0] if visitor.space else visitor.output)
            bits = sum(reduced << dim for dim, reduced in enumerate(self.space.reduced))
            stage.slices = Slices(memory if like is None else like, bits)

    def _source(self, view: int) -> Source:
        return self.views[view].source or Source(view)

    def _key(self, views: tuple[int, ...], axes: Axes, map: Map = Map.STRIDED) -> _Key:
        return _Key(views, Operand(self.views[views[0]].dtype, axes, map))

    def _operand(self, key: _Key) -> int:
        return self.operands.setdefault(key, len(self.operands))

    def _load(self, key: _Key) -> Value:
        operand = self._operand(key)
        if operand not in self.loads:
            self.loads[operand] = self.emit(Opcode.LOAD, key.operand.dtype, detail=operand)
        return self.loads[operand]

    def _positions(self, op: Op) -> Value:
        return self._load(_Key((op.output,), Operand(torch.int64, Axes.ALL, Map.POSITION)))

    def _indexed_inputs(self, index: int, dim: int) -> dict[int, Value]:
        op = self.ops[index]
        assert op.signature is not None
        positions = self._operand(self._key(op.operands[2], Axes.ALL)._replace(owner=index))
        rules = op.signature.shape.takes_vector, op.signature.op_def.subscript
        dtype = self.views[op.operands[0][0]].dtype
        key = _Key(op.operands[0], Operand(dtype, Axes.ALL, Map.INDEXED, None, positions, dim, *rules), index)
        if op.signature.destination is None:
            return {0: self._load(key).view(op.signature.args[0].dtype)}
        self.targets[index] = key
        return {3: self._input(index, 3)} if op.operands[3] else {}

    def _input(self, index: int, position: int) -> Value:
        op, sources = self.ops[index], self.links[index].sources
        assert op.signature is not None
        arg, views = op.signature.args[position], op.operands[position]
        source = sources[views[0]]
        if arg.kind is Kind.LIST:
            key = self._key(views, Axes.ALL if op.signature.shape is ShapeRule.STACK else Axes.NONE, Map.LISTED)
        elif op.reduces_scalar:
            key = self._key(views, Axes.ALL)
        elif source in self.results and (source in self.own or arg.kind is Kind.SCALAR or not op.per_slice):
            return self.results[source].view(arg.dtype)
        elif arg.kind is Kind.SCALAR:
            key = self._key(views, Axes.NONE, Map.STRIDED if arg.device == op.signature.device else Map.HOST)
        else:
            view, space = self.views[views[0]], self.space
            spreads = space and not self.crosses and view.domain != space.domain and space.aligns(view)
            key = self._key(views, self._result_axis(op) if space and (op.per_slice or spreads) else Axes.ALL)
            if not space and self._seems_a_column(view, op):
                self.stage.splats |= {self._operand(key)}
        self.loaded_sources.update(sources[view] for view in views)
        return self._load(key).view(arg.dtype)

    def _seems_a_column(self, view: View, op: Op) -> bool:
        """A guess will do: the launch looks at the strides."""
        own, whole = view.arrangement.ones, self.views[op.output].arrangement.ones
        return op.is_elementwise and view.domain != op.domain and (not (own and whole) or own[-1] > whole[-1])
