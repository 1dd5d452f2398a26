"""An optimizer at the start of one step: shows it a few parameters, and puts back what a dropped trial changed."""

from __future__ import annotations

import numbers
import operator
import sys
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.optim import Optimizer

from ..jit import runtime
from ..mapping.surroundings import ATOMS, Saved
from ..private import optim
from .survey import Survey
from .views import ABSENT, Parameters, Table, Tripwire

_MOST_COMPARED = 256  # elements of a tensor


class Scene:
    def __init__(self, optimizer: Optimizer, step: optim.Step, last: tuple[Survey, int] | None) -> None:
        """`last` is the `known` of an earlier step."""
        self._native = native = runtime.loaded()
        groups = optimizer.param_groups
        sizes = [len(group["params"]) for group in groups]
        self.parameters: list[Any] = []
        for group in groups:
            self.parameters += group["params"]
        if last and last[0].step is step and last[0].sizes == sizes and last[0].groups is groups:
            self.survey, self._snapshot = last[0], native.Snapshot(last[0].containers)
            if self._snapshot.layout == last[1] and self.survey.around.is_current() and self._read_tables():
                return
        self.survey = Survey(optimizer, step, sizes)
        self._snapshot = native.Snapshot(self.survey.containers)
        self._read_tables()

    @property
    def known(self) -> tuple[Survey, int]:
        return self.survey, self._snapshot.layout

    def _read_tables(self) -> bool:
        """False if the survey has missed an entry that belongs to no parameter."""
        self.columns = [self.parameters]
        for holders, known in zip(self.survey.tables, self.survey.others):
            states, others = self._native.read_table(holders[0]["state"], self.parameters)
            self.columns.append(states)
            if (others or known) and Saved(others, known).has_changed():
                return False
        return True

    def show(self, rows: list[tuple[Any, ...]], groups: list[int], call: Callable[[], None]) -> list[Any]:
        """Makes the call while the optimizer holds only these rows. Gives each one's states, or None if they stay."""
        parameters, *states = list(zip(*rows)) or [()] * len(self.columns)
        shown = [Parameters(size) for size in self.survey.sizes]
        for group, parameter in zip(groups, parameters):
            shown[group].append(parameter)
        tables = [
            Table(holders[0]["state"], others, parameters, column)
            for holders, others, column in zip(self.survey.tables, self.survey.others, states)
        ]
        self._with_swaps(shown, tables, call)
        written = any([table.written for table in tables])
        after = [table.take_states() for table in tables]
        if not written:
            return [None] * len(rows)
        return [new if any(map(operator.is_not, new, row[1:])) else None for row, new in zip(rows, zip(*after))]

    def show_nothing(self, call: Callable[[], None]) -> None:
        early = Tripwire("it uses parameters or state before it calls the closure")
        self._with_swaps([early] * len(self.survey.groups), [early] * len(self.survey.tables), call)

    def _with_swaps(self, parameters: list[Any], tables: list[Any], call: Callable[[], None]) -> None:
        lists = self._native.Snapshot([x for x in (self.survey.groups, *parameters) if type(x) is not Tripwire])
        swaps = [(group, "params", shown) for group, shown in zip(self.survey.groups, parameters)]
        swaps += [(holder, "state", table) for holders, table in zip(self.survey.tables, tables) for holder in holders]
        swaps += self.survey.hidden
        originals = [holder[name] for holder, name, _ in swaps]
        replaced, holders = False, self._holders_of_tripwires()
        try:
            for holder, name, value in swaps:
                holder[name] = value
            call()
        finally:
            for (holder, name, value), original in zip(swaps, originals):
                replaced |= holder.get(name) is not value
                holder[name] = original
            value = None  # it is counted below
        if replaced or lists.changes() or holders != self._holders_of_tripwires():
            self._native.fail_trial("it changes the groups, or moves something that cannot be followed")

    def _holders_of_tripwires(self) -> list[int]:
        return [sys.getrefcount(swap[2]) for swap in self.survey.hidden]

    def keep(self, results: list[Any]) -> None:
        """Writes the tables' new entries, once the trial is committed."""
        for column, (holders, others) in enumerate(zip(self.survey.tables, self.survey.others)):
            table = holders[0]["state"]
            for parameter, states in zip(self.parameters, results) if any(results) else ():
                if states and states[column] is ABSENT:
                    table.pop(parameter, None)
                elif states:
                    table[parameter] = states[column]
            for _, (now, before) in self._changed() if others or self._snapshot.changes() else ():
                if now is others:
                    for key in before.keys() - now.keys():
                        del table[key]
                    table.update(now)

    def _changed(self) -> list[tuple[int, Saved]]:
        found = []
        for at, entries in self._snapshot.changes():
            now = self.survey.containers[at]
            before = dict(zip(entries[::2], entries[1::2])) if isinstance(now, dict) else entries
            found.append((at, Saved(now, set(before) if isinstance(now, set) else before)))
        return found

    def changes(self) -> dict[Hashable, Any]:
        """The new values, by where they are."""
        found = self.survey.around.feedback()
        for at, (now, before) in self._changed():
            if isinstance(now, dict):
                names = (x for x in now.keys() | before.keys() if now.get(x, ABSENT) is not before.get(x, ABSENT))
                found.update(((at, name), now.get(name, ABSENT)) for name in names)
            else:
                found[at] = now
        return found

    def restore(self) -> None:
        for _, saved in self._changed():
            saved.restore()
        self.survey.around.restore()


def frozen(value: Any) -> Any:
    """A copy that compares by value. What cannot be copied equals only itself."""
    if isinstance(value, torch.Tensor):
        return (value.dtype, repr(value.tolist())) if value.numel() <= _MOST_COMPARED else _Itself(value)
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, deque)):
        return [frozen(item) for item in value]
    if isinstance(value, set):
        return value.copy()
    return repr(value) if isinstance(value, numbers.Number) or type(value) in ATOMS else _Itself(value)


class _Itself:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value
