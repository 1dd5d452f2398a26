"""Gathers what the native watcher calls when it meets a code object, a type or a module for the first time."""

from __future__ import annotations

import gc
import inspect
import operator
import sys
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

from ..compat import aten
from .authors import is_library_module
from .bytecode import imported_by, of_code
from .kinds import of_type

__all__ = ["PythonClass", "imported_by", "is_library_module", "of_code", "of_type", "set_dynamo_callback"]

set_dynamo_callback = aten.dynamo_callback_setter()


class PythonClass:
    """The runtime compares a type's C slots with this class's, to tell whether that type is written in Python."""


class Power(IntEnum):
    """What a function lets its caller do. The watcher knows it by its identity, under whatever name it is reached."""

    COMPUTES_NAMES = 0  # use an attribute that its code does not name
    COMPARES = 1  # compare two objects by `is`
    REACHES_ANYTHING = 2  # get at variables that the watcher does not follow


def powers() -> Iterator[tuple[Any, Power]]:
    by_name = (getattr, setattr, delattr, vars, operator.attrgetter, operator.methodcaller)
    anything = (globals, eval, exec, __import__, sys._getframe, inspect.currentframe, inspect.stack)
    yield from ((x, Power.COMPUTES_NAMES) for x in (*by_name, inspect.getmembers, inspect.getattr_static))
    yield from ((x, Power.COMPARES) for x in (operator.is_, operator.is_not))
    yield from ((x, Power.REACHES_ANYTHING) for x in (*anything, gc.get_objects, gc.get_referrers, gc.get_referents))
