// The commit: does for every row what was recorded for its cohort. From its first write on there is no way back.
#pragma once

#include "speculate/run/placement.h"

namespace fb {

// What the ranks have agreed on for a record that has collectives.
struct Agreement {
  std::vector<int64_t> shares;  // See CollectivePlan.
  bool shares_work;             // Each row's shared work is done by one rank, and not by all.
  bool keeps_trial;             // The commit uses the results of the trial, and does not compute them again.
  int label;                    // Reports count the collectives under it.
};

// Gives each row's result. `finish` is given them first unless it is None, even if the work was interrupted.
py::list commit(Placement& placement, py::handle finish, const Agreement& agreement);

// collectives.cpp: runs the chosen instructions by the record's CollectivePlan. Gives what `execute` does.
std::exception_ptr run_with_collectives(Placement& placement, c10::ArrayRef<int> chosen, const Agreement& agreement);

// Runs the plan up to the end of its trial, and writes none of the user's memory. False if that failed on this rank.
bool run_trial(Placement& placement, const Agreement& agreement);

// outcomes.cpp: repeats for every row what the step did to the Python objects of its representative.
py::list repeat_outcomes(Placement& placement);

}  // namespace fb
