// Finds out when a CPU kernel may scatter in any order, and over what it has just gathered.
#pragma once

#include "launch/batch.h"

namespace fb {

// True if no two elements are written to one place, and each is gathered only from where it is written.
bool scatters_apart(const Batch& batch, size_t member);

}  // namespace fb
