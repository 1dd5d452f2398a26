// Some of torch's Python functions reach memory without the dispatcher. While a block is open, each of them
// first runs the work that it would miss.
#pragma once

#include <Python.h>

namespace fb {

// Mirrors Guard in foreach_backend/private/escapes.py.
enum class GuardKind { Tensor, Export, Everything, CompiledCall, RestoresKeys, EntersMode, ListsKeys };

// The function's C pointer is swapped, so a reference that was taken earlier is guarded too.
void add_guard(PyObject* function, GuardKind kind);

// The same for the table of functions behind `__dlpack_c_exchange_api__`.
void add_dlpack_guards(void* table);

// These need the GIL.
void arm_guards();
void disarm_guards();

}  // namespace fb
