// A user may register a kernel over one of ATen's. A call that could reach such a kernel is never recorded.
#pragma once

#include "ops/operator.h"

namespace fb {

// While this is false, no call need be asked about.
inline std::atomic<bool> may_have_overrides{true};

// Gives the reason if PyTorch must run the op at its line. Needs the trace's lock.
const Reason* why_overridden(const Operator& op);

// Call this after code that may have registered or removed a kernel. Finding out takes some microseconds, later.
void expect_registrations();

// How often ATen's kernels have been found changed.
size_t registration_changes();

// From now on, gives this reason for every op.
void stop_recording(const Reason* reason);

}  // namespace fb
