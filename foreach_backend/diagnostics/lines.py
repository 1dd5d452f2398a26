"""The user's line that a finding is about."""

from __future__ import annotations

import dis
import functools
import linecache
import os
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from ..watch.authors import is_users

OPTIMIZER_FOLDER = os.path.join(*torch.optim.__path__, "")
_CONSUMERS = ("POP_TOP", "RETURN_", "YIELD_", "LIST_APPEND", "SET_ADD", "MAP_ADD", "STORE_", "JUMP_BACKWARD")


class Line(NamedTuple):
    file: str = ""
    number: int = 0
    decides: bool = False  # Python branches on the value that it gets here
    is_in_optimizer: bool = False  # it has called torch.optim, which did the work

    @classmethod
    def at(cls, code: CodeType | None, number: int, offset: int, is_in_optimizer: bool) -> Line:
        if code is None:
            return cls()
        return cls(code.co_filename, number, not is_in_optimizer and _decides(code, offset), is_in_optimizer)

    @classmethod
    def current(cls) -> Line:
        frame: FrameType | None = sys._getframe()
        while frame and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return cls(frame.f_code.co_filename, frame.f_lineno) if frame else cls()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}: {linecache.getline(self.file, self.number).strip()}"


@functools.lru_cache(1024)
def _decides(code: CodeType, offset: int) -> bool:
    """True if the instruction's value is branched on, at once or through one variable."""
    instructions = list(dis.get_instructions(code))
    rest = instructions[sum(x.offset <= offset for x in instructions) - 1 :]
    if not (consumer := _consumer(rest)) or not consumer.opname.startswith("STORE_FAST"):
        return _is_branch(consumer)
    name = _names(consumer)[0]
    uses = (at for at, x in enumerate(rest) if "LOAD_FAST" in x.opname and name in _names(x))
    return any(_is_branch(_consumer(rest[at + 1 :])) for at in uses)


def _consumer(instructions: Sequence[dis.Instruction]) -> dis.Instruction | None:
    return next((x for x in instructions if _is_branch(x) or x.opname.startswith(_CONSUMERS)), None)


def _is_branch(instruction: dis.Instruction | None) -> bool:
    return instruction is not None and "_IF_" in instruction.opname and "NONE" not in instruction.opname


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
