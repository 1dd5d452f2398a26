"""What the native watcher asks about a code object, a type or a module that it meets for the first time."""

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
    """Shows the runtime how a class that is written in Python differs from a native one."""


class Power(IntEnum):
    """What code can do that gets hold of a certain function, under whatever name."""

    COMPUTES_NAMES = 0
    COMPARES = 1  # by `is`
    REACHES_ANYTHING = 2


def powers() -> Iterator[tuple[Any, Power]]:
    by_name = (getattr, setattr, delattr, vars, operator.attrgetter, operator.methodcaller)
    anything = (globals, eval, exec, __import__, sys._getframe, inspect.currentframe, inspect.stack)
    yield from ((x, Power.COMPUTES_NAMES) for x in (*by_name, inspect.getmembers, inspect.getattr_static))
    yield from ((x, Power.COMPARES) for x in (operator.is_, operator.is_not))
    yield from ((x, Power.REACHES_ANYTHING) for x in (*anything, gc.get_objects, gc.get_referrers, gc.get_referents))
