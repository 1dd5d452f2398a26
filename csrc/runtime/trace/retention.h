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

  // Most tensors are dropped soon after they are made. The rest are looked at whenever there are a quarter more.
  bool is_over_budget(TraceData& trace) {
    constexpr size_t kRecentBuffers = 48;
    counted_bytes_ += std::exchange(uncounted_bytes_, 0);
    const size_t budget = allowance_for(policy::kRetainedEighths), count = trace.buffers.size();
    if (counted_bytes_ <= budget) return false;
    const bool all = count > counted_buffers_ + counted_buffers_ / 4;
    if (all) counted_buffers_ = count;
    for (size_t at = all ? 0 : count - std::min(count, kRecentBuffers); at < count; ++at) {
      Buffer& buffer = trace.buffers[at];
      if (buffer.unallocated || (buffer.column != kNone && !all)) continue;
      size_t bytes = 0;
      trace.for_each_storage(buffer, [&](const c10::Storage& held) {
        bytes += holders(held) == 1 && held.data_ptr().get_context() ? held.nbytes() : 0;
      });
      retained_bytes_ += bytes - std::exchange(buffer.retained_bytes, bytes);
    }
    return retained_bytes_ > budget;
  }

 private:
  size_t uncounted_bytes_ = 0, counted_bytes_ = 0, retained_bytes_ = 0, counted_buffers_ = 0;
};

}  // namespace fb
