// Python functions whose result would differ from row to row unseen. In a trial they fail it, before they run.
#pragma once

#include "core/python.h"

namespace fb {

void add_tripwire(py::handle function, const Reason* reason, Trip trip);

// With `is_grad`, only setting it on a shared tensor trips.
void add_property_tripwire(py::handle descriptor, const Reason* reason, bool is_grad);

// These need the GIL.
void arm_tripwires();
void disarm_tripwires();

}  // namespace fb
