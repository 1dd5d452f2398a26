// A program without a race tells another thread when that may touch a tensor: by a lock, a queue or a pipe, or by
// starting it or waiting for it. At each such call the thread's pending work runs first, and a speculation is dropped.
#pragma once

#include "core/python.h"

namespace fb {

// Takes `handoffs()` and `is_private` of foreach_backend/compat/threads.py. The hooks stay for good. Needs the GIL.
void hook_handoffs(py::handle functions, py::object exempts);

// Returns once no other thread is running its work for a handoff.
void wait_for_handoff();

}  // namespace fb
