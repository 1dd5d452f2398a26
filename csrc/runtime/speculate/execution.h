// Binds every row to the ops of its cohort, and runs them.
#pragma once

#include "speculate/mapping.h"

namespace fb {

// By memory, for each row of its cohort. Empty for a memory that needs none before the ops run, and is gone after them.
using MadeStorages = std::vector<std::vector<c10::Storage>>;

bool memory_suffices(const Mapping& mapping);

// Needs the GIL. Gives the exception if it was interrupted. The ops have run all the same, so the state must follow.
std::exception_ptr run_for_all_rows(Mapping& mapping, MadeStorages& made);

}  // namespace fb
