// The passes, each of which reads a record and works out something that running it needs.
#pragma once

#include "speculate/ir/record.h"
#include "watch/watcher.h"

namespace fb {

// rounds.cpp: gives `Record::rounds`. Throws a Refusal if what a row's Python does may depend on the other rows.
// `compares_identity` says that the step may have looked a tensor up by its identity.
std::vector<int> find_rounds(const Record& record, const Watcher& watcher, bool compares_identity);

// collectives.cpp: for a record that has collectives.
CollectivePlan plan_collectives(const Record& record);

// shared_work.cpp: `moments` has one for each instruction, and this sets the turns of those that the work involves.
std::vector<CollectivePlan::SharedWork> find_shared_work(const Record& record,
                                                         std::vector<CollectivePlan::Moment>& moments);

struct Recomputation {
  std::vector<bool> values;  // The temporaries that are made anew wherever they are used.
  std::set<std::pair<CollectivePlan::Moment, int>> repeats;  // The instructions that run again for that, and when.
};
// recomputation.cpp
Recomputation find_recomputation(const Record& record, c10::ArrayRef<CollectivePlan::Moment> moments);

// waves.cpp: completes a plan that has all but its waves.
void divide_into_waves(const Record& record, CollectivePlan& plan);
// True if the value outlives the step and the trial writes it, so that the trial needs a copy of its own.
bool is_private_in_trial(const Record& record, const CollectivePlan& plan, int value);

// memory.cpp: false if a commit would need more memory than the allowance has.
bool memory_suffices(const Record& record);
// False if a dry run could not keep the marked results of factorisations for all rows.
bool has_room_for_solutions(const Record& record, const std::vector<bool>& kept);
// Gives `Record::written_bytes`. It needs the GIL.
size_t written_bytes(const Record& record);
// For each cohort, the bytes that one row's draws take up until its ops have run.
std::vector<int64_t> drawn_bytes(const Record& record);
// True if a commit must give each row a storage for the value before any op runs.
inline bool is_made_for_each_row(const Value& value) {
  return value.origin == Value::kMade && value.owner.is_cohort() && (value.is_given || value.has_contents);
}

}  // namespace fb
