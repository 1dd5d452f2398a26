// Traps stand in front of native functions whose results would differ from row to row unseen, such as `id` or a clock.
// In a speculation a trap fails it before the function runs. foreach_backend/watch/traps.py lists them.
#pragma once

#include "core/python.h"

namespace fb {

void add_trap(py::handle function, const Reason* reason, Trigger trigger);

// The replacement is called in place of the function if an argument is lazy. It may decline by giving NotImplemented.
void add_replacement(py::handle function, py::object replacement);

// Takes the code of `Tensor.__hash__`, which may call `id` on a proxy.
void allow_tensor_hash(py::object code);

void add_property_trap(py::handle descriptor, const Reason* reason, Trigger trigger);

// These need the GIL.
void arm_traps();
void disarm_traps();

}  // namespace fb
