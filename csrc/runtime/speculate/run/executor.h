// The one executor. It runs some instructions of a record for some rows, for a commit, a dry run or a wave.
#pragma once

#include "speculate/run/placement.h"

namespace fb {

// Rows that run in one flush. It stands for all rows until one is added.
class RowSet {
 public:
  explicit RowSet(const Record& record) : record_(record) {}

  void add(Seat seat) {
    members_.resize(record_.cohorts.size());
    members_[seat.cohort].push_back(seat.member);
  }
  size_t width(Owner owner) const {
    return members_.empty() || !owner.is_cohort() ? record_.width(owner) : members_[owner.cohort()].size();
  }
  int member(Owner owner, size_t at) const { return members_.empty() ? at : members_[owner.cohort()][at]; }

 private:
  const Record& record_;
  std::vector<std::vector<int>> members_;
};

struct RunOptions {
  // No later run needs these rows. So this one takes over their storages, and frees each after its last use.
  bool is_last = false;
  // This makes it a dry run, which writes none of the user's memory. It keeps the marked values, and drops most others.
  const std::vector<bool>* dry_run_for = nullptr;
};

// Needs the GIL. Gives the exception if planning was interrupted, after which the ops have run all the same.
std::exception_ptr execute(Placement& placement, c10::ArrayRef<int> instructions, const RowSet& rows,
                           RunOptions options);

}  // namespace fb
