"""`foreach_map`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import MethodDescriptorType
from typing import Any, TypeVar

import torch

from .. import reasons
from ..compat import aten
from ..jit import runtime
from . import speculation
from .eager.block import new_block
from .speculation import Failure, Speculation

Result = TypeVar("Result")


def foreach_map(function: Callable[..., Result], /, *lists: Iterable[Any], **shared: Any) -> list[Result]:
    """Has the results and effects of `[function(*row, **shared) for row in zip(*lists, strict=True)]`.

    The function is called once for each class of like rows, and the rest are bound to that record. So output may
    happen per class. Where that cannot be done it runs row by row, and `explain()` says why.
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


def _map(
    function: Callable[..., Any], columns: list[list[Any]], shared: dict[str, Any], tags: tuple[str, ...] = ()
) -> list[Any] | Failure | None:
    if failure := speculation.why_impossible():
        return failure
    native = runtime.loaded()
    if native.in_speculation():  # the outer speculation records these rows as part of one of its own
        return None
    runs_python = type(function) is not MethodDescriptorType or shared or aten.has_function_modes()
    with speculation.holding_signals() if runs_python else speculation.NO_HOLD:
        rows = native.Rows(list(map(list.copy, columns)), None, tags)  # another thread may shorten the user's lists

        def record() -> Speculation:
            mapping = native.Mapping(rows)
            return Speculation(mapping, mapping.record_function, function, shared)

        attempt = record()
        if not attempt.failure and not attempt.changes:
            results: list[Any] = attempt.mapping.commit(None)
            return results
        failure = attempt.failure
        if attempt.changes:
            failure = Failure(reasons.CHANGES_VARIABLE.format(attempt.changes[0]))
            attempt.undo(record)
    assert failure
    if (name := attempt.mapping.wanted_attribute()) is not None:
        attempt = rows = None  # type: ignore[assignment]
        return _map(function, columns, shared, (*tags, name))
    if not attempt.mapping.lacks_room:
        return failure
    failure.note("foreach_map", "it ran row by row in a block")
    attempt = rows = None  # type: ignore[assignment]  # they hold the tensors that the rows are about to replace
    with new_block():
        return [function(*row, **shared) for row in zip(*columns)]
