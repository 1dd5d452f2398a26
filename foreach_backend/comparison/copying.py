"""Copies an optimizer whole. `deepcopy` would drop its own attributes, its gradients and its tensors' aliasing."""

from __future__ import annotations

import collections
import copy
import enum
import functools
import logging
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from ..compat import aten, distributed, optim, subclasses
from ..frontends.optimizer.plain import step_in_a_block
from ..watch.kinds import Contents, of_type

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # a class that is written in Python has only the second flag
_SHARED = (type, types.FunctionType, types.ModuleType, enum.Enum, logging.Logger)


class Copy:
    """What cannot be copied, such as a function or a process group, is shared with the original."""

    def __init__(self, optimizer: Any, drops_patch: bool = False) -> None:
        """With `drops_patch`, a `step` that was set on the instance is left out."""
        self._drops_patch = drops_patch
        self._gradients: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []  # a tensor, its own, the original
        self.shared: list[Any] = []  # with the classes of what is copied
        self.storages: dict[int, torch.UntypedStorage] = {}  # by the key of each original
        self.tensors: list[torch.Tensor] = []
        self._copies: dict[int, tuple[Any, Any]] = {}  # by `id`: an original and its copy
        self._attribute = ""  # the innermost one that is being copied
        with torch.no_grad():
            self.optimizer = self._instance(optimizer)
        self._copies.clear()
        self.devices = {p.device for group in optimizer.param_groups for p in group["params"]}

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
            elif name != "step" or not (
                optim.is_bound_to_its_optimizer(item) or (self._drops_patch and hasattr(kind, name))
            ):
                vars(made)[name] = self._of_attribute(name, item)
        self._copy_slots(value, made)
        return made

    def _tensor(self, value: torch.Tensor) -> torch.Tensor:
        if parts := distributed.local_parts(value):
            made = type(value)(self._of(parts[1]), parts[0], requires_grad=value.requires_grad)  # type: ignore[call-overload]
        elif subclasses.is_a_wrapper(value):
            made = subclasses.rewrapped(value, self._of)
        elif subclasses.has_own_memory(value):
            plain = subclasses.as_plain(value)
            if (key := aten.storage_key(plain)) not in self.storages:
                self.storages[key] = plain.untyped_storage().clone()
            view = plain.new_empty(0).set_(self.storages[key], plain.storage_offset(), plain.shape, plain.stride())
            made = subclasses.with_class_of(value, view)
        else:
            made = value.detach().clone().requires_grad_(value.requires_grad)
        self.tensors.append(self._keep(value, made))
        for name, item in vars(value).items():
            if name not in vars(made):
                vars(made)[name] = self._of(item)
        self._copy_slots(value, made, lambda name: not hasattr(made, name))
        if value.is_leaf and value.grad is not None:
            made.grad = self._of(value.grad)
            self._gradients.append((made, made.grad, value.grad))
        return made

    def _copy_slots(self, value: Any, made: Any, is_wanted: Callable[[str], bool] = bool) -> None:
        for slot in (x for base in type(value).__mro__[:-1] for x in vars(base).values()):
            is_slot = type(slot) is types.MemberDescriptorType and slot.__name__ != "__dict__"
            if is_slot and hasattr(value, slot.__name__) and is_wanted(slot.__name__):
                slot.__set__(made, self._of_attribute(slot.__name__, slot.__get__(value)))

    @torch.no_grad()
    def give_gradients(self, nudges: bool = False) -> None:
        """Undoes what a step has done to the gradients. With `nudges` they are then off in their last bit."""
        for at, (p, own, original) in enumerate(self._gradients):
            if _has_lost_its_memory(own, original):
                self._gradients[at] = p, (own := original.clone()), original
            p.grad = own.copy_(original)
            if nudges and own.is_floating_point():
                own.mul_(1 + torch.finfo(own.dtype).eps)


def _has_lost_its_memory(own: torch.Tensor, original: torch.Tensor) -> bool:
    """A step may free a gradient by giving it other data, or by shrinking its storage."""
    if (own.shape, own.dtype, own.device) != (original.shape, original.dtype, original.device):
        return True
    return subclasses.has_own_memory(own) and (own.untyped_storage().nbytes() < own.nbytes or 0 in own.stride())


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
