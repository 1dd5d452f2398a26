// Runs pending ops: as kernels where a chain repeats, and otherwise as the PyTorch calls that they were.
#pragma once

#include "trace/trace.h"

namespace fb {

// The ops are given in order, and are retired.
void run_ops(Trace& trace, std::vector<int>& selected);

}  // namespace fb
