// The batching rule of matrix products: those of one shape run as one of torch's batched calls.
#pragma once

#include "launch/opaque.h"

namespace fb {

// For `mm`, `bmm`, `addmm` and `baddbmm`. Gives the call its result and, if it is small, its rule. False, with the call
// as it was, unless it is a product of floats that PyTorch surely accepts.
bool describe_product(OpaqueCall& call);

}  // namespace fb
