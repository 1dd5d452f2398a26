"""Remembers what earlier recordings have shown about how to sort the rows. A stale hint costs a retry, never a value.

Rows are first sorted into as few classes as may do. Code that can tell the rows of such a class apart fails its
speculation, and is recorded again on finer ones.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .. import reasons
from ..compat import distributed
from ..policy import BACKOFF_FACTOR, MAX_BACKOFF_STEPS, Merging
from ..reasons import Reason

if TYPE_CHECKING:
    from ..jit.native import Paths, Rows


class Sorting(NamedTuple):
    shapes: Merging = Merging.ALIKE
    groups: Merging = Merging.ALIKE
    # A stack of one element is either a parameter's own, or a total over the one class that has a term in it.
    has_lone_totals: bool = False

    def refined(self, reason: Reason, rows: Rows, has_lone_stack: bool) -> Sorting:
        """Gives the sorting to try after a failure, which is this one if no other could help."""
        shapes, groups, has_lone_totals = self
        needs_numbers = reason.text.endswith(reasons.NEEDS_REAL_NUMBER.text)
        blames_groups = needs_numbers or reason == reasons.TELLS_GROUPS_APART
        needs_rank = reason == reasons.NEEDS_RANK or reason.text.endswith(reasons.BAD_DIMENSION.text)
        blames_shapes = needs_rank or reason == reasons.READS_SIZE
        if has_lone_stack and not (has_lone_totals or blames_groups or blames_shapes):
            return self._replace(has_lone_totals=True)
        # Any other failure may have either cause, as when stand-in sizes do not broadcast where the real ones do.
        if rows.merges_shapes and not blames_groups:
            shapes = Merging(shapes + 1) if needs_rank else Merging.NONE
        if rows.merges_groups and not blames_shapes:
            groups = Merging(groups + 1) if needs_numbers else Merging.NONE
        return Sorting(shapes, groups, has_lone_totals)


_COARSEST = Sorting()


class Hints:
    tags: tuple[str, ...] = (distributed.PARAMETER_MARK,)  # the attributes of tensors that the code is known to use
    paths: Paths | None = None  # the branches that each row took last
    has_lazy_floats = False
    sorting = _COARSEST
    _steps_left = _next_wait = 0

    def begin_step(self) -> None:
        """Many steps read a size only to make their state. So the coarsest sorting is tried again, ever more seldom."""
        if self.sorting[:2] == _COARSEST[:2]:
            self._steps_left = self._next_wait = 0
        elif self._steps_left:
            self._steps_left -= 1
        else:
            self.sorting = _COARSEST._replace(has_lone_totals=self.sorting.has_lone_totals)
            self._steps_left = self._next_wait = min(BACKOFF_FACTOR * max(self._next_wait, 1), MAX_BACKOFF_STEPS)
