// The commonest calls are recorded straight from Python. Torch's argument parser and dispatcher cost twice as much
// as recording does. Any call that is not of the plainest kind takes the long way.
#pragma once

#include "core/python.h"

namespace fb {

// Takes a Shortcut of foreach_backend/frontends/eager/fast_paths.py. These need the GIL.
void add_grad_shortcut(pybind11::handle descriptor);
void add_shortcut(py::handle entry);
void arm_shortcuts();
void disarm_shortcuts();

}  // namespace fb
