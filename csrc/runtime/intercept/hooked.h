// Puts hooks on the native functions that Python calls in a block. Each source file explains its kind. All but
// `wait_for_handoff` need the GIL.
#pragma once

#include "core/python.h"

namespace fb {

// For a function of torch that bypasses the dispatcher.
void add_escape(PyObject* function, Escape kind);

// The same for the table of functions behind `__dlpack_c_exchange_api__`. Its hooks stay for good.
void add_dlpack_escapes(void* table);

void arm_escapes();
void disarm_escapes();

// Takes a FastPath of foreach_backend/frontends/eager/fast_paths.py.
void add_fast_path(py::handle entry);
void add_grad_fast_path(py::handle descriptor);
void arm_fast_paths();
void disarm_fast_paths();

// The hooks below stay for good, so that opening a block takes no time for each function.

// Hooks the extensions that have been loaded since the last call.
void hook_new_extensions();

// For a function that loads a library. It is hooked too, since the library runs code of its own as it loads.
void hook_loader(py::handle function);

// For a class whose instances call any native address, as ctypes' functions do.
void hook_instances_of(py::handle type, py::object harmless_caller);

// Takes `handoffs()` and `is_private` of foreach_backend/compat/threads.py.
void hook_handoffs(py::handle functions, py::object exempts);

// Returns once no other thread is running its work for a handoff.
void wait_for_handoff();

}  // namespace fb
