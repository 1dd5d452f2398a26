#include "eager/ledger.h"

#include <unordered_map>

#include "eager/trace.h"

namespace fb {
namespace {

constexpr int64_t kLeastOps = 64;  // a smaller block has little to lose
// A first run makes state, and the first few make plans.
constexpr int kMostLosses = 2, kMostPlannings = 8;
constexpr int kFirstRest = 32, kLongestRest = 512;  // in runs
constexpr size_t kMostHistories = 4096;

struct History {
  int losses = 0, plannings = 0;  // in a row
  int rest = 0, rest_left = 0;
};

// By how the block opens. Guarded by the trace's lock.
auto& histories = *new std::unordered_map<uint64_t, History>;

}  // namespace

bool Ledger::review(bool opens) {
  if (!opens) {
    // A block that holds a whole training loop has no later run to learn for.
    next_review_ = ops_ + kLongRun;
    return !(resting = loss > 0 && Trace::idle());
  }
  const TraceLock lock;
  const auto found = histories.find(opening_);
  if (found == histories.end() || found->second.rest_left == 0) return true;
  --found->second.rest_left;
  active_ = false;
  return !(resting = true);
}

void Ledger::close() {
  if (!active_ || ops_ < kLeastOps || TraceLock::held()) return;
  const TraceLock lock;
  if (loss <= 0 && !planned) return void(histories.erase(opening_));
  if (histories.size() > kMostHistories) histories.clear();
  History& history = histories[opening_];
  history.losses = loss > 0 ? history.losses + 1 : 0;
  history.plannings = planned ? history.plannings + 1 : 0;
  if (history.losses >= kMostLosses || history.plannings >= kMostPlannings) {
    history.rest_left = history.rest = std::clamp(2 * history.rest, kFirstRest, kLongestRest);
  }
}

}  // namespace fb
