// Records a call that has no kernel. Needs the trace's lock.
#pragma once

#include "ops/operator.h"

namespace fb {

using Returns = c10::SmallVector<c10::IValue, 2>;

// Returns null once recorded. Reports give `why_no_kernel` when it runs, and so does this if it must run now.
const Reason* record_opaque(Operator& op, c10::ArrayRef<c10::IValue> arguments, const Reason* why_no_kernel,
                            Returns& returns);

// True for a factorisation or a solve that may raise because of its operands' values.
bool may_raise(const Operator& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace fb
