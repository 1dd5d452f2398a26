// Runs a schedule over the trace, for as many tensors at a time as its temporaries allow.
#pragma once

#include "schedule/schedule.h"

namespace fb {

// Retires the ops of the plans that are fused. Throws Shortage if even one tensor's work does not fit.
void run_in_waves(Trace& trace, Assignment& assignment);

}  // namespace fb
