// Runs a batch with slices on the CPU.
#pragma once

#include "launch/batch.h"

namespace fb {

int64_t launch_cpu_slices(const Batch& batch);

}  // namespace fb
