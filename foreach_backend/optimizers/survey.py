"""All the Python state of an optimizer just before a trial: to hide what cannot be followed, and put back the rest."""

from __future__ import annotations

import enum
import functools
import numbers
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch.optim import Optimizer

from ..jit import runtime
from ..mapping.surroundings import ATOMS, CONTAINERS, Saved, Surroundings
from ..private import optim
from .views import ABSENT, Table, Tripwire

_SWITCHES = frozenset((bool, NoneType, str))
_CALLABLES = frozenset((FunctionType, BuiltinFunctionType, functools.partial, type))
_NOT_DATA = frozenset(("state", "param_groups", "step")) | optim.CHECKPOINT_HOOKS
_MOST_ITEMS, _MOST_NAMES, _DEPTH = 16, 64, 4


class Unfollowable(Exception):
    """The message says why there can be no trial."""


class Survey:
    def __init__(self, optimizer: Optimizer, step: optim.Step) -> None:
        self.groups = optimizer.param_groups
        self.sizes = [len(group["params"]) for group in self.groups]
        self.parameters = [p for group in self.groups for p in group["params"]]
        self.columns = [self.parameters]
        self.switches: list[Hashable] = []  # settings that may steer the step
        self.around = Surroundings()
        self._optimizers: list[Optimizer] = []
        self._tables: list[tuple[dict[Any, Any], Saved]] = []  # each with its entries that belong to no parameter
        self._holders: list[dict[str, Any]] = []  # the namespaces whose `state` is a table
        self._saved = [Saved(self.groups, self.groups.copy())]
        self._hidden: list[tuple[dict[Any, Any], Any]] = []
        self._add_optimizer(optimizer)
        for group in self.groups:
            if type(group) is not dict:
                raise Unfollowable(f"a parameter group is of type {type(group).__name__}")
            self._add_namespace(group, frozenset(("params",)))
        self.around.add_method(step, type(optimizer))
        if self.around.refusal:
            raise Unfollowable(self.around.refusal)

    def show(self, rows: list[tuple[Any, ...]], groups: list[int], call: Callable[[], None]) -> list[Any]:
        """Makes the call while the optimizer holds only these rows. Gives each one's states, or None if they stay."""
        shown: list[list[Any]] = [[] for _ in self.groups]
        parameters = [row[0] for row in rows]
        for group, parameter in zip(groups, parameters):
            shown[group].append(parameter)
        before = [Saved(items, items.copy()) for items in shown]
        tables = [
            Table(real, others.container, parameters, [row[column] for row in rows])
            for column, (real, others) in enumerate(self._tables, 1)
        ]
        self._with_swaps(shown, tables, call)
        if any(saved.has_changed() for saved in before):
            runtime.loaded().fail_trial("it changes a group's list of parameters")
        after = zip(*(table.take_states() for table in tables))
        return [states if Saved(states, row[1:]).has_changed() else None for row, states in zip(rows, after)]

    def show_nothing(self, call: Callable[[], None]) -> None:
        early = Tripwire("it uses parameters or state before it calls the closure")
        self._with_swaps([early] * len(self.groups), [early] * len(self._tables), call)

    def keep(self, results: list[Any]) -> None:
        """Writes the tables' new entries, once the trial is committed."""
        for column, (real, others) in enumerate(self._tables):
            if any(results):
                for parameter, states in zip(self.parameters, results):
                    if states and states[column] is ABSENT:
                        real.pop(parameter, None)
                    elif states:
                        real[parameter] = states[column]
            if others.has_changed():
                for key in others.copy.keys() - others.container.keys():
                    del real[key]
                real.update(others.container)

    def changes(self) -> dict[Hashable, Any]:
        """The new values, by where they are."""
        found: dict[Hashable, Any] = {}
        for at, saved in enumerate(self._saved):
            now, before = saved
            if not (now or before) or not saved.has_changed():
                continue
            if isinstance(now, dict):
                names = (x for x in now.keys() | before.keys() if now.get(x, ABSENT) is not before.get(x, ABSENT))
                found.update(((at, name), now.get(name, ABSENT)) for name in names)
            else:
                found[at] = now
        return found

    def restore(self) -> None:
        for saved in self._saved:
            saved.restore()
        self.around.restore()

    def _with_swaps(self, parameters: list[Any], tables: list[Any], call: Callable[[], None]) -> None:
        swaps = [(group, "params", shown) for group, shown in zip(self.groups, parameters)]
        for holder in self._holders:
            swaps += [(holder, "state", x) for (real, _), x in zip(self._tables, tables) if holder["state"] is real]
        swaps += [
            (holder, name, Tripwire(f"it uses `{name}`, which cannot be followed")) for holder, name in self._hidden
        ]
        originals = [holder[name] for holder, name, _ in swaps]
        replaced = False
        try:
            for holder, name, value in swaps:
                holder[name] = value
            call()
        finally:
            for (holder, name, value), original in zip(swaps, originals):
                replaced |= holder.get(name) is not value
                holder[name] = original
        if replaced or self._saved[0].has_changed():
            runtime.loaded().fail_trial("it replaces a group, the state, or an attribute that cannot be followed")

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)
        namespace = vars(optimizer)
        if "state" in namespace:
            self._holders.append(namespace)
            self._add_table(namespace["state"])
        self._add_namespace(namespace, _NOT_DATA)
        # Those of an inner step would see the few parameters that are shown.
        self._hidden += [(namespace, name) for name in optim.STEP_HOOKS if namespace.get(name)]

    def _add_table(self, table: Any) -> None:
        if type(table) not in (dict, defaultdict):
            raise Unfollowable(f"its state is of type {type(table).__name__}")
        if any(table is known for known, _ in self._tables):
            return
        states, others = runtime.loaded().read_table(table, self.parameters)
        self.columns.append(states)
        self._tables.append((table, self._add_namespace(others, frozenset())))

    def _add_namespace(self, namespace: dict[Any, Any], skipped: frozenset[str]) -> Saved:
        self._saved.append(saved := Saved(namespace, namespace.copy()))
        for name, value in saved.copy.items():
            if (kind := type(value)) is float or kind is int:
                continue
            if kind in _SWITCHES:
                self.switches.append(value)
            elif name not in skipped and name not in optim.STEP_HOOKS and not self._follow(value, _DEPTH):
                self._hidden.append((namespace, name))
        return saved

    def _follow(self, value: Any, depth: int) -> bool:
        kind = type(value)
        if kind in ATOMS:
            return True
        if kind in CONTAINERS or kind is tuple:
            return self._follow_container(value, depth)
        if isinstance(value, torch.Tensor):
            self.around.reachable.append(value)
        elif isinstance(value, Optimizer):
            return self._follow_optimizer(value)
        elif kind in _CALLABLES or (kind is MethodType and any(value.__self__ is x for x in self._optimizers)):
            function = getattr(value, "__func__", value)
            self.switches.append(getattr(function, "__code__", kind))
            self.around.add(function)
        elif isinstance(value, enum.Enum):
            self.switches.append(value)
        elif not isinstance(value, numbers.Number):
            return _is_plain_object(value) and self._follow_container(vars(value), depth)
        return True

    def _follow_container(self, value: Any, depth: int) -> bool:
        items = value
        if isinstance(value, dict):
            if len(value) > _MOST_NAMES or not ATOMS.issuperset(map(type, value)):
                return False
            items = value.values()
        elif len(value) > _MOST_ITEMS:
            return False
        # An entry for each parameter would be looked up by a position that is not the same in the trial.
        named = type(value) is dict and all(type(key) is str for key in value) if len(value) > 3 else True
        if not named and (len(value) in self.sizes or len(value) == len(self.parameters)):
            return False
        if type(value) is not tuple:
            self._saved.append(Saved(value, value.copy()))
            self.around.reachable.append(value)
        return ATOMS.issuperset(map(type, items)) or (depth > 0 and all(self._follow(x, depth - 1) for x in items))

    def _follow_optimizer(self, inner: Optimizer) -> bool:
        if any(inner is known for known in self._optimizers):
            return True
        if Saved(inner.param_groups, self.groups).has_changed() or optim.has_global_hooks():
            return False
        self._saved.append(Saved(inner.param_groups, inner.param_groups.copy()))
        self._add_optimizer(inner)
        return True


def _is_plain_object(value: Any) -> bool:
    """All its state is in its `__dict__`."""
    bases = type(value).__mro__[:-1]
    return (
        bool(bases)
        and all("__module__" in vars(x) and not vars(x).get("__slots__") for x in bases)
        and hasattr(value, "__dict__")
    )


def frozen(value: Any) -> Any:
    """A copy that compares by value. What cannot be copied equals only itself."""
    if isinstance(value, torch.Tensor):
        return (value.dtype, repr(value.tolist())) if value.numel() <= _MOST_NAMES else _Itself(value)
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
