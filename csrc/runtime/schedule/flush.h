// Runs pending ops: as kernels where a chain repeats, and otherwise as the PyTorch calls that they were.
#pragma once

#include "trace/trace.h"

namespace fb {

// The ops are given in order, and are retired.
void run_ops(Trace& trace, std::vector<int>& selected);

// The rest are its steps. The first three change the trace and `selected`.

// Drops the opaque ops whose results nobody can see, such as the indices of `max` over a dimension.
void drop_dead_calls(Trace& trace, std::vector<int>& selected);

// Spells `stack` as ops that fuse: a running total if it is only summed or averaged, and otherwise a copy of each item.
void expand_stacks(Trace& trace, std::vector<int>& selected);

// Replaces each running total over the list by one op.
void gather_accumulations(Trace& trace, std::vector<int>& selected);

// The ops of each phase, in order. Iterations meet in a stack or an accumulation, and in a value that many of them
// read.
std::vector<std::vector<int>> split_into_phases(Trace& trace, const std::vector<int>& selected);

// Phases hold a temporary for all iterations at once. If that is more than allowed, cuts the ops into runs that fit.
std::vector<std::vector<int>> split_to_fit(const Trace& trace, const std::vector<int>& selected,
                                           const std::vector<std::vector<int>>& phases);

// Runs an op as the PyTorch call that it was. `cause` is the line that needed it before other tensors' ops could join
// it, if any.
void replay(Trace& trace, int op, const Reason* reason, events::Site cause);

}  // namespace fb
