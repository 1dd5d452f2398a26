// Tells a watcher of each piece of Python that its thread is about to run, through the interpreter's hook of PEP 523.
#pragma once

#include "watch/watcher.h"

namespace fb {

// Null while the thread is in no speculation, and while it writes a log or a warning.
inline thread_local Watcher* frame_watcher = nullptr;

// Needs the GIL at both ends, and a speculation in between.
class FrameWatch {
 public:
  explicit FrameWatch(Watcher& watcher);  // throws a Refusal if another tool has the hook
  FrameWatch(const FrameWatch&) = delete;
  ~FrameWatch();

  static void forget_other_threads();  // for a forked child
};

}  // namespace fb
