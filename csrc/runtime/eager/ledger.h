// Weighs what a block's recording saves against what it costs, and rests a block that keeps losing.
// The prices are fixed, in about nanoseconds, so the same program makes the same choices in every run.
#pragma once

#include "core/tensors.h"

namespace fb {

inline const char* const kResting =
    "recording has stopped for a while, since it cost more than it saved in earlier runs";

class Ledger {
 public:
  static constexpr int64_t kBoxedCall = 300, kQuickCall = 80, kBoxedRecord = 300, kReplay = 1100, kFlush = 800,
                           kDeclined = 400, kResult = 250, kDissolve = 600;
  // A twentieth of a call that a Python handler serves, beside which the recorder costs nothing.
  static constexpr int64_t kHandledCall = -1500;

  // Of a launch that stands for `calls` on single tensors and `items` of foreach ops, of about `size` elements each.
  static int64_t launch(bool cuda, int64_t calls, int64_t items, int64_t size) {
    const int64_t traffic = cuda ? size / 512 : size / 8;
    return 2000 - calls * ((cuda ? 4000 : 1000) + traffic) - items * ((cuda ? 100 : 600) + traffic);
  }

  // `site` tells blocks apart that begin with the same calls.
  explicit Ledger(uint64_t site = 0, bool active = false) : opening_(site), active_(active) {}

  // For each call, which stands for `ops`, with its first tensor if that is at hand. False if the block is to stop
  // recording. Must not hold the trace's lock.
  bool admit(const void* op, const at::TensorBase* first, int64_t ops) {
    const int64_t before = ops_;
    ops_ += ops;
    if (before >= kOpening && ops_ < next_review_) return true;
    if (before < kOpening) {
      const uint64_t kind = first && first->defined() ? int(first->scalar_type()) + (first->is_cpu() << 8) : 0;
      opening_ = (opening_ + uint64_t(op) + (kind << 48) + (uint64_t(ops) << 24)) * 0x9e3779b97f4a7c15u;
      if (first && first->defined() && is_ordinary(*first)) opening_ += first->numel();
    }
    return ops_ < kOpening || !active_ || review(before < kOpening);
  }

  void close();

  int64_t loss = 0;
  bool planned = false, resting = false;

 private:
  static constexpr int64_t kOpening = 6, kLongRun = 1 << 15;

  bool review(bool opens);

  uint64_t opening_;
  bool active_;
  int64_t ops_ = 0, next_review_ = kLongRun;
};

}  // namespace fb
