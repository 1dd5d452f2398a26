"""How an extension is told from other libraries, and the ways by which Python reaches native code."""

from __future__ import annotations

import _ctypes
import _imp
import os

import torch

# The first is in libc10, which all code that handles a tensor links. The second is in each CPU kernel of Inductor's,
# which is given its tensors' addresses by a function that no linker sees.
SYMBOLS = ["_ZN3c1015GetCPUAllocatorEv", "PyInit_kernel"]

LOADERS = [_imp.create_dynamic, _imp.exec_dynamic, _ctypes.dlopen]
FOREIGN_FUNCTION = _ctypes.CFuncPtr


def folders_of_torch() -> list[str]:
    """Its own functions are listed in `escapes`. Conda links the libraries into the package from its prefix."""
    package = os.path.dirname(torch.__file__)
    libraries = (entry.path for entry in os.scandir(os.path.join(package, "lib")) if entry.is_symlink())
    return [os.path.join(os.path.realpath(package), ""), *map(os.path.realpath, libraries)]
