"""Finds all the Python state of an optimizer: what a trial can follow, and what must be hidden from it."""

from __future__ import annotations

import enum
import functools
import numbers
from collections import defaultdict
from collections.abc import Hashable
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer

from ..jit import runtime
from ..mapping.surroundings import ATOMS, CONTAINERS, Saved, Surroundings
from ..private import optim
from .views import Tripwire

_SWITCHES = frozenset((bool, NoneType, str))
_CALLABLES = frozenset((FunctionType, BuiltinFunctionType, functools.partial, type))
_NOT_DATA = frozenset(("state", "param_groups", "step")) | optim.CHECKPOINT_HOOKS | optim.STEP_HOOKS
_MOST_ITEMS, _MOST_NAMES, _DEPTH = 16, 64, 4


class Unfollowable(Exception):
    """The message says why there can be no trial."""


class Survey:
    """Where an optimizer keeps things. It holds for as long as only numbers change there."""

    def __init__(self, optimizer: Optimizer, step: optim.Step, sizes: list[int]) -> None:
        self.step, self.sizes = step, sizes
        self.groups = optimizer.param_groups
        self.switches: list[Hashable] = []  # settings that may steer the step
        self.around = Surroundings()
        self.containers: list[Any] = [self.groups]
        self.tables: list[list[dict[str, Any]]] = []  # the namespaces that have each table as their `state`
        self.others: list[dict[Any, Any]] = []  # of each table, a copy of the entries that belong to no parameter
        self.hidden: list[tuple[dict[Any, Any], Any, Tripwire]] = []
        self._optimizers: list[Optimizer] = []
        self._followed: list[Any] = []  # so that no other object takes the address of one
        self._add_optimizer(optimizer)
        for group in self.groups:
            if type(group) is not dict:
                raise Unfollowable(f"a parameter group is of type {type(group).__name__}")
            self._add_namespace(group, frozenset(("params",)))
        self.around.add_method(step, type(optimizer))
        if refusal := self.around.refusal():
            raise Unfollowable(refusal)

    def _hide(self, namespace: dict[Any, Any], name: Any) -> None:
        self.hidden.append((namespace, name, Tripwire(f"it uses `{name}`, which cannot be followed")))

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.append(optimizer)
        if any(vars(base).get("__slots__") for base in type(optimizer).__mro__):
            raise Unfollowable("it keeps attributes in slots")
        namespace = vars(optimizer)
        if "state" in namespace:
            self._add_table(namespace)
        self._add_namespace(namespace, _NOT_DATA)
        for name in optim.STEP_HOOKS & namespace.keys():  # those of an inner step would see only a few parameters
            self.containers.append(namespace[name])
            if namespace[name]:
                self._hide(namespace, name)

    def _add_table(self, holder: dict[str, Any]) -> None:
        table = holder["state"]
        if type(table) not in (dict, defaultdict):
            raise Unfollowable(f"its state is of type {type(table).__name__}")
        for holders in self.tables:
            if holders[0]["state"] is table:
                return holders.append(holder)
        self.tables.append([holder])
        self.others.append(runtime.loaded().read_table(table, [])[1])
        self._add_namespace(self.others[-1], frozenset())

    def _add_namespace(self, namespace: dict[Any, Any], skipped: frozenset[str]) -> None:
        self.containers.append(namespace)
        for name, value in namespace.items():
            if type(value) in _SWITCHES:
                self.switches.append(value)
            elif name not in skipped and not self._follow(value, _DEPTH):
                self._hide(namespace, name)

    def _follow(self, value: Any, depth: int) -> bool:
        kind = type(value)
        self._followed.append(value)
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
            self.switches.append(getattr(function, "__code__", None) or id(function))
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
        if not named and (len(value) in self.sizes or len(value) == sum(self.sizes)):
            return False
        if type(value) is not tuple:
            self.containers.append(value)
            self.around.reachable.append(value)
        return ATOMS.issuperset(map(type, items)) or (depth > 0 and all(self._follow(x, depth - 1) for x in items))

    def _follow_optimizer(self, inner: Optimizer) -> bool:
        if any(inner is known for known in self._optimizers):
            return True
        if Saved(inner.param_groups, self.groups).has_changed() or optim.has_global_hooks():
            return False
        self.containers.append(inner.param_groups)
        self._add_optimizer(inner)
        return True


def _is_plain_object(value: Any) -> bool:
    """All its state is in its `__dict__`."""
    bases = [base for base in type(value).__mro__[:-1] if base is not SimpleNamespace]
    return all("__module__" in vars(x) and not vars(x).get("__slots__") for x in bases) and hasattr(value, "__dict__")
