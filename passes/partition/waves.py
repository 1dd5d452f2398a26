"""Keeps a rewritten graph within the memory allowance, by running it in waves that follow the program's order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ... import config, policy
from ...compat import fx
from ...ir.body import Map
from ...plan import Program, plan
from ...plan.groups import Group, group_stages
from ..lower.accumulations import fuse_accumulations
from ..lower.lowering import Lowering
from ..lower.memory import Region


class Demand(NamedTuple):
    """Of a graph whose peak lies above the plain one's. In bytes, at the sizes that were traced."""

    peak: int
    extra: int
    allowance: int  # that it was planned for
    input_bytes: int | None  # if sizes vary
    device: torch.device


def schedule(lowering: Lowering) -> tuple[list[Group[None]], Demand | None]:
    program, allowance = lowering.program, config.memory_allowance()
    usage = _Usage(lowering)
    in_order = [usage.regions((*op.inputs(), *op.outputs())) for op in program.ops]
    plain_peak, groups = usage.peak(in_order), _groups(program)
    touched = list(usage.of_groups(groups))
    if usage.peak(touched) - plain_peak > allowance:
        waves = usage.waves(in_order, set().union(*touched), allowance // 8 * policy.GRAPH_WAVE_EIGHTHS)
        groups = _groups(Program(program.views, [replace(op, wave=wave) for op, wave in zip(program.ops, waves)]))
        touched = list(usage.of_groups(groups))
    peak = usage.peak(touched)
    inputs = [ref.example for ref in lowering.inputs.values()]
    if peak <= plain_peak or not inputs:
        return groups, None
    sizes = [x.numel() * x.itemsize for x in inputs]
    input_bytes = None if all(isinstance(size, int) for size in sizes) else sum(fx.hint(size) or 0 for size in sizes)
    device = max(inputs, key=lambda x: fx.hint(x.numel()) or 0).device
    return groups, Demand(peak, peak - plain_peak, allowance, input_bytes, device)


def _groups(program: Program) -> list[Group[None]]:
    return group_stages((None, stage) for stage in plan(fuse_accumulations(program)))


class _Usage:
    """A region is held from the first step that touches it to the last."""

    def __init__(self, lowering: Lowering) -> None:
        self.memory, self.ops = lowering.memory, lowering.program.ops
        self.inputs = {ref.anchor.region for ref in lowering.inputs.values()}

    def regions(self, views: Iterable[int]) -> set[Region]:
        return {self.memory.regions[at] for at in views} - self.inputs

    def of_groups(self, groups: list[Group[None]]) -> Iterator[set[Region]]:
        for group in groups:
            stages = [stage for _, stage in group.members]
            if group.body:
                real = [at for at, operand in enumerate(group.body.operands) if operand.map is not Map.POSITION]
                used = (stage.operands[at] for stage in stages for at in real if stage.uses(at))
                yield self.regions(source.memory for sources in used for source in sources)
            else:
                ops = (self.ops[stage.ops[0]] for stage in stages)
                yield self.regions(view for op in ops for view in (*op.inputs(), *op.outputs()))

    def _changes(self, steps: Sequence[set[Region]]) -> Iterator[tuple[list[Region], list[Region]]]:
        """What each step allocates, and what it frees."""
        last = {region: at for at, step in enumerate(steps) for region in step}
        seen: set[Region] = set()
        for at, step in enumerate(steps):
            yield list(step - seen), [x for x in step if last[x] == at and x not in self.memory.kept]
            seen |= step

    def peak(self, steps: Sequence[set[Region]]) -> int:
        held = peak = 0
        for made, freed in self._changes(steps):
            held += sum(region.size for region in made)
            peak = max(peak, held)
            held -= sum(region.size for region in freed)
        return peak

    def waves(self, steps: Sequence[set[Region]], stored: set[Region], limit: int) -> list[int]:
        """A wave may hold at once all that the plain graph frees in it. It ends where the least is held."""
        waves: list[int] = []
        marks: list[tuple[int, int]] = []  # after each op: the bytes freed so far, and the temporaries held
        held = total = start = 0
        for made, freed in self._changes(steps):
            held += sum(region not in self.memory.kept for region in made) - len(freed)
            total += sum(region.size for region in freed if region in stored)
            marks.append((total, held))
            if total - start > limit:
                own = range(len(waves), len(marks))
                ends = [at for at in own if limit // 2 <= marks[at][0] - start <= limit] or own[-1:]
                end = min(reversed(ends), key=lambda at: marks[at][1])
                waves += [waves[-1] + 1 if waves else 0] * (end + 1 - len(waves))
                start = marks[end][0]
        return waves + [waves[-1] + 1 if waves else 0] * (len(steps) - len(waves))
