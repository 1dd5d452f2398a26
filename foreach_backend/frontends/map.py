"""`foreach_map` and `tree_map`, which run a function once per shape over the user's lists."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import MethodDescriptorType
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .. import reasons
from ..compat import aten
from ..jit import runtime
from . import driver, speculation
from .driver import MAPPED, NoRoom, Program
from .eager.block import Block, new_block
from .hints import Hints
from .speculation import CannotSpeculate, Failure, Speculation
from .vote import Vote, new_vote

if TYPE_CHECKING:
    from ..jit.native import Rows

Result = TypeVar("Result")


def foreach_map(function: Callable[..., Result], /, *lists: Iterable[Any], **shared: Any) -> list[Result]:
    """Has the results and effects of `[function(*items, **shared) for items in zip(*lists, strict=True)]`.

    The function is called once for each kind of tensor, and what it does there is repeated for the others. So
    whatever it prints may appear only once for each kind. Where that cannot be done the function is called for every
    tensor, and `explain()` says why.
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
    if torch.compiler.is_dynamo_compiling() or not columns or not columns[0]:
        return [function(*row, **shared) for row in zip(*columns)]
    with new_vote() as vote:
        failure = speculation.why_impossible()
        lacks_room = False
        # Inside another speculation the plain loop runs, and is recorded as part of one row of that speculation.
        if not failure and not runtime.load().in_speculation():
            try:
                return _map(function, columns, shared, vote)
            except CannotSpeculate as refusal:
                failure = refusal.failure
                lacks_room = isinstance(refusal, NoRoom)
        # The loop runs after the `except`, whose traceback would hold the tensors that the rows are about to replace.
        if failure:
            MAPPED.note(failure, "it ran for every tensor" + " in a block" * lacks_room)
        with new_block() if lacks_room else Block():
            return [function(*row, **shared) for row in zip(*columns)]


def tree_map(function: Callable[..., Any], tree: Any, /, *rest: Any) -> Any:
    """`foreach_map` over the leaves of state dicts and other pytrees. Gives the results in the structure of `tree`."""
    columns, rebuild = aten.flatten_trees(tree, rest)
    return rebuild(foreach_map(function, *columns))


def _map(
    function: Callable[..., Any], columns: list[list[Any]], shared: dict[str, Any], vote: Vote | None
) -> list[Any]:
    """Runs the function once per shape, or raises CannotSpeculate."""

    def record(rows: Rows) -> Speculation:
        made = speculation.examine(runtime.load().record_function(rows, function, shared))
        if made.changes:  # the plain loop would make such a change once for each row
            made.failure = Failure(reasons.CHANGES_VARIABLE.format(made.changes[0]))
        return made

    # A signal's handler can only run between bytecodes, and a native method such as `Tensor.mul_` has none.
    runs_python = type(function) is not MethodDescriptorType or shared or aten.has_function_modes()
    with speculation.holding_signals() if runs_python else speculation.NO_HOLD:
        copies = list(map(list.copy, columns))  # another thread may shorten the user's lists
        return driver.run(Program(copies, record, []), MAPPED, Hints(), vote)
