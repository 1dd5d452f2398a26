"""Notes the memory that DLPack and `__cuda_array_interface__` hand to other libraries, whose ops cannot be deferred.

This begins as the package is imported, long before there is a runtime, so it has only Python and ctypes to work with.
DLPack is given a tensor of its own on the same memory. That tensor lives until the consumer lets go of its array.
"""

from __future__ import annotations

import ctypes
import functools
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import escapes

# Is given a tensor on the memory, and whether the export lasts only as long as that tensor does.
Listener = Callable[[torch.Tensor, bool], None]

_listener: Listener | None = None
_failure: Exception | None = None
_earlier: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # tensors and storages, by `id`
_kept: list[object] = []  # native code holds their addresses
_table_slots: list[tuple[ctypes.c_void_p, int | None]] = []  # each with what torch had there

_METH_VARARGS_AND_KEYWORDS = 3
_EXPORT_SLOT = 3  # of `managed_tensor_from_py_object_no_sync`, among the words of DLPack's exchange table
_Export = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _CallableModule(types.ModuleType):
    """A built-in function whose first argument is a module is printed and pickled by its own name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__("torch._C")
        self.function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def watch() -> None:
    """On a torch that has changed, the import must still work. So an error waits for `hand_over`."""
    global _failure
    try:
        _watch()
    except Exception as error:
        _failure = error


def _watch() -> None:
    for function in escapes.dlpack_functions():
        _put_in_front(function, _export)
    for table in escapes.dlpack_tables():
        _watch_exchange(table)
    interface: Any = vars(torch.Tensor)["__cuda_array_interface__"]

    @functools.wraps(interface.fget)
    def describe(tensor: torch.Tensor) -> Any:
        description = interface.fget(tensor)
        _note(tensor, ends_with_it=False)  # nothing tells when the consumer is done
        return description

    torch.Tensor.__cuda_array_interface__ = property(describe)  # type: ignore[assignment,method-assign]


def hand_over(listener: Listener) -> None:
    """Tells the runtime of all exports so far, and of later ones. It hooks the exchange tables itself."""
    global _listener
    if _failure:
        raise _failure
    _listener = listener
    for slot, original in _table_slots:
        slot.value = original
    for held in list(_earlier.values()):
        if isinstance(held, torch.Tensor):
            listener(held, True)
        else:
            listener(torch.empty(0, dtype=torch.uint8, device=held.device).set_(held), False)


def _note(tensor: torch.Tensor, ends_with_it: bool) -> None:
    if _listener:
        _listener(tensor, ends_with_it)
    else:
        held = tensor if ends_with_it else tensor.untyped_storage()
        _earlier[id(held)] = held


def _export(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not args and "data" in kwargs:
        args = (kwargs.pop("data"),)
    if not args or not isinstance(args[0], torch.Tensor):
        return function(*args, **kwargs)
    with torch._C.DisableTorchFunction():
        alias = args[0].detach()
    result = function(alias, *args[1:], **kwargs)
    _note(alias, ends_with_it=True)
    return result


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


def _put_in_front(builtin: Any, wrapper: Callable[..., Any]) -> None:
    """Makes the function object itself call `wrapper(original, ...)`, since scripts import it before they import us.

    A built-in function is a C function and the first argument for it. Those become `PyObject_Call` and the wrapper.
    """
    fields = (ctypes.c_void_p * 2).from_address(id(builtin) + object.__basicsize__)
    definition = _MethodDefinition.from_address(fields[0] or 0)
    if definition.flags != _METH_VARARGS_AND_KEYWORDS:
        raise LookupError(f"torch._C.{builtin.__name__} takes its arguments in an unknown way")
    copy = _python_api("PyCFunction_NewEx", ctypes.py_object, *[ctypes.c_void_p] * 3)
    target = _CallableModule(functools.partial(wrapper, copy(fields[0], fields[1], None)))
    call = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p)
    own = _MethodDefinition(definition.name, call, definition.flags, definition.doc)
    for needed in (own, target):  # the function outlives this module
        _python_api("Py_IncRef", None, ctypes.py_object)(needed)
    fields[:] = [ctypes.addressof(own), id(target)]


def _watch_exchange(table: object) -> None:
    get_pointer = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    slot = ctypes.c_void_p.from_address(get_pointer(table, b"dlpack_exchange_api") + 8 * _EXPORT_SLOT)
    original = _Export(slot.value or 0)

    def export(tensor: Any, result: int) -> int:
        try:
            return int(_export(original, tensor, result))
        except Exception as error:  # ctypes cannot pass it on, so the consumer learns only that the export has failed
            warnings.warn(f"DLPack cannot export this tensor: {error}", RuntimeWarning, stacklevel=2)
            return -1

    _kept.append(callback := _Export(export))
    _table_slots.append((slot, slot.value))
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
