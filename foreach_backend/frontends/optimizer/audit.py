"""A few parameters cannot show all that depends on their number. So a new kind of step is recorded whole too."""

from __future__ import annotations

from collections.abc import Hashable

from ... import policy, reasons
from ...reasons import Reason
from ..speculation import Failure
from .attempt import Attempt, Effects
from .shadow import CannotSpeculate

_MOST_REMEMBERED = 1024


class BrokenPromise(CannotSpeculate):
    pass


class Auditor:
    """Remembers what earlier audits vouch for."""

    def __init__(self) -> None:
        self._passed: dict[Hashable, list[dict[int, int]]] = {}
        self._branches: dict[Hashable, set[int]] = {}
        self._count = 0
        self.unaudited_steps = 0

    def check(self, few: Attempt) -> None:
        """Raises CannotSpeculate, with the attempt undone, unless it may be committed."""
        kind, counts, branches = few.coverage()
        is_known = any(_covers(known, counts) for known in self._passed.get(kind, ()))
        if is_known and self._branches[kind].issuperset(branches) and few.mapping.treats_classes_alike():
            self.unaudited_steps += 1
            return
        _audit(few)
        self._count = (self._count + 1) % _MOST_REMEMBERED
        if not self._count:
            self._passed.clear()
            self._branches.clear()
        self._passed.setdefault(kind, []).insert(0, counts)
        self._branches.setdefault(kind, set()).update(branches)


def _covers(audited: dict[int, int], counts: dict[int, int]) -> bool:
    most = policy.MAX_GROWTH_AFTER_AUDIT
    return audited == counts or all(count <= most * audited.get(what, 0) for what, count in counts.items())


def _audit(few: Attempt) -> None:
    """It is always the record of the few that is committed, so the bits do not depend on which steps were audited."""
    expected = found = few.undo_and_describe()
    if few.mapping.treats_classes_alike():
        if not few.mapping.has_room_for_an_audit():
            raise CannotSpeculate(reasons.AUDIT_TOO_LARGE)
        if (found := Attempt(few.setup._replace(audited=few.mapping)).undo_and_describe()) == expected:
            return few.redo()
        if found._replace(order=expected.order) == expected:
            raise CannotSpeculate(reasons.OUT_OF_ORDER)
    if Attempt(few.setup).undo_and_describe() != expected:
        raise CannotSpeculate(reasons.UNSTEADY)
    raise BrokenPromise(_difference(expected, found))


def _difference(expected: Effects, found: Effects) -> Failure:
    if isinstance(found.work, Failure):
        return found.work._replace(reason=_broken_promise(f": for some parameter {found.work.reason}"))
    changed = expected.changes | found.changes
    names = (
        name for location, (name, _) in changed.items() if expected.changes.get(location) != found.changes.get(location)
    )
    return Failure(_broken_promise(f": it changes {name} for each one" if (name := next(names, None)) else ""))


def _broken_promise(evidence: str) -> Reason:
    return reasons.BROKEN_PROMISE._replace(text=reasons.BROKEN_PROMISE.text + evidence)
