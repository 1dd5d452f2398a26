"""The changes that a watcher has seen. Each can be undone, and made again."""

from __future__ import annotations

import array
import collections
import operator
import sys
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from .bytecode import of_code
from .kinds import Contents


class _Mark:
    pass


UNSET = _Mark()  # the value of a variable or a key that is not there
_ORDER = _Mark()  # the key of a change to the order of a dict


class Change(NamedTuple):
    contents: Contents
    holder: Any
    key: Any  # a dict's key, a variable's name or a slot's descriptor; None where the whole has changed
    name: Any  # by which code got there
    before: Any
    after: Any

    @property
    def location(self) -> Hashable:
        return id(self.holder), id(self.key) if isinstance(self.key, torch.Tensor) else self.key

    @property
    def recurs_as(self) -> Hashable:
        """When the code is repeated. A new key may be another object each time."""
        is_new = self.before is UNSET and type(self.key) is not str
        return (id(self.holder), id(type(self.key)), None) if is_new else self.location

    def still_stands(self) -> bool:
        """False if the location has been written again."""
        holder = self.holder
        if self.contents is Contents.ARRAY:
            return bool(memoryview(holder).tobytes() == self.after[0])
        if self.contents is Contents.DICT and self.key is not _ORDER:
            return dict.get(holder, self.key, UNSET) is self.after
        if self.key is not None and self.key is not _ORDER:
            return True  # `by_this_thread` has judged the variables
        now = list(holder if isinstance(holder, (list, set, dict, collections.deque)) else self.after)
        return _are_the_same(now, self.after)

    def __str__(self) -> str:
        name = self.name if type(self.name) is str else self.key
        return f"`{name}`" if type(name) is str else f"an object of type {type(self.holder).__name__}"

    def write(self, value: Any) -> None:
        """Goes past whatever a subclass overrides, as the snapshot did."""
        holder, key = self.holder, self.key
        if self.contents is Contents.SLOT:
            key.__delete__(holder) if value is UNSET else key.__set__(holder, value)
        elif isinstance(holder, type):
            type.__delattr__(holder, key) if value is UNSET else type.__setattr__(holder, key, value)
        elif isinstance(holder, dict):
            _write_entry(holder, key, value)
        elif isinstance(holder, list):
            list.__setitem__(holder, slice(None), value)
        elif isinstance(holder, set):
            set.clear(holder), set.update(holder, value)
        elif isinstance(holder, collections.deque):
            collections.deque.clear(holder), collections.deque.extend(holder, value)
        elif isinstance(holder, (bytearray, array.array)):
            holder[:] = value[0] if isinstance(holder, bytearray) else array.array(holder.typecode, value[0])
        else:
            numpy = sys.modules["numpy"]
            numpy.asarray(holder)[...] = numpy.frombuffer(value[0], holder.dtype).reshape(holder.shape)


def undo(changes: Sequence[Change]) -> None:
    for change in reversed(changes):  # of arrays that overlap, the oldest snapshot must win
        change.write(change.before)


def redo(changes: Sequence[Change]) -> None:
    for change in changes:
        change.write(change.after)


def read(found: list[tuple[int, Any, Any, Any, list[Any], list[Any]]]) -> list[Change]:
    """Takes what the native snapshot lists. A dict changes key by key, so that other threads' keys stay apart."""
    changes: list[Change] = []
    known: set[Hashable] = set()  # the locations and the whole tables of which there was an older snapshot
    dicts = {id(holder) for number, holder, *_ in found if number == Contents.DICT}
    arrays = [holder for number, holder, *_, before, after in found if number == Contents.ARRAY and before != after]
    for number, holder, key, name, before, after in found:
        contents = Contents(number)
        is_table = contents in (Contents.DICT, Contents.NAMESPACE)
        if id(holder) in known and contents is not Contents.SLOT:
            continue
        if id(holder) in dicts and contents in (Contents.NAMESPACE, Contents.VARIABLE):
            contents = Contents.DICT  # code can write it without naming a variable
        if is_table:
            changes += (x for x in _changed_entries(contents, holder, name, before, after) if x.location not in known)
            known.add(id(holder))
        elif key is not None:
            change = Change(contents, holder, key, name, *(x[0] if x else UNSET for x in (before, after)))
            changes += [change] * (change.location not in known and change.before is not change.after)
            known.add(change.location)
        elif _overlaps(holder, arrays) if contents is Contents.ARRAY else not _are_the_same(before, after):
            changes.append(Change(contents, holder, None, name, before, after))
    return changes


def _overlaps(given: Any, arrays: list[Any]) -> bool:
    numpy = sys.modules.get("numpy")
    return any(given is other or (numpy and numpy.may_share_memory(given, other)) for other in arrays)


def _are_the_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def by_this_thread(changes: Sequence[Change], codes: list[CodeType]) -> list[Change]:
    """Leaves out the variables that none of this code assigns, which another thread must have set."""
    facts = [of_code(code) for code in codes]
    if any(each.may_store_any for each in facts):
        return list(changes)
    stored = frozenset().union(*(each.stores for each in facts))
    is_variable = lambda change: change.contents >= Contents.NAMESPACE and change.key is not _ORDER
    # A tensor's `requires_grad_` sets its slot without naming it.
    return [x for x in changes if not is_variable(x) or x.name in stored or x.name == "requires_grad"]


def _changed_entries(contents: Contents, holder: Any, name: Any, old: list[Any], new: list[Any]) -> Iterator[Change]:
    before, after = dict(zip(old[::2], old[1::2])), dict(zip(new[::2], new[1::2]))
    for key in before | after:
        if (was := before.get(key, UNSET)) is not (now := after.get(key, UNSET)):
            yield Change(contents, holder, key, key if contents is Contents.NAMESPACE else name, was, now)
    if not isinstance(holder, type) and (len(new) < len(old) or any(a is not b for a, b in zip(before, after))):
        yield Change(contents, holder, _ORDER, name, list(before), list(after))


def _write_entry(holder: dict[Any, Any], key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
    if key is not _ORDER:
        if value is not UNSET:
            base.__setitem__(holder, key, value)
        elif base.__contains__(holder, key):
            base.__delitem__(holder, key)
        return
    for each in value:
        if (moved := dict.get(holder, each, UNSET)) is not UNSET:
            base.__delitem__(holder, each), base.__setitem__(holder, each, moved)
