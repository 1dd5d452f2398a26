"""What a shadow has in place of groups that are merged: one dict for all of them, and a list that only a loop may use.

The step takes one turn for each such dict, in place of a turn for each group. That gives the plain run's results only
if no turn can learn of another. So the loop must be a bare `for` over `param_groups` that runs to its end, and a turn
may change nothing but its own group and its parameters. An audit cannot stand in for those checks, since a step that
counts its groups may first act on that count much later.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NoReturn

from ... import reasons
from ...jit import runtime
from ...watch.changes import UNSET, Change
from ...watch.loops import inputs_of_loop
from .. import group_numbers
from ..speculation import fail
from .call import ATOMS
from .proxies import Parameters


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    fail(reasons.TELLS_GROUPS_APART)


def merge(groups: Sequence[dict[str, Any]], differing: set[Any], leader: int) -> dict[str, Any]:
    """The runtime has found that the groups are equal but for their parameters, and for the numbers at some keys."""
    return groups[0] | {key: group_numbers.merge(list(map(itemgetter(key), groups)), leader) for key in differing}


def can_be_repeated(change: Change) -> bool:
    """False if the step has put an object into a merged group, of which each group would need its own."""

    def is_value(x: Any) -> bool:
        return (
            all(map(is_value, x))
            if type(x) is tuple
            else type(x) in (*ATOMS, *group_numbers.TYPES) or group_numbers.is_number(type(x))
        )

    return change.after is UNSET or is_value(change.after) or change.is_reordering


def repeat(change: Change, groups: dict[int, dict[str, Any]]) -> Iterator[Change]:
    """Turns a change to the merged dict into one for each of the real groups, which are given by their places."""
    for place, group in groups.items():
        before = change.before if change.is_reordering else group.get(change.key, UNSET)
        yield change._replace(holder=group, before=before, after=group_numbers.value_for(change.after, place))


class MergedParameters(Parameters):
    """Stands for the `params` of several groups, which have no first or last parameter in common."""

    def __init__(self, whole: int, size: int | None) -> None:
        """`size` is that of each group, if all have the same."""
        super().__init__(whole)
        self._size = size

    def __bool__(self) -> bool:
        return self.whole > 0  # an empty group is merged only with other empty ones

    def __len__(self) -> int:
        return self._size if self._size is not None else _refuse()

    __getitem__ = _refuse


class Groups:
    """Stands for `param_groups`. It is no list, because C code would read a list's items unseen."""

    __slots__ = ("_groups", "_loops")

    def __init__(self, groups: list[dict[str, Any]], loops: list[object]) -> None:
        """`loops` has an item while a loop is under way. The lists of inner optimizers share it."""
        self._groups = groups
        self._loops = loops

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance` takes this for the real list
        return list

    def __iter__(self) -> Iterator[dict[str, Any]]:
        frame = sys._getframe(1)
        inputs = inputs_of_loop(frame.f_code, frame.f_lasti)
        if inputs is None or self._loops:
            _refuse()
        self._loops.append(None)
        runtime.load().begin_group_loop(list(map(frame.f_locals.get, inputs)), self._groups)
        return self._turns()

    def _turns(self) -> Iterator[dict[str, Any]]:
        for group in self._groups:
            yield group
            runtime.load().end_group_turn(group is self._groups[-1])
        self._loops.pop()

    def __bool__(self) -> bool:
        return True

    __getattr__ = _refuse


for _name in "len getitem setitem delitem reversed contains add radd iadd mul rmul eq ne repr reduce_ex".split():
    setattr(Groups, f"__{_name}__", _refuse)
