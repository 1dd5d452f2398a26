"""The changes that watched code has made to Python's state. Each can be undone, and made again.

Other threads' writes are not among them. The native snapshot lists what a location held after each *turn*, which is a
time in which either this thread or the others had the GIL, and only this thread's turns count.
"""

from __future__ import annotations

import array
import itertools
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .kinds import Contents


class _Mark:
    pass


UNSET = _Mark()  # the value of a variable or a key that is not there
_ORDER = _Mark()  # the key of a change to the order of a dict's keys
_TABLES = (Contents.DICT, Contents.NAMESPACE)

Entries = list[Any]  # see csrc/runtime/watch/snapshot.h
Turns = list[tuple[bool, Entries]]  # whether each was this thread's, and the entries at its end


class Change(NamedTuple):
    contents: Contents
    holder: Any
    key: Any  # a dict's key, a variable's name or a slot's descriptor; None for a list, a set, a deque or an array
    name: Any  # by which code has reached the location
    before: Any
    after: Any

    @property
    def location(self) -> Hashable:
        return id(self.holder), id(self.key) if isinstance(self.key, torch.Tensor) else self.key

    @property
    def is_reordering(self) -> bool:
        return self.key is _ORDER

    def __str__(self) -> str:
        name = self.name if type(self.name) is str else self.key
        return f"`{name}`" if type(name) is str else f"an object of type {type(self.holder).__name__}"


def read(found: list[tuple[int, Any, Any, Any, Entries, Turns]]) -> list[Change]:
    """Takes what `Snapshot::changes` lists. Where it has saved a location twice, the older copy counts."""
    changes: list[Change] = []
    known: set[Hashable] = set()  # the variables and the whole tables that have been read
    arrays = [holder for number, holder, *_, old, turns in found if number == Contents.ARRAY and old != turns[-1][1]]
    for number, holder, key, name, before, turns in found:
        whole = Change(Contents(number), holder, key, name, before, turns[-1][1])
        if whole.contents is Contents.ARRAY:
            # NumPy writes without the GIL too. So if an array has changed in another thread's turn, nothing tells who
            # has changed it, and it cannot be restored.
            if _overlaps(holder, arrays):
                changes.append(whole if len(turns) == 1 else whole._replace(before=UNSET))
        elif id(holder) not in known or whole.contents is Contents.SLOT:
            changes += [x for x in _own_changes(whole, turns) if not known or x.location not in known]
            known.add(id(holder) if key is None else whole.location)
    return changes


def _own_changes(whole: Change, turns: Turns) -> Iterator[Change]:
    """Joins this thread's successive writes to a location into one change, unless another thread's lies between."""
    if len(turns) == 1:
        yield from _split(whole)
        return
    latest: dict[Hashable, Change] = {}
    before = whole.before
    for is_own, after in turns:
        for change in _split(whole._replace(before=before, after=after)):
            earlier = latest.pop(change.location, None)
            if is_own and not (earlier and _is_void(change := change._replace(before=earlier.before))):
                latest[change.location] = change
            elif earlier and not is_own:
                yield earlier
        before = after
    yield from latest.values()


def _split(whole: Change) -> Iterator[Change]:
    """Takes a change from some entries to others. A dict changes key by key, so that each thread's keys stay apart."""
    contents, holder, key, name, old, new = whole
    if contents not in _TABLES:
        if not _are_the_same(old, new):
            yield whole if key is None else Change(contents, holder, key, name, [*old, UNSET][0], [*new, UNSET][0])
        return
    differing = list(itertools.compress(itertools.count(), map(operator.is_not, old, new)))
    if len(old) == len(new) and all(at % 2 for at in differing):  # usually the keys are the same, and none is hashed
        yield from (Change(contents, holder, old[at - 1], name, old[at], new[at]) for at in differing)
        return
    before, after = dict(zip(old[::2], old[1::2])), dict(zip(new[::2], new[1::2]))
    for key in before | after:
        if (was := before.get(key, UNSET)) is not (now := after.get(key, UNSET)):
            yield Change(contents, holder, key, name, was, now)
    if not isinstance(holder, type) and (len(new) < len(old) or any(map(operator.is_not, before, after))):
        yield Change(contents, holder, _ORDER, name, list(before), list(after))


def _is_void(change: Change) -> bool:
    is_list = change.key is _ORDER or (change.key is None and change.contents not in _TABLES)
    return _are_the_same(change.before, change.after) if is_list else change.before is change.after


def _are_the_same(first: Entries, second: Entries) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _overlaps(given: Any, arrays: list[Any]) -> bool:
    numpy = sys.modules.get("numpy")
    return any(given is other or (numpy and numpy.may_share_memory(given, other)) for other in arrays)


