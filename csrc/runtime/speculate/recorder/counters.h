// A step may count in a small CPU tensor of its optimizer's. Ops on such a counter run at once, so that Python can read
// it, and this keeps what is needed to undo them.
#pragma once

#include "trace/results.h"

namespace fb {

class Counters {
 public:
  // Call this before the counter first changes.
  void save(const c10::Storage& counter) { saved_.emplace_back(counter, copy_of(counter)); }
  bool have_changed() const { return !saved_.empty(); }

  // Puts the old values back. A second call brings back the new ones.
  void swap() {
    for (const auto& [counter, other] : saved_) {
      char* const now = static_cast<char*>(counter.mutable_data());
      std::swap_ranges(now, now + std::min(counter.nbytes(), other.nbytes()), static_cast<char*>(other.mutable_data()));
    }
  }

 private:
  std::vector<std::pair<c10::Storage, c10::Storage>> saved_;
};

}  // namespace fb
