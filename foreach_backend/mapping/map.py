"""`foreach_map`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from ..eager.block import new_block
from ..jit import runtime
from . import trials
from .surroundings import CONTAINERS, INERT, Saved, Surroundings
from .trials import Failure

Result = TypeVar("Result")
_NOTHING = Surroundings()


def foreach_map(function: Callable[..., Result], /, *lists: Iterable[Any], **shared: Any) -> list[Result]:
    """Gives the results and tensor writes of `[function(*row, **shared) for row in zip(*lists, strict=True)]`.

    The function is called once for each class of like rows, and the rest are bound to that record. So its other
    Python side effects happen per class. Where that cannot be done it runs row by row, and `explain()` says why.
    """
    if not callable(function):
        raise TypeError(f"foreach_map() takes a function first, not an object of type {type(function).__name__}")
    columns = [items if type(items) is list else list(items) for items in lists]
    for position, column in enumerate(columns):
        if len(column) != len(columns[0]):
            raise ValueError(
                f"foreach_map() takes lists of one length, but list 1 has {len(columns[0])} items "
                f"and list {position + 1} has {len(column)}"
            )
    if not torch.compiler.is_dynamo_compiling() and columns and columns[0]:
        outcome = _map(function, columns, shared)
        if isinstance(outcome, list):
            return outcome
        if outcome:
            outcome.note("foreach_map", "it ran row by row")
    return [function(*row, **shared) for row in zip(*columns)]


def _map(function: Callable[..., Any], columns: list[list[Any]], shared: dict[str, Any]) -> list[Any] | Failure | None:
    if failure := trials.why_no_trial():
        return failure
    native = runtime.loaded()
    if native.in_trial():  # the outer trial records these rows as part of one of its own
        return None
    around, given = _NOTHING, []
    if shared or type(function) not in INERT:
        (around := Surroundings()).add(function)
    for value in shared.values():
        around.add(value, around.attributes)
        given += [Saved(value, value.copy())] if type(value) in CONTAINERS else []
    if refusal := around.refusal():
        return Failure(refusal)
    mapping = native.Mapping(native.Rows(columns, None, around.reachable, around.compares), False)
    try:
        failure = trials.record(mapping, lambda rows: [function(*row, **shared) for row in rows])
    except BaseException:
        around.restore()
        raise
    if not failure and around is not _NOTHING:
        if around.took_something() or any(map(Saved.has_changed, given)):
            failure = Failure("it changes a container that all rows share")
        elif around.feedback() or (mapping.kept_stand_ins and around.changed_a_table()):
            failure = Failure("it changes a variable or a container that later rows or code would read")
    if failure:
        around.restore()
        if not mapping.lacks_room:
            return failure
        failure.note("foreach_map", "it ran row by row in a block")
        del mapping  # it holds the tensors that the rows are about to replace
        with new_block():
            return [function(*row, **shared) for row in zip(*columns)]
    results: list[Any] = mapping.commit()
    return results
