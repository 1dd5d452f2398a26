"""Builds the shadow of an optimizer: a shallow copy whose groups and state hold only a few representative parameters.

A speculation steps the shadow, so other threads go on seeing the real optimizer whole.
"""

from __future__ import annotations

import itertools
import operator
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from ... import reasons
from ...compat import optim
from ...jit import runtime
from ...watch.changes import Change, undo
from ..speculation import CannotSpeculate, Trap
from . import groups as merged
from .proxies import ABSENT, Parameters, Table

# The numbers of some groups that are merged, and the keys at which they differ.
GroupKind = tuple[list[int], set[Any]]


class Anatomy:
    """Finds where an optimizer keeps its parameters and state, and the inner optimizers that share its groups."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.groups = list(optimizer.param_groups)
        if odd := set(map(type, self.groups)) - {dict}:
            raise CannotSpeculate(reasons.ODD_GROUP.format(odd.pop().__name__))
        listed = list(map(operator.itemgetter("params"), self.groups))
        self.parameters = list(itertools.chain.from_iterable(listed))
        self.sizes = list(map(len, listed))  # of the groups
        self.optimizers = [optimizer]
        # Each distinct `state`, with those of its entries that belong to no parameter.
        self.tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self.columns = [self.parameters]  # and then, for each table, every parameter's entry
        for each in self.optimizers:  # the list grows as inner optimizers are found
            attributes = vars(each)
            if "state" in attributes:
                self._add_table(attributes["state"])
            for value in () if optim.PLAIN_TYPES.issuperset(map(type, attributes.values())) else attributes.values():
                if isinstance(value, Optimizer) and self._is_new_and_has_these_groups(value):
                    self.optimizers.append(value)

    def _is_new_and_has_these_groups(self, inner: Optimizer) -> bool:
        groups = inner.param_groups
        same = len(groups) == len(self.groups) and all(map(operator.is_, groups, self.groups))
        return same and id(inner) not in map(id, self.optimizers)

    def _add_table(self, table: Any) -> None:
        if type(table) not in (dict, defaultdict):
            raise CannotSpeculate(reasons.ODD_STATE.format(type(table).__name__))
        for known, _ in self.tables:
            if known is table:
                return
        states, others = runtime.load().read_table(table, self.parameters)
        self.tables.append((table, others))
        self.columns.append(states)

    def can_be_copied(self) -> bool:
        """False if an optimizer has slots, which a copy would lack, or a finalizer, which would run for the copy."""
        for kind in map(type, self.optimizers):
            if kind.__basicsize__ != Optimizer.__basicsize__ or hasattr(kind, "__del__"):
                return False
        return True

    def store_states(self, results: list[Any]) -> None:
        """Writes a commit's results into the real tables. They have the form of `Shadow.new_states`, for all rows."""
        for parameter, states in zip(self.parameters, results) if any(results) else ():
            for (table, _), state in zip(self.tables, states or ()):
                if state is ABSENT:
                    table.pop(parameter, None)
                else:
                    table[parameter] = state


