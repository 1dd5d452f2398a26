"""Reads from a code object's bytecode what the code can reach, and whether it may run in a speculation."""

from __future__ import annotations

import dis
import importlib.util
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from .. import reasons
from ..reasons import Reason
from .authors import Author, author_of

_NOISE = ("EXTENDED_ARG", "NOP", "PRECALL", "NOT_TAKEN")
_ATTRIBUTE_OPS = ("_ATTR", "_METHOD", "IMPORT_FROM")
_GLOBAL_OPS = ("_GLOBAL", "LOAD_NAME", "_OR_GLOBALS")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL")
_LONGEST_CALL = 40  # a call of `getattr` that takes more instructions counts as computing its name
_ACCESSORS = ("getattr", "setattr", "delattr")
# Code that names one of these can get at all attributes of an object.
_TABLES = frozenset(("__dict__", "__getattribute__", "__getattr__", "__setattr__", "__delattr__"))
_TABLES |= {"__getstate__", "__reduce__", "__reduce_ex__"}
# Code that names one of these can get at variables that the watcher does not follow.
_REFLECTION = frozenset(("__globals__", "__closure__", "__defaults__", "__kwdefaults__", "__subclasses__"))
_REFLECTION |= {"f_globals", "f_locals", "__builtins__"}

# These functions change their library's own state, which is not watched, so they must not run. Each is known by the end
# of its file's path, and by its own name or a name that it uses.
_UNWATCHED_EFFECTS = {
    ("random.py", "gauss"): reasons.RANDOM,  # it draws two numbers at a time, and keeps one for the next call
    ("importlib._bootstrap>", "_find_and_load"): reasons.IMPORTS,
    ("threading.py", "_bootstrap"): reasons.side_effect("it starts a thread"),
    ("subprocess.py", "_execute_child"): reasons.side_effect("it starts a process"),
    ("pdb.py", "set_trace"): reasons.BREAKPOINT,
    ("bdb.py", "set_trace"): reasons.BREAKPOINT,
    ("weakref.py", "_registry"): reasons.side_effect("it uses a finalizer"),
    ("torch/utils/hooks.py", "next_id"): reasons.side_effect("it registers a hook"),
    ("torch/__init__.py", "set_default_device"): reasons.side_effect("it sets the default device"),
    ("_ufunc_config.py", "seterr"): reasons.side_effect("it changes one of NumPy's settings"),
}


class CodeFacts(NamedTuple):
    author: Author
    names: frozenset[str] = frozenset()  # of the attributes that the code uses, and its strings that could name one
    stores: frozenset[str] = frozenset()  # those of `names` that it may assign or delete
    globals: frozenset[str] = frozenset()  # the globals and builtins that it uses
    free_variables: tuple[str, ...] = ()  # the name of each cell of its closure
    inner: tuple[CodeType, ...] = ()  # the code of the functions that it defines
    imports: tuple[tuple[int, str], ...] = ()  # the number of leading dots and the module of each `import`
    computes_names: bool = False  # it may use an attribute that is not in `names`
    compares: bool = False  # it may compare two objects by `is`, which would tell a proxy from the real tensor
    refusal: Reason | None = None  # why it must not run in a speculation


def of_code(code: CodeType) -> CodeFacts:
    author = author_of(code)
    if author in (Author.OWN, Author.UNWATCHED):
        return CodeFacts(author, free_variables=code.co_freevars)
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _NOISE]
    strings = {sys.intern(x) for x in _strings(code.co_consts) if x.isidentifier()}
    attributes = [x for x in instructions if x.opname.endswith(_ATTRIBUTE_OPS) and type(x.argval) is str]
    variables = [x for x in instructions if x.opname.endswith(("_GLOBAL", "_DEREF"))]
    stores = {x.argval for x in attributes + variables if x.opname.startswith(("STORE", "DELETE"))}
    sets_by_string = not {"setattr", "delattr", "__setattr__", "__delattr__"}.isdisjoint(code.co_names)
    names = frozenset({x.argval for x in attributes} | strings)
    return CodeFacts(
        author,
        names,
        names & (stores | strings if sets_by_string else stores),
        frozenset(
            x.argval
            for at, x in enumerate(instructions)
            if x.opname.endswith(_GLOBAL_OPS) and not (x.argval in _ACCESSORS and _is_given_a_literal(instructions, at))
        ),
        code.co_freevars,
        tuple(constant for constant in code.co_consts if isinstance(constant, CodeType)),
        tuple((dots.argval, x.argval) for dots, x in zip(instructions, instructions[2:]) if x.opname == "IMPORT_NAME"),
        computes_names=not _TABLES.isdisjoint(names) or any(x.opname == "MATCH_CLASS" for x in instructions),
        compares=any(b.opname == "IS_OP" and not _is_constant(a) for a, b in itertools.pairwise(instructions)),
        refusal=_refusal(code, author, names, stores),
    )


def imported_by(imports: list[tuple[int, str]], variables: dict[str, Any]) -> list[ModuleType]:
    """The loaded modules that some code's `import` statements give. Loading any other one fails the speculation."""
    found = []
    for dots, name in imports:
        whole = importlib.util.resolve_name("." * dots + name, variables.get("__package__"))
        found += [sys.modules[each] for each in (whole, whole.partition(".")[0]) if each in sys.modules]
    return found


def _strings(constants: Any) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str:
            yield constant
        elif type(constant) in (tuple, frozenset):
            yield from _strings(constant)


def _is_constant(instruction: dis.Instruction) -> bool:
    """Besides literals, Python 3.14 loads the built-in `all`, `any` and `tuple`, to check that it may inline them."""
    return instruction.opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_SMALL_INT")


def _is_given_a_literal(instructions: Sequence[dis.Instruction], at: int) -> bool:
    """True if the accessor that is loaded at `at` is called with a literal name, as in `getattr(a.b, "c", default)`.

    Such a call computes no name, since the literal is among the code's strings.
    """
    rest = (x for x in instructions[at + 1 : at + _LONGEST_CALL])
    subject = next(x for x in rest if x.opname != "PUSH_NULL")
    literal = next((x for x in rest if x.opname != "LOAD_ATTR"), subject)
    is_name = literal.opname == "LOAD_CONST" and type(literal.argval) is str and literal.argval.isidentifier()
    if subject.opname not in _VARIABLE_LOADS or not is_name:
        return False
    # The literal is the whole argument if nothing but the call takes it off the interpreter's stack.
    above = 0  # how many items lie above it there
    for x in rest:
        if x.opname in ("CALL", "CALL_FUNCTION") and x.arg == 2 + above:
            return True
        if x.opcode in dis.hasjrel + dis.hasjabs or (above == 0 and x.opname.endswith(_ATTRIBUTE_OPS)):
            return False
        above += -1 - x.argval if x.opname == "CALL" else dis.stack_effect(x.opcode, x.arg)
        if above <= 0:
            return False
    return False


def _refusal(code: CodeType, author: Author, names: frozenset[str], stores: set[str]) -> Reason | None:
    """The user's code must not assign a special name, such as `__class__` or `__code__`: no snapshot holds those."""
    if author is Author.LIBRARY:
        known = _UNWATCHED_EFFECTS.items()
        own = (code.co_name, *code.co_names)
        return next((why for (file, name), why in known if name in own and code.co_filename.endswith(file)), None)
    special = names & _REFLECTION or {name for name in stores if name.startswith("__") and name.endswith("__")}
    return reasons.REFLECTS.format(code.co_name, min(special)) if special else None
