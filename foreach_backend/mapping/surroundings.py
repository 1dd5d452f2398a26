"""What a function can reach besides its arguments, so that a dropped trial leaves no trace there."""

from __future__ import annotations

import functools
import operator
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import torch

from ..private import aten
from .bytecode import Use, use_of

CONTAINERS = frozenset((list, dict, set, deque, defaultdict, OrderedDict))
ATOMS = frozenset((NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, range))
INERT = ATOMS | {type(torch.Tensor.add)}
# These keep nothing that a trial could change.
_LIBRARIES = frozenset(("torch", "numpy", "foreach_backend", *sys.stdlib_module_names)) - {"__main__", "test"}
_DEPTH = 6
_MOST_FOLLOWED = 32  # items of one container
_UNSET = object()


class Saved(NamedTuple):
    container: Any
    copy: Any

    def has_changed(self) -> bool:
        now, before = self
        return len(now) != len(before) or not self.has_only_grown()

    def has_only_grown(self) -> bool:
        now, before = self
        if isinstance(now, set):
            return bool(now >= before)
        if isinstance(now, dict) and any(map(operator.is_not, now.values(), before.values())):
            return False
        return len(now) >= len(before) and not any(map(operator.is_not, now, before))

    def restore(self) -> None:
        if self.has_changed():
            self.container.clear()
            if isinstance(self.container, dict):
                for key, value in self.copy.items():
                    self.container[key] = value
            else:
                (self.container.update if isinstance(self.container, set) else self.container.extend)(self.copy)


class _Variable(NamedTuple):
    holder: Any  # a namespace, a cell, a class, or an object with slots
    name: str
    value: Any

    def now(self) -> Any:
        return _read(self.holder, self.name)

    def restore(self) -> None:
        holder, name, value = self
        if type(holder) is dict:
            holder.pop(name) if value is _UNSET else holder.update({name: value})
        else:
            name = "cell_contents" if type(holder) is CellType else name
            delattr(holder, name) if value is _UNSET else setattr(holder, name, value)


