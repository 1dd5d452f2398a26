// Compares a representative's proxies with its real objects once the user's code has run, and describes the difference.
#pragma once

#include "speculate/recorder/proxies.h"

namespace fb {

// Throws a Refusal for what cannot be repeated for other rows. The values that a recipe uses become the cohort's.
Outcome read_outcome(Recorder& recorder, const RowProxies& proxies, Atoms& atoms, PyObject* result);

}  // namespace fb
