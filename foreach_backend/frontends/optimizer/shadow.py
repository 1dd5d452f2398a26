"""A speculation steps a shadow of the optimizer, with only a few parameters. Other threads see the real one whole."""

from __future__ import annotations

import operator
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from ... import reasons
from ...compat import optim
from ...jit import runtime
from ...reasons import Reason
from ...watch.changes import Change, undo
from ..speculation import Failure, Trap
from .proxies import ABSENT, Parameters, Table


class CannotSpeculate(Exception):
    def __init__(self, failure: Failure | Reason) -> None:
        self.failure = Failure(failure) if isinstance(failure, Reason) else failure


class Anatomy:
    """Where an optimizer, and those inside it that have the same groups, keep their parameters and state."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.groups = optimizer.param_groups
        self.parameters: list[Any] = []
        self.sizes: list[int] = []
        for group in self.groups:
            if type(group) is not dict:
                raise CannotSpeculate(reasons.ODD_GROUP.format(type(group).__name__))
            self.parameters += group["params"]
            self.sizes.append(len(group["params"]))
        self.optimizers = [optimizer]
        self.tables: list[dict[Any, Any]] = []
        self.others: list[dict[Any, Any]] = []  # of each table, the entries that belong to no parameter
        self.columns = [self.parameters]
        for each in self.optimizers:
            attributes = vars(each)
            if "state" in attributes:
                self._add_table(attributes["state"])
            for value in () if optim.PLAIN_TYPES.issuperset(map(type, attributes.values())) else attributes.values():
                if isinstance(value, Optimizer) and self._is_new_and_has_these_groups(value):
                    self.optimizers.append(value)

    def _is_new_and_has_these_groups(self, inner: Optimizer) -> bool:
        groups = inner.param_groups
        same = len(groups) == len(self.groups) and all(map(operator.is_, groups, self.groups))
        return same and not any(inner is known for known in self.optimizers)

    def _add_table(self, table: Any) -> None:
        if type(table) not in (dict, defaultdict):
            raise CannotSpeculate(reasons.ODD_STATE.format(type(table).__name__))
        if id(table) not in map(id, self.tables):
            states, others = runtime.loaded().read_table(table, self.parameters)
            self.tables.append(table)
            self.columns.append(states)
            self.others.append(others)

    def can_be_copied(self) -> bool:
        """False if there are slots, or a finalizer that would run for the copy."""
        for each in self.optimizers:
            if type(each).__basicsize__ != Optimizer.__basicsize__ or hasattr(type(each), "__del__"):
                return False
        return True

    def keep_states(self, results: list[Any]) -> None:
        """Writes the tables' new entries, once a speculation is committed."""
        for parameter, states in zip(self.parameters, results) if any(results) else ():
            for table, state in zip(self.tables, states or ()):
                if state is ABSENT:
                    table.pop(parameter, None)
                else:
                    table[parameter] = state