class Surroundings:
    def __init__(self) -> None:
        self.reachable: list[Any] = []  # tensors and containers
        self.compares = False  # some code may compare two objects by `is`
        self.attributes: tuple[str, ...] = ()  # that some code names
        self._uses: list[Use] = []
        self._containers: list[tuple[Saved, str]] = []  # each with the name that led to it
        self._variables: list[_Variable] = []
        self._generators: list[tuple[Any, Any]] = []
        self._seen: set[Hashable] = set()
        self._has_iterator = self._is_partial = False

    def add(self, value: Any, names: tuple[str, ...] = (), depth: int = _DEPTH, via: str = "") -> None:
        """Of an object, only the attributes in `names` are followed."""
        kind = type(value)
        if kind in INERT:
            return
        if isinstance(value, torch.Tensor):
            return self.reachable.append(value)
        if depth <= 0:
            self._is_partial |= kind is not FunctionType
        elif kind is FunctionType:
            self._add_function(value, (), depth)
        elif self._is_new(value, names):
            self._add_other(value, names, depth, via)

    def add_method(self, function: Any, owner: type) -> None:
        if type(function) is FunctionType:
            self._add_function(function, (owner,), _DEPTH)

    def refusal(self) -> str | None:
        if self._has_iterator:
            return "it may advance an iterator"
        return "it may compare a row's tensor with another by `is`" if self.compares and self._is_partial else None

    def took_something(self) -> bool:
        """What is taken out of a container is meant for one row."""
        if not (self._containers or self._generators):
            return False
        shrunk = any(len(saved.container) < len(saved.copy) for saved, _ in self._containers)
        return shrunk or any(generator.gauss_next is not spare for generator, spare in self._generators)

    def feedback(self) -> dict[Hashable, Any]:
        """The new values of what has changed, and is read too. The rest only counts or collects."""
        found: dict[Hashable, Any] = {}
        for at, variable in enumerate(self._variables):
            if (now := variable.now()) is not variable.value and self._reads(variable.name):
                found[variable.name, at] = now
        for at, (saved, name) in enumerate(self._containers):
            if saved.has_changed() and self._reads(name) > 1:
                found[name, ~at] = saved.container
        return found

    def changed_a_table(self) -> bool:
        return any(isinstance(saved.container, dict) and saved.has_changed() for saved, _ in self._containers)

    def is_current(self) -> bool:
        if self._generators or any(saved.has_changed() for saved, _ in self._containers):
            return False
        for holder, name, value in self._variables:
            if (holder.get(name, _UNSET) if type(holder) is dict else _read(holder, name)) is not value:
                return False
        return True

    def restore(self) -> None:
        for saved, _ in self._containers:
            saved.restore()
        for generator, spare in self._generators:
            generator.gauss_next = spare
        for variable in self._variables:
            if variable.now() is not variable.value:
                variable.restore()

    def _reads(self, name: str) -> int:
        return sum(use.reads[name] for use in self._uses)

    def _is_new(self, value: Any, context: Any) -> bool:
        visit = id(value), id(context)
        return visit not in self._seen and not self._seen.add(visit)  # type: ignore[func-returns-value]

    def _add_other(self, value: Any, names: tuple[str, ...], depth: int, via: str) -> None:
        kind = type(value)
        if kind is ModuleType:
            if not _is_library(value.__name__):
                self._add_variables(vars(value), vars(value).keys() & names, names, depth)
        elif kind is MethodType and type(value.__func__) is FunctionType:
            self._add_function(value.__func__, (value.__self__,), depth)
        elif kind is BuiltinFunctionType:
            self.add(value.__self__, (), depth, via)
        elif kind is functools.partial:
            self._add_items((value.func, *value.args, *value.keywords.values()), names, depth + 1, via)
        elif isinstance(value, (list, dict, set, deque)):
            self.reachable.append(value)
            copy = (
                dict(value.items()) if isinstance(value, dict) else set(value) if isinstance(value, set) else [*value]
            )
            self._containers.append((Saved(value, copy), via))
            self._add_items(copy.values() if isinstance(copy, dict) else copy, names, depth, via)
        elif isinstance(value, tuple):
            self._add_items(value, names, depth, via)
        elif isinstance(value, Iterator):
            self._has_iterator = True
        elif isinstance(value, random.Random):
            self._generators.append((value, value.gauss_next))  # type: ignore[attr-defined]
        else:
            self._add_object(value, names, depth)

    def _add_items(self, items: Any, names: tuple[str, ...], depth: int, via: str = "") -> None:
        if len(items) > _MOST_FOLLOWED:
            self._is_partial |= not (INERT | {torch.Tensor, torch.nn.Parameter}).issuperset(map(type, items))
            return self.reachable.extend(items)
        for item in items:
            self.add(item, names, depth - 1, via)

    def _add_variables(self, holder: Any, chosen: Iterable[str], names: tuple[str, ...], depth: int) -> None:
        for name in chosen:
            self._variables.append(_Variable(holder, name, value := _read(holder, name)))
            if type(value) not in INERT and value is not _UNSET:
                self.add(value, names, depth - 1, name)

    def _add_function(self, function: FunctionType, bound: tuple[Any, ...], depth: int) -> None:
        if not self._is_new(function, bound[0] if bound else None):
            return
        if not _is_library(function.__globals__.get("__name__")):
            self._uses.append(use := use_of(function.__code__))
            self.compares |= use.compares
            self.attributes += use.attributes
            self._add_variables(function.__globals__, use.globals, use.attributes, depth)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
                self._add_variables(cell, (name,), use.attributes, depth)
            if given := (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *bound):
                self._add_items(given, use.attributes, depth)
        if type(inner := getattr(function, "__wrapped__", None)) is FunctionType:
            self._add_function(inner, bound, depth)

    def _add_object(self, value: Any, names: tuple[str, ...], depth: int) -> None:
        is_class = isinstance(value, type)
        if not is_class and type(namespace := getattr(value, "__dict__", None)) is dict:
            self._add_variables(namespace, names, names, depth)
        if isinstance(value, torch.nn.Module):
            self._is_partial = True  # its methods and indices lead to parameters too
            for members in aten.members_of(value):
                self._add_variables(members, members.keys() & names, names, depth)
        for owner in value.__mro__ if is_class else type(value).__mro__:
            namespace = vars(owner)
            for name in () if _is_library(owner.__module__) else namespace.keys() & {*names, "__call__"}:
                member = namespace[name]
                member = member.fget if type(member) is property else getattr(member, "__func__", member)
                if type(member) is FunctionType:
                    self._add_function(member, (value,), depth)
                elif type(member) is not MemberDescriptorType:
                    self._add_variables(owner, (name,), names, depth)
                elif not is_class:
                    self._add_variables(value, (name,), names, depth)


def _read(holder: Any, name: str) -> Any:
    if type(holder) is dict:
        return holder.get(name, _UNSET)
    if isinstance(holder, type):
        return vars(holder).get(name, _UNSET)
    try:
        return holder.cell_contents if type(holder) is CellType else getattr(holder, name)
    except (AttributeError, ValueError):
        return _UNSET


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES
