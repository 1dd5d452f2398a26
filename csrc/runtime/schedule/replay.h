// Runs a recorded op as the PyTorch call that it was.
#pragma once

#include "trace/trace.h"

namespace fb {

void replay(Trace& trace, int op, const char* reason);

}  // namespace fb
