"""Reads from bytecode whether a `for` loop carries a variable from one turn to the next, or out of the loop."""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_GOTOS = ("JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@functools.lru_cache(1024)
def inputs_of_loop(code: CodeType, offset: int) -> frozenset[str] | None:
    """Gives the variables from before the loop that are used in it or after it.

    `offset` is the instruction that has asked for an iterator. The result is None unless that begins a `for` statement,
    in which no turn assigns a variable that a later turn or the code after the loop could read.
    """
    # The caller of a generator can count its turns, and a comprehension keeps a result for each.
    if code.co_flags & _SUSPENDS or code.co_name.startswith("<") or not {"locals", "vars"}.isdisjoint(code.co_names):
        return None
    flow = _Flow(code)
    head = flow.index_of(offset) + 1
    if [x.opname for x in flow.instructions[head - 1 : head + 1]] != ["GET_ITER", "FOR_ITER"]:
        return None
    targets = _accesses(flow.instructions[head + 1])
    if not targets or targets[0][1] in flow.borrowed:
        return None
    body = flow.body_of(head)
    assigned = {name for at in body for kind, name in _accesses(flow.instructions[at]) if kind != "LOAD"}
    assigned.update(_assigned_by_inner_code(code))
    live = {name for name in (*code.co_varnames, *code.co_cellvars) if flow.is_live(name, head)}
    # An inner function that is made outside the loop can read its cells at any time, and so can an outer function.
    outside = (x for at, x in enumerate(flow.instructions) if at not in body and "DEREF" not in x.opname)
    live.update(name for x in outside for _, name in _accesses(x) if name in code.co_cellvars)
    live.update(code.co_freevars)
    return frozenset(live) if live.isdisjoint(assigned) else None


def _accesses(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """Gives LOAD, STORE or DELETE with a name, in order. From Python 3.13 on, one instruction may have two of them."""
    if instruction.opcode not in dis.haslocal + dis.hasfree or instruction.opname == "LOAD_FAST_AND_CLEAR":
        return []
    kinds = [word for word in instruction.opname.split("_") if word in ("LOAD", "STORE", "DELETE")]
    return list(zip(kinds, instruction.argval if type(instruction.argval) is tuple else [instruction.argval]))


def _assigned_by_inner_code(code: CodeType) -> Iterator[str]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            own = (name for x in dis.get_instructions(inner) for kind, name in _accesses(x) if kind != "LOAD")
            yield from (name for name in (*own, *_assigned_by_inner_code(inner)) if name in inner.co_freevars)


def _reachable(edges: list[list[int]], starts: list[int], barrier: int) -> set[int]:
    found, queue = set(), starts.copy()
    while queue:
        if (at := queue.pop()) not in found and at != barrier:
            found.add(at)
            queue += edges[at]
    return found


class _Flow:
    """The control-flow graph of a code object, with one node for each instruction."""

    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        self.instructions = [x for x in bytecode if x.opname not in ("EXTENDED_ARG", "NOP")]
        # From Python 3.12 on a comprehension runs in its function's frame, and puts back the variables that it uses.
        self.borrowed = {x.argval for x in self.instructions if x.opname == "LOAD_FAST_AND_CLEAR"}
        self._offsets = [x.offset for x in self.instructions]
        self._next: list[list[int]] = []
        self._handlers: list[list[int]] = []
        entries = getattr(bytecode, "exception_entries", ())  # Python 3.10 has jumps to its handlers instead
        for at, x in enumerate(self.instructions):
            goes_on = x.opname not in _ENDS + _GOTOS and at + 1 < len(self.instructions)
            jumps = [self.index_of(x.argval)] if x.opcode in dis.hasjrel + dis.hasjabs else []
            self._next.append([at + 1] * goes_on + jumps)
            self._handlers.append([self.index_of(own.target) for own in entries if own.start <= x.offset < own.end])

    def index_of(self, offset: int) -> int:
        return bisect.bisect_left(self._offsets, offset)

    def body_of(self, head: int) -> set[int]:
        """Gives the instructions between the starts of two turns. A loop that is left early is refused as it runs."""
        after = [own + handlers for own, handlers in zip(self._next, self._handlers)]
        before: list[list[int]] = [[] for _ in after]
        for at, successors in enumerate(after):
            for successor in successors:
                before[successor].append(at)
        return _reachable(after, [head + 1], head) & _reachable(before, before[head], head)

    def is_live(self, name: str, start: int) -> bool:
        """True if some way from `start` reads the variable before it assigns it."""
        seen, queue = set(), [start]
        while queue:
            if (at := queue.pop()) in seen:
                continue
            seen.add(at)
            kind = next((kind for kind, own in _accesses(self.instructions[at]) if own == name), None)
            if kind in ("LOAD", "DELETE"):
                return True
            if not kind or (name in self.borrowed and not self._stores_an_item(at)):
                queue += self._next[at] + self._handlers[at]
        return False

    def _stores_an_item(self, at: int) -> bool:
        """True for the assignment to a loop's own variable. Any other may be the one that puts a variable back."""
        while self.instructions[at].opname.startswith(("STORE", "UNPACK")):
            at -= 1
        return self.instructions[at].opname == "FOR_ITER"
