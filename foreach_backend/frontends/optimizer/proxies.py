"""What a step finds in a speculation in place of its `state`, its lists of parameters, and what it must not use."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NoReturn

import torch

from ... import reasons
from ...jit import runtime
from ..speculation import fail

ABSENT: Any = ...
_GET_ITER = dis.opmap["GET_ITER"]


class Table(MutableMapping[Any, Any]):
    """The state of the parameters that are shown, and the entries that belong to no parameter."""

    def __init__(self, real: dict[Any, Any], others: dict[Any, Any]) -> None:
        self.written = False
        self._address = runtime.loaded().address  # `hash` and `id` would fail the speculation
        self._factory = getattr(real, "default_factory", None)
        self._others, self._kind = others, type(real)
        self.states: dict[int, Any] = {}  # by the address of each parameter
        self._count = len(real) - len(others)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return self._kind

    def show(self, parameters: Sequence[Any], states: Sequence[Any]) -> None:
        self.states = dict(zip(map(self._address, parameters), states))

    def _peek(self, key: Any) -> Any:
        if (address := self._address(key)) in self.states:
            return self.states[address]
        if isinstance(key, torch.Tensor):
            fail(reasons.FOREIGN_STATE)
        return self._others.get(key, ABSENT)

    def __getitem__(self, key: Any) -> Any:
        if (state := self.states.get(self._address(key), ABSENT)) is ABSENT and (state := self._peek(key)) is ABSENT:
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
            self.states[self._address(key)] = state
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
    """The few parameters of a group that are shown. Among them are its first and its last."""

    def __init__(self, whole: int) -> None:
        self.whole = whole

    def __len__(self) -> int:
        return self.whole

    def __getitem__(self, index: Any) -> Any:
        if index not in (0, -1) and list.__len__(self) < self.whole:
            fail(reasons.USES_POSITION)
        return list.__getitem__(self, index)

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        in_a_plain_loop = caller.f_code.co_code[caller.f_lasti] == _GET_ITER
        counts = not in_a_plain_loop and not {"enumerate", "zip"}.isdisjoint(caller.f_code.co_names)
        if counts and list.__len__(self) < self.whole:
            fail(reasons.USES_POSITION)
        return list.__iter__(self)


def _refuse_change(*args: Any, **kwargs: Any) -> NoReturn:
    fail(reasons.CHANGES_PARAMETERS)


for _name in "append clear extend insert pop remove reverse sort __setitem__ __delitem__ __iadd__ __imul__".split():
    setattr(Parameters, _name, _refuse_change)
