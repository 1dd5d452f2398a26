// Finds the temporaries that are cheaper to compute again after a collective than to store until it has arrived. LAMB's
// update is one: stored for all rows it is as large as the model, and would take a hundred waves.
#include "speculate/passes/passes.h"

namespace fb {
namespace {

// A smaller temporary takes next to no room, and may be a number that the host reads.
constexpr size_t kLeastBytes = 512;
constexpr size_t kMostRepeatedOps = 32;

class Recomputer {
 public:
  using Moment = CollectivePlan::Moment;

  Recomputer(const Record& record, c10::ArrayRef<Moment> moments) : record_(record), moments_(moments) {
    for (size_t at = 0; at < moments.size(); ++at) {
      if (moments[at] == CollectivePlan::kNever || record.instructions[at].as<Solution>()) continue;
      record.for_each_use(record.instructions[at], [&](int value, bool writes) {
        uses_[value].insert(moments[at]);
        if (writes) writers_[value].push_back(at);
      });
    }
  }

  Recomputation run() && {
    for (size_t value = 0; value < uses_.size(); ++value) {
      if (uses_[value].size() < 2 || !is_a_large_temporary(value)) continue;
      std::vector<std::pair<Moment, int>> repeats;
      const auto can_repeat = [&](Moment when) {
        std::set<int> values{int(value)}, ops;
        const bool can = when.turn == CollectivePlan::kLocal && add_writers(value, when, values, ops);
        for (int at : ops) repeats.emplace_back(when, at);
        return can;
      };
      if (!std::all_of(std::next(uses_[value].begin()), uses_[value].end(), can_repeat)) continue;
      found_.values[value] = true;
      found_.repeats.insert(repeats.begin(), repeats.end());
    }
    // The temporaries on the way to those are made anew each time too.
    for (const auto& [when, at] : found_.repeats) found_.values[record_.value_at(op_at(at).output)] = true;
    return std::move(found_);
  }

 private:
  const Op& op_at(int at) const { return record_.trace.ops[record_.instructions[at].op]; }

  bool is_a_large_temporary(int index) const {
    const Value& value = record_.values[index];
    return value.origin == Value::kMade && value.owner.is_cohort() && !is_made_for_each_row(value) &&
           value.storage.nbytes() > kLeastBytes;
  }

  // Adds the ops that make the value what it is at that moment. False if they are costly, or an operand has changed.
  bool add_writers(int value, Moment when, std::set<int>& values, std::set<int>& ops) const {
    for (int at : writers_[value]) {
      if (moments_[at] >= when) continue;
      bool can = record_.instructions[at].as<Compute>() && !op_at(at).is_opaque() &&
                 op_at(at).signature->shape == ShapeRule::Broadcast && moments_[at].turn == CollectivePlan::kLocal &&
                 ops.size() < kMostRepeatedOps;
      ops.insert(at);
      record_.for_each_use(record_.instructions[at], [&](int operand, bool) {
        if (!can || values.contains(operand)) return;
        if (is_a_large_temporary(operand)) {
          values.insert(operand);
          can = (uses_[operand].size() == 1 || found_.values[operand]) && add_writers(operand, when, values, ops);
        } else {
          can =
              std::ranges::none_of(writers_[operand], [&](int other) { return other > at && moments_[other] < when; });
        }
      });
      if (!can) return false;
    }
    return true;
  }

  const Record& record_;
  const c10::ArrayRef<Moment> moments_;
  std::vector<std::set<Moment>> uses_{record_.values.size()};
  std::vector<std::vector<int>> writers_{record_.values.size()};
  Recomputation found_{std::vector<bool>(record_.values.size())};
};

}  // namespace

Recomputation find_recomputation(const Record& record, c10::ArrayRef<CollectivePlan::Moment> moments) {
  return Recomputer(record, moments).run();
}

}  // namespace fb
