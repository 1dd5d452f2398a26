// Binds every row to the ops of its cohort, and runs them.
#pragma once

#include "speculate/mapping.h"

namespace fb {

bool memory_suffices(const Mapping& mapping);

// Needs the GIL. Gives the exception if it was interrupted. The ops have run all the same, so the state must follow.
std::exception_ptr run_for_all_rows(Mapping& mapping);

}  // namespace fb
