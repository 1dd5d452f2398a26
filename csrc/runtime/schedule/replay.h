// Runs a recorded op as the PyTorch call that it was.
#pragma once

#include "trace/trace.h"

namespace fb {

// `cause` is the line that needed it before other tensors' ops could join it, if any.
void replay(Trace& trace, int op, const Reason* reason, events::Site cause);

}  // namespace fb
