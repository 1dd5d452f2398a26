// Predicts which calls will run alone. Recording a small op only to replay it costs a third more than running it.
// Our rounding is not always ATen's, so a prediction may change bits. It therefore uses only the open block's calls.
#pragma once

#include "core/events.h"

namespace fb {

class Predictor {
 public:
  // The signatures of a call and of the three before it, which stand in for its line of source.
  using Context = uint64_t;

  Context advance(int signature) { return context_ = context_ << 16 | uint16_t(signature + 1); }

  // True if the call last given to `advance` should run now. Each guess spends credit, so the loop is tried again from
  // time to time.
  bool expects_alone(int64_t elements) {
    const Entry& known = entry(context_);
    if (elements > policy::kMaxPredictedElements || known.alone < policy::kMinRunsAlone || known.alone < known.recorded)
      return false;
    if (--credit_ <= 0) ++epoch_;
    return true;
  }

  void recorded(Context context) { ++entry(context).recorded; }

  // The user's line that flushed this same call alone, the last time that it was recorded.
  events::Site cause() { return entry(context_).cause; }

  void ran_alone(Context context, events::Site cause) {
    ++entry(context).alone;
    entry(context).cause = cause;
    credit_ = std::min(credit_ + policy::kPredictionsPerOp, policy::kMaxPredictions);
  }

  void forget() { ++epoch_, credit_ = 0, context_ = 0; }

 private:
  static constexpr int kTableBits = 10;

  struct Entry {
    Context context = 0;
    uint64_t epoch = 0;
    int64_t recorded = 0, alone = 0;
    events::Site cause;
  };

  Entry& entry(Context context) {
    Entry& slot = entries_[context * 0x9e3779b97f4a7c15u >> (64 - kTableBits)];
    if (slot.context != context || slot.epoch != epoch_) slot = {context, epoch_};
    return slot;
  }

  std::array<Entry, 1 << kTableBits> entries_;
  Context context_ = 0;
  uint64_t epoch_ = 0;
  int credit_ = 0;
};

}  // namespace fb
