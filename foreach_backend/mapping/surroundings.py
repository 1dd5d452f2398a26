"""What a function can reach besides its arguments, so that a dropped trial leaves no trace there."""

from __future__ import annotations

import dis
import functools
import itertools
import operator
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import torch

CONTAINERS = frozenset((list, dict, set, deque, defaultdict, OrderedDict))
ATOMS = frozenset((NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, range))
_INERT = ATOMS | {ModuleType, type(torch.Tensor.add)}
_DEPTH = 4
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
            (self.container.extend if isinstance(self.container, (list, deque)) else self.container.update)(self.copy)


class Surroundings:
    def __init__(self) -> None:
        self.reachable: list[Any] = []  # tensors and containers
        self.compares = False  # some code may compare two objects by `is`
        self.attributes: tuple[str, ...] = ()  # that some code names
        self.refusal: str | None = None
        self.containers: list[Saved] = []
        self._variables: list[tuple[Any, str, Any]] = []  # a cell, a class or a namespace; a name; its value
        self._generators: list[tuple[Any, Any]] = []
        self._seen: set[tuple[int, int]] = set()

    def add(self, value: Any, names: tuple[str, ...] = (), depth: int = _DEPTH) -> None:
        """Of an object, only the attributes in `names` are followed."""
        kind = type(value)
        if kind in _INERT:
            return
        if isinstance(value, torch.Tensor):
            return self.reachable.append(value)
        if depth <= 0 or (visit := (id(value), 0 if kind in CONTAINERS else id(names))) in self._seen:
            return
        self._seen.add(visit)
        if kind is FunctionType:
            self._add_function(value, (), depth)
        elif kind is MethodType and type(value.__func__) is FunctionType:
            self._add_function(value.__func__, (value.__self__,), depth)
        elif kind is BuiltinFunctionType:
            self.add(value.__self__, (), depth)
        elif kind is functools.partial:
            self._add_items((value.func, *value.args, *value.keywords.values()), names, depth + 1)
        elif kind in CONTAINERS:
            self.reachable.append(value)
            self.containers.append(Saved(value, value.copy()))
            self._add_items(value.values() if isinstance(value, dict) else value, names, depth)
        elif kind is tuple:
            self._add_items(value, names, depth)
        elif isinstance(value, Iterator):
            self.refusal = "it may advance an iterator"
        elif isinstance(value, random.Random):
            self._generators.append((value, value.gauss_next))  # type: ignore[attr-defined]
        else:
            self._add_object(value, names, depth)

    def add_method(self, function: Any, owner: type) -> None:
        if type(function) is FunctionType:
            self._add_function(function, (owner,), _DEPTH)

    def took_something(self) -> bool:
        """What is taken out of a container is meant for one row."""
        if not (self.containers or self._generators):
            return False
        shrunk = any(len(saved.container) < len(saved.copy) for saved in self.containers)
        return shrunk or any(generator.gauss_next is not spare for generator, spare in self._generators)

    def is_current(self) -> bool:
        if self._generators or any(map(Saved.has_changed, self.containers)):
            return False
        return all(_read(holder, name) is value for holder, name, value in self._variables)

    def restore(self) -> None:
        for saved in self.containers:
            saved.restore()
        for generator, spare in self._generators:
            generator.gauss_next = spare
        for holder, name, value in self._variables:
            if _read(holder, name) is value:
                continue
            if type(holder) is dict:
                holder.pop(name) if value is _UNSET else holder.update({name: value})
            else:
                delattr(holder, name) if value is _UNSET else setattr(holder, name, value)

    def _add_items(self, items: Any, names: tuple[str, ...], depth: int) -> None:
        if len(items) > _MOST_FOLLOWED:
            return self.reachable.extend(items)
        for item in items:
            self.add(item, names, depth - 1)

    def _add_variables(self, holder: Any, chosen: Iterable[str], names: tuple[str, ...], depth: int) -> None:
        for name in chosen:
            self._variables.append((holder, name, value := _read(holder, name)))
            if type(value) not in _INERT and value is not _UNSET:
                self.add(value, names, depth - 1)

    def _add_function(self, function: FunctionType, bound: tuple[Any, ...], depth: int) -> None:
        while type(inner := getattr(function, "__wrapped__", None)) is FunctionType and _is_torch(function.__globals__):
            function = inner
        if _is_torch(function.__globals__):
            return
        use = _use_of(function.__code__)
        self.compares |= use.compares
        self.attributes += use.attributes
        self._add_variables(function.__globals__, use.globals, use.attributes, depth)
        for cell in function.__closure__ or ():
            self._add_variables(cell, ("cell_contents",), use.attributes, depth)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._add_items((*defaults, *bound), use.attributes, depth)
        if type(inner) is FunctionType and depth > 1:
            self._add_function(inner, bound, depth - 1)

    def _add_object(self, value: Any, names: tuple[str, ...], depth: int) -> None:
        is_class = isinstance(value, type)
        if not is_class and type(namespace := getattr(value, "__dict__", None)) is dict:
            self._add_variables(namespace, names, names, depth)
        for owner in value.__mro__[:-1] if is_class else type(value).__mro__[:-1]:
            namespace = vars(owner)
            for name in namespace.keys() & {*names, "__call__"}:
                member = getattr(namespace[name], "__func__", namespace[name])
                if type(member) is FunctionType:
                    self._add_function(member, (value,), depth)
                else:
                    self._add_variables(owner, (name,), names, depth)


def _read(holder: Any, name: str) -> Any:
    if type(holder) is not CellType:
        return (holder if type(holder) is dict else vars(holder)).get(name, _UNSET)
    try:
        return holder.cell_contents
    except ValueError:
        return _UNSET


def _is_torch(namespace: Mapping[str, Any]) -> bool:
    """Torch's own functions keep nothing that a trial could change."""
    return str(namespace.get("__name__")).startswith(("torch.", "foreach_backend."))


class _Use(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    compares: bool


@functools.lru_cache(1024)
def _use_of(code: CodeType) -> _Use:
    instructions = list(dis.get_instructions(code))
    inner = [_use_of(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    global_names = {x.argval for x in instructions if x.opname.endswith("_GLOBAL")}
    attributes = {x.argval for x in instructions if x.opname.endswith(("_ATTR", "_METHOD")) and type(x.argval) is str}
    compares = any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in itertools.pairwise(instructions))
    return _Use(
        tuple(global_names.union(*(use.globals for use in inner))),
        tuple(attributes.union(*(use.attributes for use in inner))),
        compares or any(use.compares for use in inner),
    )
