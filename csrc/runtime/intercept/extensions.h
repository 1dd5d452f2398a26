// An extension reads and writes tensor memory without the dispatcher. So each of its functions that Python can call is
// given a hook: pending work runs first, nothing is recorded inside, and a speculation is dropped.
#pragma once

#include "core/python.h"

namespace fb {

// These need the GIL. The hooks stay for good, so that opening a block takes no time for each function.

// Hooks the extensions that have been loaded since the last call.
void hook_new_extensions();

// For a function that loads a library. It is hooked too, since the library runs code of its own as it loads.
void hook_loader(py::handle function);

// For a class whose instances call any native address, as ctypes' functions do.
void hook_instances_of(py::handle type);

}  // namespace fb
