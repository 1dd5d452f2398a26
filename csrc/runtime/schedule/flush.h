// Runs pending ops: as kernels where a chain repeats, and otherwise as the PyTorch calls that they were.
#pragma once

#include "trace/trace.h"

namespace fb {

// The ops are given in order, and are retired.
void run_ops(Trace& trace, std::vector<int>& selected);

// Reports name the user's current line as the cause of a flush. While this lives, they name the given one.
class ScopedCause {
 public:
  explicit ScopedCause(events::Site site) : outer_(std::exchange(given_, site)) {}
  ScopedCause(const ScopedCause&) = delete;
  ~ScopedCause() { given_ = outer_; }

  static events::Site current() { return given_ ? *given_ : events::current_site(); }

 private:
  static inline thread_local std::optional<events::Site> given_;
  const std::optional<events::Site> outer_;
};

// The cause of work that would have run now in any case.
constexpr events::Site kEndOfBlock;

}  // namespace fb