class Shadow:
    """A copy of each optimizer, group and table in an anatomy. It serves one speculation, and is then dissolved."""

    writes_table = tells_groups_apart = False

    def __init__(self, anatomy: Anatomy, is_empty: bool, kinds: list[GroupKind], is_audit: bool) -> None:
        """An empty shadow has traps in place of its parameters and its state. Without `kinds`, no groups are merged."""
        self._lists: dict[int, Any] = {}  # each group's `params`, by the number of the group
        self._tables: list[Any] = []
        self._namespaces: list[tuple[Any, dict[str, Any], dict[str, Any]]] = []  # an optimizer, its `__dict__`, a copy
        self._merged: dict[
            int, dict[int, Any]
        ] = {}  # by the address of a merged dict: the real groups, by their places
        self.open_loops: list[object] = []  # over merged groups
        self.originals: list[Any] = []  # a merged group has None here, and all real groups then come last
        self.parts: list[Any] = []  # the copy of each original
        self.roots: list[Any] = []  # where the watcher starts
        if kinds:
            self._merge_groups(anatomy, kinds, is_audit)
        else:
            self._copy_groups(anatomy, is_empty)
        self._copy(anatomy, is_empty, is_merged=bool(kinds))
        self.originals += anatomy.groups if kinds else ()
        self._holders = self._count_holders()  # only now, when no local variable refers to a part

    def _copy_groups(self, anatomy: Anatomy, is_empty: bool) -> None:
        for number, (group, size) in enumerate(zip(anatomy.groups, anatomy.sizes)):
            self._add_group(number, group, Trap(reasons.USES_STATE_EARLY) if is_empty else Parameters(size), group)

    def _merge_groups(self, anatomy: Anatomy, kinds: list[GroupKind], is_audit: bool) -> None:
        turns: list[tuple[Any, ...]] = []
        for numbers, differing in kinds:
            leader, real = numbers[0], list(map(anatomy.groups.__getitem__, numbers))
            sizes = list(map(anatomy.sizes.__getitem__, numbers))
            if len(real) == 1:
                turns.append((leader, real[0], Parameters(sizes[0]), real[0]))
                continue
            settings = merged.merge(real, differing, leader)
            lengths = sum(sizes), sizes[0] if min(sizes) == max(sizes) else None
            # An audit takes a turn for each group, which shows whether the step depends on where a group ends.
            for place, number in enumerate(numbers if is_audit else numbers[:1]):
                members = {place: real[place]} if is_audit else dict(enumerate(real))
                turns.append((number, settings, merged.MergedParameters(*lengths), None, members))
        for turn in sorted(turns, key=operator.itemgetter(0)):
            self._add_group(*turn)

    def _add_group(
        self, number: int, settings: dict[str, Any], listed: Any, original: Any, members: Any = None
    ) -> None:
        group = settings | {"params": listed}
        if "param_names" in group:
            group["param_names"] = Trap(reasons.USES_NAMES)
        if members:
            self._merged[id(group)] = members
        self._lists[number] = listed
        self.originals.append(original)
        self.parts.append(group)

    def _copy(self, anatomy: Anatomy, is_empty: bool, is_merged: bool) -> None:
        originals, parts = self.originals, self.parts
        groups = parts.copy()
        self.roots += groups * is_merged  # the watcher does not look inside the list that stands for them
        for table, others in anatomy.tables:
            others = others.copy()
            self._tables.append(Trap(reasons.USES_STATE_EARLY) if is_empty else Table(table, others))
            # The watcher does not look inside a Table, so it is given the entries that belong to no parameter.
            originals += table, table
            parts += others, self._tables[-1]
            self.roots += others, getattr(table, "default_factory", None)
        for each in anatomy.optimizers:
            if type(listed := vars(each).get("param_groups")) is list and id(listed) not in map(id, originals):
                originals.append(listed)
                parts.append(merged.Groups(groups, self.open_loops) if is_merged else groups.copy())
        self._copy_optimizers(anatomy.optimizers)
        copies = dict(zip(map(id, originals), parts))
        # Through an attribute that holds a group, each turn of a loop could write the same one.
        for original in originals[: len(groups)] if is_merged else ():
            copies.pop(id(original), None)
        for each in anatomy.optimizers:
            self._copy_attributes(each, copies)
        self.optimizer = copies.get(id(anatomy.optimizers[0]), anatomy.optimizers[0])

    def _copy_optimizers(self, optimizers: list[Optimizer]) -> None:
        self.originals += optimizers
        self.parts += map(object.__new__, map(type, optimizers))

    def _copy_attributes(self, optimizer: Optimizer, copies: dict[int, Any]) -> None:
        """Gives the optimizer's copy its attributes. One that holds an original gets the copy of that original."""
        real = vars(optimizer)
        shadow = copies.get(id(optimizer), optimizer)
        attributes = dict(zip(real, map(copies.get, map(id, real.values()), real.values())))
        for name, value in real.items() if MethodType in map(type, real.values()) else ():
            if type(value) is MethodType and id(value.__self__) in copies:
                attributes[name] = MethodType(value.__func__, copies[id(value.__self__)])
        for name in filter(real.get, optim.STEP_HOOKS):  # an inner step's hooks would see only the representatives
            attributes[name] = Trap(reasons.INNER_HOOKS)
        if "step" in real and optim.only_tells_a_scheduler(real["step"], type(optimizer).step):
            attributes["step"] = MethodType(optim.step_and_tell_scheduler, shadow)
        copies[id(real)] = attributes
        self.originals.append(real)
        self.parts.append(attributes)
        self._namespaces.append((optimizer, real, attributes))
        object.__setattr__(shadow, "__dict__", attributes)
        self.roots.append(shadow)

    def fill(self, rows: list[tuple[Any, ...]], groups: list[int]) -> None:
        """Puts each representative into its group. A row is a parameter with its entry in each table."""
        parameters, *states = list(zip(*rows)) or [()] * (1 + len(self._tables))
        for group, parameter in zip(groups, parameters):
            list.append(self._lists[group], parameter)
        for table, column in zip(self._tables, states):
            table.states = dict(zip(map(table.address, parameters), column))

    def new_states(self, rows: list[tuple[Any, ...]]) -> list[Any]:
        """Gives each representative's entry in each table after the step, or None if it has the same ones as before."""
        for table in self._tables:
            self.writes_table |= table.written
        if not self.writes_table:
            return [None] * len(rows)
        after = zip(*(table.states.values() for table in self._tables))
        return [new if any(map(operator.is_not, new, row[1:])) else None for row, new in zip(rows, after)]

    def empty(self) -> None:
        """Takes the representatives out. The runtime would take a proxy that is still held for one the step kept."""
        for listed in self._lists.values():
            list.clear(listed)
        for table in self._tables:
            table.states.clear()

    def dicts(self) -> Iterator[dict[Any, Any]]:
        """Gives the optimizers' attributes, the groups, and the representatives' states."""
        states = (state for table in self._tables for state in table.states.values())
        return (part for part in (*self.parts, *states) if type(part) is dict)

    def split(self, changes: Sequence[Change]) -> tuple[list[Change], list[Change]]:
        """Gives the changes to the shadow, rewritten so that they apply to the real optimizer, and all the others."""
        originals = dict(zip(map(id, self.parts), self.originals))
        own: list[Change] = []
        edits: list[Change] = []
        others: list[Change] = []
        for x in changes:
            if id(x.holder) in self._merged:
                own.append(x)
                if replaces_a_view(x) or not merged.can_be_repeated(x):
                    self.tells_groups_apart = True
                else:
                    edits += merged.repeat(x, self._merged[id(x.holder)])
            elif id(x.holder) in originals:
                own.append(x)
                edits.append(x._replace(holder=originals[id(x.holder)], after=originals.get(id(x.after), x.after)))
            else:
                others.append(x)
        undo(own)  # or `has_escaped` would count a reference from one part of the shadow to another
        return edits, others

    def has_escaped(self) -> bool:
        """True if the step has put a part of the shadow where it would outlive the speculation."""
        return any(map(operator.gt, self._count_holders(), self._holders))

    def _count_holders(self) -> list[int]:
        return list(map(sys.getrefcount, [*self.parts, *self._lists.values()]))

    def dissolve(self) -> None:
        for _, _, attributes in self._namespaces:
            attributes.clear()  # bound methods make a cycle, which would hold tensors until the collector runs


class InPlaceShadow(Shadow):
    """Gives the real optimizers the shadow's attributes until `dissolve`, for a step that cannot run on a copy."""

    def _copy_optimizers(self, optimizers: list[Optimizer]) -> None:
        pass

    def dissolve(self) -> None:
        for optimizer, real, _ in self._namespaces:
            object.__setattr__(optimizer, "__dict__", real)
        super().dissolve()


def replaces_a_view(edit: Change) -> bool:
    """True if the edit changes the list of groups, or replaces something that the shadow holds only a part of."""
    is_groups = type(edit.holder) is list or edit.key == "param_groups"
    return is_groups or type(edit.before) in (Parameters, merged.MergedParameters, merged.Groups, Table, Trap)
