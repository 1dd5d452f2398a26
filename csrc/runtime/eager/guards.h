// Some of torch's Python functions reach memory without the dispatcher. While a block is open, each of them
// first runs the work that it would miss.
#pragma once

#include <Python.h>

namespace fb {

// Mirrors Guard in foreach_backend/eager/escapes.py.
enum class GuardKind { Tensor, Export, Everything, CompiledCall, RestoresKeys, EntersMode };

// The function's C pointer is swapped, so a reference that was taken earlier is guarded too.
void add_guard(PyObject* function, GuardKind kind);

// These need the GIL.
void arm_guards();
void disarm_guards();

}  // namespace fb
