"""Writes each chain's body, and decides which temporaries are stored and which are computed again."""

from __future__ import annotations

from ..builder import Builder, Value
from ..ir import Body, Code, Operand, Role
from ..ops import ShapeRule
from ..ops.context import Kind
from .chains import Chain
from .dependencies import Links
from .program import NumberRef, Op, Program, Stage, Time

# Past these, storing a temporary is cheaper than computing it again.
MAX_RECOMPUTED_OPS = 32
MAX_RECOMPUTED_ARRAYS = 4


def build_stages(program: Program, links: list[Links], chains: list[Chain]) -> list[Stage]:
    return _Stages(program, links, chains).build()


class _Stages:
    def __init__(self, program: Program, links: list[Links], chains: list[Chain]) -> None:
        self.ops, self.places, self.links, self.chains = program.ops, program.places, links, chains
        self.times: dict[int, Time] = {index: chain.time for chain in chains for index in chain.ops}
        # Ops whose result PyTorch reads. Unlike liveness, this is the same for every iteration.
        self.exposed = {
            source for op, link in zip(self.ops, links) if op.signature is None for source in link.sources.values()
        }

    def build(self) -> list[Stage]:
        last_writes = {place: index for index, op in enumerate(self.ops) for place in op.outputs()}
        wanted = self.exposed | {index for place, index in last_writes.items() if self.places[place].live}
        stages, unneeded = [], []
        for chain in reversed(self.chains):
            done = [covered for index in chain.ops for covered in self._covered(index)]
            stage = Stage(chain.time, done)
            if self.ops[chain.ops[0]].signature is not None:
                writes = {self.ops[index].output: index for index in chain.ops}
                stored = {place for place, i in writes.items() if i in wanted or not self.places[place].temporary}
                if not stored:
                    unneeded += done
                    continue
                writer = _BodyWriter(self, stage, sorted(self._recomputed(chain).union(chain.ops)))
                writer.finish(writes, stored)
                wanted |= writer.loaded_sources
            if done:
                stages.append(stage)
        stages.reverse()
        # They were recomputed elsewhere or never used; either way fusion dealt with them.
        if first := next((stage for stage in stages if stage.body), None):
            first.ops += unneeded
        return stages

    def _covered(self, index: int) -> tuple[int, ...]:
        covers = self.ops[index].covers
        return (index,) if covers is None else covers

    def _recomputed(self, chain: Chain) -> set[int]:
        """The ops of earlier chains that this one repeats, so that their results need no memory."""
        own = set(chain.ops)
        repeated: set[int] = set()
        for index in chain.ops:
            signature = self.ops[index].signature
            assert signature is not None
            for arg, places in zip(signature.args, self.ops[index].operands):
                source = self.links[index].sources[places[0]] if places and arg.kind is not Kind.LIST else None
                if source is not None and source not in own:
                    found: set[int] = set()
                    arrays: set[int] = set()
                    if self._repeat(source, index, chain, found, arrays) and len(arrays) <= MAX_RECOMPUTED_ARRAYS:
                        repeated |= found
        return repeated

    def _repeat(self, index: int, user: int, chain: Chain, found: set[int], arrays: set[int]) -> bool:
        """Add to `found` what it takes to redo op `index` inside `chain`, and to `arrays` what that loads."""
        if index in found:
            return True
        op, signature, wanted_by = self.ops[index], self.ops[index].signature, self.ops[user]
        assert signature is not None and wanted_by.signature is not None
        elementwise = signature.shape is ShapeRule.BROADCAST and signature.args[-1].kind is not Kind.LIST
        fits = op.domain == wanted_by.domain or (op.scalar and signature.device == wanted_by.signature.device)
        if not (elementwise and fits and self.places[op.output].temporary) or index in self.exposed:
            return False
        if len(found) >= MAX_RECOMPUTED_OPS or _reduces_scalar(wanted_by) or op.epoch != wanted_by.epoch:
            return False
        found.add(index)
        for place, source in self.links[index].sources.items():
            attempt, loads = set(found), set(arrays)
            if source is not None and self._repeat(source, index, chain, attempt, loads):
                found |= attempt
                arrays |= loads
            elif all(self._leaves_intact(i, place, chain) for i in self.links[index].overwriters.get(place, ())):
                if not self.places[place].scalar:
                    arrays.add(place)
            else:
                return False
        return True

    def _leaves_intact(self, writer: int, place: int, chain: Chain) -> bool:
        """A chain loads each element before it stores that same element, but not those of another view."""
        return self.times[writer] > chain.time or (writer in chain.ops and self.ops[writer].output == place)


