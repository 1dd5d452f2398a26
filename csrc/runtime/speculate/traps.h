// Python functions whose result would differ from row to row unseen. In a speculation they fail it, before they run.
#pragma once

#include "core/python.h"

namespace fb {

void add_trap(py::handle function, const Reason* reason, Trigger trigger);

// It is called instead of the function if an argument is lazy, and may give NotImplemented.
void add_replacement(py::handle function, py::object replacement);
void allow_tensor_hash(py::object code);

void add_property_trap(py::handle descriptor, const Reason* reason, Trigger trigger);

// These need the GIL.
void arm_traps();
void disarm_traps();

}  // namespace fb
