// Counts the memory that the program has dropped, and that pending ops keep alive.
#pragma once

#include "core/memory.h"
#include "trace/data.h"

namespace fb {

class Retention {
 public:
  void add(size_t bytes) { uncounted_bytes_ += bytes; }  // that have come into the trace
  void forget(Buffer& buffer) { retained_bytes_ -= std::exchange(buffer.retained_bytes, 0); }
  void forget_buffers() { retained_bytes_ = counted_buffers_ = 0; }

  bool is_due() const { return uncounted_bytes_ > allowance_for(policy::kRecountEighths); }
  bool is_over_budget(TraceData& trace);

 private:
  size_t uncounted_bytes_ = 0, counted_bytes_ = 0, retained_bytes_ = 0, counted_buffers_ = 0;
};

}  // namespace fb