def undo(changes: Sequence[Change]) -> None:
    """Raises RuntimeError, with the other changes undone, if one of them is mixed up with another thread's write."""
    _apply(changes[::-1], is_undoing=True)  # of arrays that overlap, the oldest copy must be written last


def redo(changes: Sequence[Change]) -> None:
    _apply(changes, is_undoing=False)


def _apply(changes: Sequence[Change], is_undoing: bool) -> None:
    """All writes go past whatever a subclass overrides, as the snapshot's reads did."""
    contested = None
    for change in sorted(changes, key=lambda x: x.key is _ORDER):  # a dict must have its keys before they are ordered
        contents, holder, key, _, old, new = change
        old, new = (new, old) if is_undoing else (old, new)
        if key is _ORDER:
            _reorder(holder, new)
        elif key is None and contents not in _TABLES:
            contested = contested if _replace_items(holder, old, new) else change
        elif is_undoing and _value_of(change) is not old:
            contested = contested if _value_of(change) is new else change
        elif contents is Contents.SLOT:
            key.__delete__(holder) if new is UNSET else key.__set__(holder, new)
        else:
            _write_entry(holder, key, new)
    if contested:
        raise RuntimeError(
            f"foreach_backend: cannot take back a recording's change to {contested}, since another thread may have "
            "written it at the same time. Change it outside the call, or hold a lock around the change."
        )


def _reorder(holder: Any, keys: Entries) -> None:
    """Puts these keys first. The loop is native, so no other thread runs while a key is missing."""
    base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
    wanted = dict.fromkeys([*keys, *base.keys(holder)])
    taken, put = itertools.tee(filter(partial(dict.__contains__, holder), wanted))
    deque(map(partial(base.__setitem__, holder), put, map(partial(base.pop, holder), taken)), maxlen=0)


def _value_of(change: Change) -> Any:
    contents, holder, key, *_ = change
    if contents is not Contents.SLOT:
        return vars(holder).get(key, UNSET) if isinstance(holder, type) else dict.get(holder, key, UNSET)
    try:
        return key.__get__(holder)
    except (AttributeError, ValueError):  # an empty cell raises the second
        return UNSET


def _write_entry(holder: Any, key: Any, value: Any) -> None:
    base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
    if isinstance(holder, type):
        type.__delattr__(holder, key) if value is UNSET else type.__setattr__(holder, key, value)
    elif value is not UNSET:
        base.__setitem__(holder, key, value)
    elif base.__contains__(holder, key):
        base.__delitem__(holder, key)


def _replace_items(holder: Any, old: Entries, new: Any) -> bool:
    """Keeps the items that another thread has added. Gives False, and writes nothing, if it has done more than that."""
    if isinstance(holder, set):
        added = set(new) - set(old)
        set.difference_update(holder, set(old) - set(new))
        set.update(holder, added)
    elif isinstance(holder, (list, deque)):
        return _replace_sequence(holder, old, new)
    elif new is UNSET:
        return False
    elif isinstance(holder, (bytearray, array.array)):
        holder[:] = new[0] if isinstance(holder, bytearray) else array.array(holder.typecode, new[0])
    else:
        numpy = sys.modules["numpy"]
        numpy.asarray(holder)[...] = numpy.frombuffer(new[0], holder.dtype).reshape(holder.shape)
    return True


def _replace_sequence(holder: Any, old: Entries, new: Entries) -> bool:
    """Each write is one native call, so another thread never sees the sequence half restored."""
    base: Any = list if isinstance(holder, list) else deque
    now = list(base.__iter__(holder))
    if _are_the_same(old[: len(new)], new) and (places := _places_of(old[len(new) :], now)) is not None:
        # Items were only appended. They may have moved since, if another thread has undone an append of its own.
        for place in places:
            base.__delitem__(holder, place)
        return True
    # A bounded deque that is full drops an old item for each one that another thread appends.
    is_full = base is deque and len(now) == holder.maxlen
    for dropped in range(max(is_full * len(old), 1)):
        if _are_the_same(now[: len(old) - dropped], old[dropped:]):
            if base is list:
                list.__setitem__(holder, slice(len(old)), new)
            else:
                deque.__init__(holder, new + now[len(old) - dropped :], holder.maxlen)
            return True
    return False


def _places_of(items: Entries, sequence: Entries) -> list[int] | None:
    """Finds the last places at which the items lie in this order, and gives them from the highest to the lowest."""
    places = iter(range(len(sequence) - 1, -1, -1))
    found = [next((at for at in places if sequence[at] is item), -1) for item in reversed(items)]
    return None if -1 in found else found
