// The commonest calls are recorded straight from Python. Torch's argument parser and dispatcher cost twice as much
// as recording does. Any call that is not of the plainest kind takes the long way.
#pragma once

#include "core/python.h"

namespace fb {

// Takes a FastPath of foreach_backend/frontends/eager/fast_paths.py. These need the GIL.
void add_grad_fast_path(pybind11::handle descriptor);
void add_fast_path(py::handle entry);
void arm_fast_paths();
void disarm_fast_paths();

}  // namespace fb
