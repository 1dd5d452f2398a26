"""Says how the instances of each type are watched. Those of a native type that is not listed here are refused."""

from __future__ import annotations

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import io
import logging
import operator
import random
import re
import struct
import sys
import types
import weakref
from abc import ABC
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from ..compat import aten, distributed
from .authors import Author, author_of, is_library_class, is_own_class


class Contents(IntEnum):
    """What an object holds besides its attributes, or what a location in a snapshot is."""

    NOTHING = 0
    EXEMPT = 1  # nothing of it is watched, not even its attributes
    OPAQUE = 2  # state that cannot be watched
    TUPLE = 3
    LIST = 4
    DEQUE = 5
    SET = 6
    DICT = 7
    ARRAY = 8
    NAMESPACE = 9  # all attributes of an object, a class or a module
    VARIABLE = 10  # one attribute of a class, or one global
    SLOT = 11  # one attribute that a descriptor gets and sets, or a closure's cell


class TypeFacts(NamedTuple):
    contents: Contents
    is_library: bool
    # For each slot: its descriptor, its name, and whether only code that names it can reach its value.
    slots: tuple[tuple[Any, str, bool], ...] = ()
    # Lists what else an instance holds, or gives None for an instance that cannot be watched.
    parts: Callable[[Any], list[Any] | None] | None = None
    is_switch: bool = False  # code may branch on which instance it is given, as on a dtype or an enum's member
    computes_names: bool = False  # an instance gets attributes by a name that it holds, as an `attrgetter` does
    is_plain: bool = False  # its `__dict__` is all that an instance holds, so a copy of that can stand for it


_CONTAINERS = {
    tuple: Contents.TUPLE,
    list: Contents.LIST,
    collections.deque: Contents.DEQUE,
    set: Contents.SET,
    frozenset: Contents.SET,
    dict: Contents.DICT,
    bytearray: Contents.ARRAY,
    array.array: Contents.ARRAY,
}
_SWITCHES = (enum.Enum, torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
# Instances of these native types never change.
_CONSTANTS: tuple[type, ...] = (int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented))
_CONSTANTS += (decimal.Decimal, datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, re.Pattern)
_CONSTANTS += (struct.Struct, types.CodeType, types.GenericAlias, types.UnionType, operator.itemgetter)
_CONSTANTS += (types.GetSetDescriptorType, types.MemberDescriptorType, type(vars(ABC)["_abc_impl"]))
_CONSTANTS += (type(vars(TypeFacts)["contents"]), torch.device, torch.finfo, torch.iinfo)
_CONSTANTS += _SWITCHES[1:]
# These need no watching. They only write output or never change, or else a use that changes them fails the speculation.
_EXEMPT: tuple[type, ...] = (logging.Manager, logging.Handler, dataclasses.Field)
_EXEMPT += (torch.Generator, torch.Stream, torch.Event, *aten.operator_types())
# These native types hold only the objects that are named here. The snapshot reads each without a thread state, so its
# descriptor must neither raise nor make an object.
_MEMBERS = {
    types.MethodType: ("__func__", "__self__"),
    types.MethodWrapperType: ("__self__",),
    types.SimpleNamespace: (),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    super: ("__self__",),
    collections.defaultdict: ("default_factory",),
    random.Random.__mro__[1]: (),  # its state is not watched, since a draw fails the speculation
    object: (),
}
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_BY_NAME = (operator.attrgetter, operator.methodcaller)
_CACHE = type(functools.cache(len))


def of_type(kind: type, native: type) -> TypeFacts:
    """`native` is the nearest base of `kind` that is not written in Python."""
    facts = functools.partial(TypeFacts, is_library=is_library_class(kind), is_switch=issubclass(kind, _SWITCHES))
    if _is_native_enum(kind):
        return facts(Contents.EXEMPT, is_switch=True)
    if is_own_class(kind) or issubclass(kind, _EXEMPT + _loaded("torch.distributed", "ProcessGroup", "DeviceMesh")):
        return facts(Contents.EXEMPT)
    if issubclass(kind, distributed.sharding_types()):
        return facts(Contents.EXEMPT)
    if issubclass(native, _loaded("numpy.random", "RandomState", "Generator", "BitGenerator")):
        return facts(Contents.EXEMPT)
    own = [x for base in kind.__mro__ if not issubclass(native, base) for x in vars(base).values()]
    slots = [(x, sys.intern(x.__name__), True) for x in own if type(x) is types.MemberDescriptorType]
    slots += [(vars(native)[name], name, False) for name in _MEMBERS.get(native, ())]
    if issubclass(kind, torch.Tensor):
        slots.append((aten.tensor_property("requires_grad"), "requires_grad", True))
    facts = functools.partial(facts, slots=tuple(slots))
    if contents := next((contents for base, contents in _CONTAINERS.items() if issubclass(native, base)), None):
        return facts(contents)
    if issubclass(native, _loaded("numpy", "ndarray")):
        return facts(Contents.ARRAY, slots=(*slots, (vars(native)["base"], "base", True)), parts=_parts_of_array)
    if kind is types.SimpleNamespace or (native is object and not is_library_class(kind)):
        return facts(Contents.NOTHING, is_plain=not slots and kind.__dictoffset__ != 0)
    if native in _MEMBERS or issubclass(native, (*_CONSTANTS, *_loaded("numpy", "number", "bool_", "dtype"))):
        return facts(Contents.NOTHING)
    if issubclass(kind, torch.Tensor):
        return facts(Contents.NOTHING)
    if issubclass(native, _VIEWS + _BY_NAME):
        return facts(Contents.NOTHING, parts=gc.get_referents, computes_names=native in _BY_NAME)
    if issubclass(native, weakref.ref):
        return facts(Contents.NOTHING, parts=lambda reference: [weakref.ref.__call__(reference)])
    if issubclass(native, (io.FileIO, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)):
        return facts(Contents.NOTHING, parts=_parts_of_file)
    if native is _CACHE:
        return facts(Contents.NOTHING, parts=_parts_of_cache)
    return facts(Contents.NOTHING if _is_library_function(native) else Contents.OPAQUE)


def _is_native_enum(kind: type) -> bool:
    """pybind11 keeps the members of an enum, such as `ReduceOp.SUM`, under this name."""
    return type(kind).__name__ == "pybind11_type" and "__entries" in vars(kind)


def _is_library_function(native: type) -> bool:
    """True for a stateless callable such as a ufunc. A weak proxy or a database's connection is callable too."""
    is_known = str(native.__module__).partition(".")[0] in ("builtins", "numpy", "torch")
    return is_known and native not in weakref.ProxyTypes and any("__call__" in vars(base) for base in native.__mro__)


def _loaded(module: str, *names: str) -> tuple[type, ...]:
    """Those of the module's classes that are loaded. The others have no instances, so nothing is imported for them."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if isinstance(kind, type))


def _parts_of_array(given: Any) -> list[Any] | None:
    return None if given.dtype.hasobject else []


def _parts_of_file(file: io.IOBase) -> list[Any] | None:
    """Refuses a file that cannot be written. It is input, and each row would read another part of it."""
    return [] if file.closed or file.writable() else None


def _parts_of_cache(function: Any) -> list[Any] | None:
    """Refuses the cache of a user's function, since what a speculation put into it could not be taken out again."""
    code = getattr(function.__wrapped__, "__code__", None)
    return [] if code and author_of(code) is not Author.USER else None
