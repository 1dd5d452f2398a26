"""Copies an optimizer whole. `deepcopy` would drop its own attributes, its gradients and its tensors' aliasing."""

from __future__ import annotations

import collections
import copy
import enum
import functools
import logging
import sys
import types
from typing import Any

import torch
from torch.optim import Optimizer

from ..compat import aten, distributed, optim
from ..frontends.optimizer.plain import step_in_a_block
from ..watch.kinds import Contents, of_type

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # a class that is written in Python has only the second flag
_SHARED = (type, types.FunctionType, types.ModuleType, enum.Enum, logging.Logger)


class Copy:
    """What cannot be copied, such as a function or a process group, is shared with the original."""

    def __init__(self, optimizer: Any) -> None:
        self.shared: list[Any] = []  # with the classes of what is copied
        self.storages: dict[int, torch.UntypedStorage] = {}  # by the key of each original
        self.tensors: list[torch.Tensor] = []
        self._copies: dict[int, tuple[Any, Any]] = {}  # by `id`: an original and its copy
        self._attribute = ""  # the innermost one that is being copied
        with torch.no_grad():
            self.optimizer = self._instance(optimizer)
        self._copies.clear()

    def _of(self, value: Any) -> Any:
        if type(value) in (type(None), bool, int, float, str):
            return value
        known = self._copies.get(id(value))
        if known and known[1] is not value:
            return known[1]
        return self._keep(value, value if known else self._make(value))

    def _of_attribute(self, name: str, value: Any) -> Any:
        outer, self._attribute = self._attribute, name
        made, self._attribute = self._of(value), outer
        return made

    def _keep(self, original: Any, made: Any) -> Any:
        self._copies[id(original)] = original, made
        if made is not original:
            self.shared.append(type(original))
        elif self._attribute:  # so the watcher follows it only if some code names it
            self.shared.append(types.SimpleNamespace(**{self._attribute: original}))
        return made

    def _make(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, (dict, list, set, collections.deque)):
            return self._container(value)
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            return tuple.__new__(kind, map(self._of, value))
        if kind is types.MethodType:
            return kind(self._of(value.__func__), self._of(value.__self__))
        if kind is functools.partial and value.func is step_in_a_block:
            return self._of(value.args[0])
        if kind is functools.partial:
            return kind(self._of(value.func), *self._of(value.args), **self._of(value.keywords))
        if kind in (bytearray, getattr(sys.modules.get("numpy"), "ndarray", None)):
            return value.copy()
        return self._instance(value) if isinstance(value, Optimizer) or _is_plain(value) else value

    def _container(self, value: Any) -> Any:
        made = self._keep(value, copy.copy(value))
        made.clear()
        for name, item in getattr(value, "__dict__", {}).items():
            vars(made)[name] = self._of_attribute(name, item)
        if isinstance(value, dict):
            for key, item in value.items():
                made[self._of(key)] = self._of(item)
            if isinstance(value, collections.defaultdict):
                made.default_factory = self._of(value.default_factory)
        else:
            (made.update if isinstance(value, set) else made.extend)(map(self._of, value))
        return made

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        made = self._keep(value, kind() if kind is types.SimpleNamespace else object.__new__(kind))
        for name, item in getattr(value, "__dict__", {}).items():
            if name in optim.STEP_HOOKS:
                vars(made)[name] = collections.OrderedDict()
            elif name != "step" or not optim.is_bound_to_its_optimizer(item):
                vars(made)[name] = self._of_attribute(name, item)
        for slot in (x for base in kind.__mro__[:-1] for x in vars(base).values()):
            is_slot = type(slot) is types.MemberDescriptorType and slot.__name__ != "__dict__"
            if is_slot and hasattr(value, slot.__name__):
                slot.__set__(made, self._of_attribute(slot.__name__, slot.__get__(value)))
        return made

    def _tensor(self, value: torch.Tensor) -> torch.Tensor:
        if parts := distributed.local_parts(value):
            made = type(value)(self._of(parts[1]), parts[0], requires_grad=value.requires_grad)  # type: ignore[call-overload]
        elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided:
            if (key := aten.storage_key(value)) not in self.storages:
                self.storages[key] = value.untyped_storage().clone()
            view = value.new_empty(0).set_(self.storages[key], value.storage_offset(), value.shape, value.stride())
            made = torch.nn.Parameter(view, requires_grad=False) if type(value) is torch.nn.Parameter else view
            made.requires_grad_(value.requires_grad)
        else:
            made = value.detach().clone().requires_grad_(value.requires_grad)
        self.tensors.append(self._keep(value, made))
        if type(value) in (torch.Tensor, torch.nn.Parameter) or parts:
            vars(made).update(self._of(vars(value)))
        if value.is_leaf and value.grad is not None:
            made.grad = self._of(value.grad)
        return made


def _is_plain(value: Any) -> bool:
    """A finalizer would run for the copy too."""
    kind = type(value)
    if isinstance(value, _SHARED) or hasattr(kind, "__del__") or kind is object:
        return False
    is_in_python = all(
        base.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) == _HEAP_TYPE and "__new__" not in vars(base)
        for base in kind.__mro__[:-1]
    )
    return kind is types.SimpleNamespace or (is_in_python and of_type(kind, object).contents is not Contents.EXEMPT)