def _reduces_scalar(op: Op) -> bool:
    """A reduction of a 0-dim tensor loops over it as an array of one."""
    return op.signature is not None and op.signature.reduces and op.signature.args[0].kind is Kind.SCALAR


class _BodyWriter(Builder):
    """Splices ops' instructions together, passing values in registers where one op feeds another."""

    def __init__(self, stages: _Stages, stage: Stage, indices: list[int]) -> None:
        super().__init__()
        self.stages, self.stage = stages, stage
        self.operands: dict[tuple[tuple[int, ...], Role], int] = {}
        self.loads: dict[int, Value] = {}
        self.results: dict[int, Value] = {}
        self.loaded_sources: set[int | None] = set()
        for index in indices:
            self.results[index] = self._splice(index)

    def finish(self, writes: dict[int, int], stored: set[int]) -> None:
        ops, places = self.stages.ops, self.stages.places
        results = {}
        for place, index in writes.items():
            operand = self._operand((place,), Role.UNIFORM if places[place].scalar else Role.ARRAY)
            results[operand] = self.results[index].view(places[place].dtype).index
        operands = (Operand(places[key[0]].dtype, role, results.get(at)) for (key, role), at in self.operands.items())
        self.stage.body = Body(tuple(operands), tuple(self.instrs))
        self.stage.operands = [key for key, _ in self.operands]
        self.stage.stores = [at in results and key[0] in stored for (key, _), at in self.operands.items()]
        signatures = [signature for index in self.results if (signature := ops[index].signature)]
        self.stage.device = signatures[-1].device
        self.stage.spliced = [ops[index] for index in self.results]
        self.stage.names = tuple(signature.row.name for signature in signatures)

    def _operand(self, places: tuple[int, ...], role: Role) -> int:
        return self.operands.setdefault((places, role), len(self.operands))

    def _splice(self, index: int) -> Value:
        op = self.stages.ops[index]
        assert op.signature is not None
        # Even an operand whose values go unused is loaded: it can decide the shape and strides.
        inputs = {position: self._input(index, position) for position, places in enumerate(op.operands) if places}
        values: list[Value] = []
        for instr in op.signature.instrs:
            if instr.code is Code.LOAD:
                values.append(inputs[int(instr.detail)])
            elif instr.code is Code.NUMBER:
                slot = op.signature.slots[int(instr.detail)]
                values.append(self.emit(Code.NUMBER, instr.dtype, detail=len(self.stage.numbers)))
                self.stage.numbers.append(NumberRef(index, slot))
            else:
                values.append(self.emit(instr.code, instr.dtype, *(values[i] for i in instr.args), detail=instr.detail))
        return values[op.signature.result]

    def _input(self, index: int, position: int) -> Value:
        op, sources = self.stages.ops[index], self.stages.links[index].sources
        assert op.signature is not None
        arg, places = op.signature.args[position], op.operands[position]
        source = sources[places[0]]
        if arg.kind is Kind.LIST:
            role = Role.STACK if op.signature.shape is ShapeRule.STACK else Role.LIST
        elif _reduces_scalar(op):
            role = Role.ARRAY
        elif source in self.results:
            return self.results[source].view(arg.dtype)
        elif arg.device != op.signature.device:
            role = Role.HOST
        else:
            role = Role.UNIFORM if arg.kind is Kind.SCALAR else Role.ARRAY
        self.loaded_sources.update(sources[place] for place in places)
        operand = self._operand(places, role)
        if operand not in self.loads:
            self.loads[operand] = self.emit(Code.LOAD, self.stages.places[places[0]].dtype, detail=operand)
        return self.loads[operand].view(arg.dtype)
