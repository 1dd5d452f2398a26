"""Says whose code, class or module something is: the user's, or a library's.

The libraries are torch, NumPy, the standard library and this package. Any other package counts as the user's. The
watcher trusts a library with its own variables, and a report names the innermost line that is not a library's.
"""

from __future__ import annotations

import functools
import os
import sys
from enum import IntEnum
from types import CodeType, ModuleType

from ..compat import distributed

_OWN_PACKAGE = __name__.partition(".")[0]
_PACKAGES = ("torch", "numpy", _OWN_PACKAGE)  # importing torch imports NumPy, if that is installed
_OUTPUT = ("logging", "warnings", "_py_warnings")
_STANDARD = os.path.join(os.path.dirname(os.__file__), "")

# How the paths of each library's files start. The runtime is given the same table, since it must find the user's line
# at times when it cannot call Python. The standard library is listed by module, as `site-packages` may lie inside it.
LIBRARY_PREFIXES = {
    **{os.path.join(x, ""): name for name in _PACKAGES for x in getattr(sys.modules.get(name), "__path__", ())},
    **{x: name for name in sys.stdlib_module_names for x in (f"{_STANDARD}{name}/", f"{_STANDARD}{name}.py")},
    **{f"<frozen {name}{end}": name for name in sys.stdlib_module_names for end in ".>"},
    f"{_STANDARD}lib-dynload/": "lib-dynload",
    "<eval_with_key>": "fx",
}
# The watcher follows the code of these libraries as it does the user's. A mock keeps its calls under computed names,
# and the code that FX generates has the user's objects as its globals.
_UNTRUSTED = ("unittest", "fx")


class Author(IntEnum):
    USER = 0
    LIBRARY = 1  # the names in its code are followed, but its globals are not watched
    UNWATCHED = 2  # neither this code nor the code that it calls is watched
    OWN = 3  # this package's code is not read, but the code that it calls is watched


def is_users(file: str) -> bool:
    return _library_at(file) is None


@functools.lru_cache(4096)
def _library_at(file: str) -> str | None:
    return next((name for prefix, name in LIBRARY_PREFIXES.items() if file.startswith(prefix)), None)


def author_of(code: CodeType) -> Author:
    # A named tuple's constructor is compiled from a string, and typing_extensions, which torch imports, puts its own
    # functions into `typing`. Both count as the standard library.
    if code.co_names == ("_tuple_new",) or code.co_filename.endswith("/typing_extensions.py"):
        return Author.LIBRARY
    library = _library_at(code.co_filename)
    if library is None or library in _UNTRUSTED:
        return Author.USER
    if library in _OUTPUT or distributed.is_dtensor_method(code):
        return Author.UNWATCHED
    if library != _OWN_PACKAGE:
        return Author.LIBRARY
    return Author.UNWATCHED if code.co_name == "__torch_dispatch__" else Author.OWN


def is_library_module(module: ModuleType) -> bool:
    """A name proves nothing for the standard library, since users have modules called `code` and `test` too."""
    variables = ModuleType.__getattribute__(module, "__dict__")
    package, file = str(variables.get("__name__")).partition(".")[0], variables.get("__file__")
    is_standard = type(file) is not str or _library_at(file) not in (None, *_UNTRUSTED)
    return package in _PACKAGES or (package in sys.stdlib_module_names and is_standard)


def is_library_class(kind: type) -> bool:
    module = sys.modules.get(str(kind.__module__))
    return isinstance(module, ModuleType) and is_library_module(module)


def is_own_class(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == _OWN_PACKAGE
