"""What a shadow has in place of the optimizer's `state` and of each group's `params`.

Both hold only the representatives. A use that would need the other parameters fails the speculation.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn

import torch

from ... import reasons
from ...jit import runtime
from ..speculation import fail

ABSENT: Any = ...  # the entry of a parameter that has no state, as the runtime's `read_table` gives it
_GET_ITER = dis.opmap["GET_ITER"]


class Table(MutableMapping[Any, Any]):
    """Stands for a `state`. It holds the representatives' entries, and those that belong to no parameter."""

    written = False  # some parameter's entry has been added, replaced or removed

    def __init__(self, real: dict[Any, Any], others: dict[Any, Any]) -> None:
        self.address = runtime.load().address  # `hash` or `id` of a proxy would fail the speculation
        self._factory = getattr(real, "default_factory", None)
        self._others = others
        self._kind = type(real)
        self.states: dict[int, Any] = {}  # by the address of each parameter
        self._count = len(real) - len(others)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance` takes this for the real table
        return self._kind

    def _peek(self, key: Any) -> Any:
        if (address := self.address(key)) in self.states:
            return self.states[address]
        if isinstance(key, torch.Tensor):
            fail(reasons.FOREIGN_STATE)
        return self._others.get(key, ABSENT)

    def __getitem__(self, key: Any) -> Any:
        if (state := self.states.get(self.address(key), ABSENT)) is ABSENT and (state := self._peek(key)) is ABSENT:
            if self._factory is None:
                raise KeyError(key)
            state = self[key] = self._factory()
        return state

    def __contains__(self, key: object) -> bool:
        return self._peek(key) is not ABSENT

    def get(self, key: Any, default: Any = None) -> Any:
        return default if (state := self._peek(key)) is ABSENT else state

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, *default: Any) -> Any:  # type: ignore[override]
        if key not in self:
            return {}.pop(key, *default)
        state = self[key]
        del self[key]
        return state

    def __setitem__(self, key: Any, state: Any) -> None:
        self._peek(key)
        if isinstance(key, torch.Tensor):
            self.states[self.address(key)] = state
            self.written = True
        else:
            self._others[key] = state

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        if isinstance(key, torch.Tensor):
            self[key] = ABSENT
        else:
            del self._others[key]

    def __iter__(self) -> Iterator[Any]:
        fail(reasons.USES_ALL_STATE)

    def __len__(self) -> int:
        if self.written:
            fail(reasons.COUNTS_STATE)
        return self._count + len(self._others)


class Parameters(list[Any]):
    """Stands for a group's `params`. It has the real length, but holds only representatives and both its ends."""

    def __init__(self, whole: int) -> None:
        self.whole = whole

    def __len__(self) -> int:
        return self.whole

    def __getitem__(self, index: Any) -> Any:
        if index not in (0, -1) and list.__len__(self) < self.whole:
            fail(reasons.USES_POSITION)
        return list.__getitem__(self, index)

    def __iter__(self) -> Iterator[Any]:
        """Under `enumerate` or `zip` the representatives would get the wrong positions. A `for` asks for none."""
        caller = sys._getframe(1)
        code = caller.f_code
        if code.co_code[caller.f_lasti] != _GET_ITER and list.__len__(self) < self.whole:
            if "enumerate" in code.co_names or "zip" in code.co_names:
                fail(reasons.USES_POSITION)
        return list.__iter__(self)


def _refuse_change(*args: Any, **kwargs: Any) -> NoReturn:
    fail(reasons.CHANGES_PARAMETERS)


for _name in "append clear extend insert pop remove reverse sort __setitem__ __delitem__ __iadd__ __imul__".split():
    setattr(Parameters, _name, _refuse_change)
