// Runs a batch with rows on the CPU.
#pragma once

#include "launch/batch.h"

namespace fb {

int64_t launch_cpu_rows(const Batch& batch);

}  // namespace fb
