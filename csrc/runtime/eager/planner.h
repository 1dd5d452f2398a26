// The Python side of eager mode, which is asked only about what has not been seen before.
#pragma once

#include "core/python.h"
#include "core/tensors.h"

namespace fb {

// The module foreach_backend.eager.planner.
inline py::handle planner;

struct InPython {
  BareDispatch bare;
  py::gil_scoped_acquire gil;
};

}  // namespace fb