class Shadow:
    """With `in_place`, the real optimizer itself is given the shadow's attributes, until `dissolve`."""

    def __init__(self, anatomy: Anatomy, in_place: bool, shows_nothing: bool) -> None:
        self._in_place = in_place
        self._lists: list[Any] = []
        self._tables: list[Any] = []
        self._namespaces: list[tuple[Any, dict[str, Any], dict[str, Any]]] = []  # an optimizer, its own, its shadow's
        self._copies: dict[int, Any] = {}  # by the `id` of the original
        self.originals: list[Any] = []
        self.parts: list[Any] = []  # what stands for each of those
        self.roots: list[Any] = []
        self.writes_table = False
        self._copy(anatomy, shows_nothing)
        self.optimizer = self._copies.get(id(anatomy.optimizers[0]), anatomy.optimizers[0])
        self._holders = self._count_holders()

    def _copy(self, anatomy: Anatomy, shows_nothing: bool) -> None:
        for group, size in zip(anatomy.groups, anatomy.sizes):
            self._lists.append(Trap(reasons.USES_STATE_EARLY) if shows_nothing else Parameters(size))
            self._add(group, group | {"params": self._lists[-1]})
            if "param_names" in group:
                self.parts[-1]["param_names"] = Trap(reasons.USES_NAMES)
        groups = self.parts.copy()
        for table, others in zip(anatomy.tables, anatomy.others):
            self._add(table, others := others.copy())
            self._tables.append(Trap(reasons.USES_STATE_EARLY) if shows_nothing else Table(table, others))
            self._add(table, self._tables[-1])
            self.roots += (others, getattr(table, "default_factory", None))
        for each in anatomy.optimizers:
            if type(listed := vars(each).get("param_groups")) is list and id(listed) not in self._copies:
                self._add(listed, groups.copy())
            if not self._in_place:
                self._add(each, object.__new__(type(each)))
        for each in anatomy.optimizers:
            self._copy_attributes(each)

    def _add(self, original: Any, part: Any) -> None:
        self.originals.append(original)
        self.parts.append(part)
        self._copies[id(original)] = part

    def _copy_attributes(self, optimizer: Optimizer) -> None:
        copies, real = self._copies, vars(optimizer)
        shadow, attributes = copies.get(id(optimizer), optimizer), real.copy()
        for name, value in real.items():
            if id(value) in copies:
                attributes[name] = copies[id(value)]
            elif type(value) is MethodType and id(value.__self__) in copies:
                attributes[name] = MethodType(value.__func__, copies[id(value.__self__)])
        for name in optim.STEP_HOOKS:  # those of an inner step would see only a few parameters
            if real.get(name):
                attributes[name] = Trap(reasons.INNER_HOOKS)
        if "step" in real and optim.only_tells_a_scheduler(real["step"], type(optimizer).step):
            attributes["step"] = MethodType(optim.step_and_tell_scheduler, shadow)
        self._add(real, attributes)
        self._namespaces.append((optimizer, real, attributes))
        object.__setattr__(shadow, "__dict__", attributes)
        self.roots.append(shadow)

    def show(self, rows: list[tuple[Any, ...]], groups: list[int], step: Callable[[], None]) -> list[Any]:
        """Makes the step on these rows. Gives each one's states, or None if they stay."""
        parameters, *states = list(zip(*rows)) or [()] * (1 + len(self._tables))
        for group, shown in enumerate(self._lists):
            list.extend(shown, parameters[bisect_left(groups, group) : bisect_left(groups, group + 1)])
        for table, column in zip(self._tables, states):
            table.show(parameters, column)
        try:
            step()
            for table in self._tables:
                self.writes_table |= table.written
            if not self.writes_table:
                return [None] * len(rows)
            after = zip(*(table.states.values() for table in self._tables))
            return [new if any(map(operator.is_not, new, row[1:])) else None for row, new in zip(rows, after)]
        finally:  # a proxy that anything still holds counts as kept
            for shown in self._lists:
                list.clear(shown)
            for table in self._tables:
                table.states.clear()

    def dicts(self) -> Iterator[dict[Any, Any]]:
        """The attributes, the groups, and the states of the rows that are shown."""
        states = (state for table in self._tables for state in table.states.values())
        return (part for part in (*self.parts, *states) if type(part) is dict)

    def split(self, changes: Sequence[Change]) -> tuple[list[Change], list[Change]]:
        """The changes to the shadow, as they would be made to the real optimizer, and the others."""
        originals = dict(zip(map(id, self.parts), self.originals))
        own = [change for change in changes if id(change.holder) in originals]
        undo(own)  # or the shadow's own references would count in `has_escaped`
        edits = [x._replace(holder=originals[id(x.holder)], after=originals.get(id(x.after), x.after)) for x in own]
        return edits, [change for change in changes if id(change.holder) not in originals]

    def has_escaped(self) -> bool:
        """True if the step has put a part of the shadow where it would outlive the speculation."""
        return any(map(operator.gt, self._count_holders(), self._holders))

    def _count_holders(self) -> list[int]:
        return list(map(sys.getrefcount, self.parts + self._lists))

    def dissolve(self) -> None:
        for optimizer, real, attributes in self._namespaces:
            if self._in_place:
                object.__setattr__(optimizer, "__dict__", real)
            attributes.clear()  # bound methods make a cycle, which would hold tensors until the collector runs


def replaces_a_view(edit: Change) -> bool:
    is_groups = type(edit.holder) is list or edit.key == "param_groups"
    return is_groups or type(edit.before) in (Parameters, Table, Trap)
