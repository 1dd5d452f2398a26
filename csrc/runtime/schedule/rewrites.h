// What a flush does with opaque ops once it knows who uses their results. Both change the trace and `selected`.
#pragma once

#include "trace/trace.h"

namespace fb {

// Drops those whose results nobody can see, such as the indices of `max` over a dimension.
void drop_dead_calls(Trace& trace, std::vector<int>& selected);

// Spells `stack` as ops that fuse: a running total if it is only summed or averaged, and otherwise a copy of each item.
void expand_stacks(Trace& trace, std::vector<int>& selected);

}  // namespace fb
