// Tells a watcher of each piece of Python that its thread is about to run, through the interpreter's hook of PEP 523.
#pragma once

#include "watch/watcher.h"

namespace fb {

// The watcher of this thread's code. It is null outside a speculation, and in code that is not watched: logging,
// warnings and DTensor's handler.
inline thread_local Watcher* frame_watcher = nullptr;

// The code in which DTensor works out a new op's sharding on fake tensors. It runs with the speculation suspended.
inline py::handle sharding_propagation;
// The code in which DTensor caches a mask. It fails a speculation, since the mask would be a proxy.
inline py::handle mask_keeping;

class Speculation;

// While this object lives, the thread runs as if it were in no speculation: nothing is recorded in it, or watched.
class Suspension {
 public:
  Suspension();
  Suspension(const Suspension&) = delete;
  ~Suspension();

 private:
  Watcher* const watcher_;
  Speculation* const own_;
};

// While this object lives, the watcher is told of this thread's code. The constructor and the destructor need the GIL.
class FrameWatch {
 public:
  explicit FrameWatch(Watcher& watcher);  // throws a Refusal if the interpreter cannot be hooked
  FrameWatch(const FrameWatch&) = delete;
  ~FrameWatch();

  // A forked child calls this, since it has only the thread that forked.
  static void forget_other_threads();

 private:
  Watcher* const outer_;
};

}  // namespace fb
