// Cuts a flush where the iterations of a loop meet, so that no plan depends on how many there are.
#pragma once

#include "trace/trace.h"

namespace fb {

// Replaces each running total over the list by one op, in the trace and in `selected`.
void gather_accumulations(Trace& trace, std::vector<int>& selected);

// The ops of each phase, in order. Iterations meet in a stack or an accumulation, and in a value that many of them
// read.
std::vector<std::vector<int>> split_into_phases(Trace& trace, const std::vector<int>& selected);

// Phases hold a temporary for all iterations at once. If that is more than allowed, cuts the ops into runs that fit.
std::vector<std::vector<int>> split_to_fit(const Trace& trace, const std::vector<int>& selected,
                                           const std::vector<std::vector<int>>& phases);

}  // namespace fb
