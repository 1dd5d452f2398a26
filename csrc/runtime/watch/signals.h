// Holds back the signals that have a handler in Python, so that no handler runs between a speculation's start and its
// commit.
#pragma once

#include <signal.h>

#include "core/python.h"

namespace fb {

// For the main thread, which is the only one that runs handlers. Holds may nest. These need the GIL.
void hold_signals();
void release_signals();      // the signals that came meanwhile are raised again
void forget_held_signals();  // for a forked child

// While the user's code runs, which may never end, a second Ctrl-C is let through.
inline thread_local bool holds_signals = false;
inline std::atomic<bool> is_interruptible{false};

}  // namespace fb
