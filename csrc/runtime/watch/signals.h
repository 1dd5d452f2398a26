// Holds back the signals that have a handler in Python, so that no handler runs between a speculation's start and its
// commit. A handler would see half a step, and what it wrote would be undone with the speculation's own writes.
#pragma once

#include "core/python.h"

namespace fb {

// Only the main thread may call these, since only it runs handlers. They need the GIL, and holds may nest.
void hold_signals();
void release_signals();      // the end of the outermost hold raises the signals that came during it
void forget_held_signals();  // a forked child calls this, since the signals that came were its parent's

inline thread_local bool holds_signals = false;

// This is set while the user's code runs. That code may never end, so a second Ctrl-C is then let through.
inline std::atomic<bool> is_interruptible{false};

}  // namespace fb
