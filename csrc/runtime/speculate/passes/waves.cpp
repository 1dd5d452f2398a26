// Works out how much memory each row holds around its collectives, and so how many rows fit into a wave.
#include "core/memory.h"
#include "speculate/passes/passes.h"

namespace fb {
namespace {

// A GPU's allocator rounds up to this, and on the CPU a storage costs about as much.
constexpr size_t kStorageOverhead = 512;

struct Needs {
  std::vector<std::vector<double>> held;  // By section and cohort: what one row holds during its wave.
  double for_all = 0;                     // What a later section needs, which is stored for all rows.
  double kept_by_trial = 0;
};

Needs needs_of(const Record& record, const CollectivePlan& plan, c10::ArrayRef<CollectivePlan::SharedWork> shared) {
  Needs needs{{plan.sections.size(), std::vector<double>(record.cohorts.size())}};
  std::vector<double> bytes;  // By value.
  for (const Value& value : record.values) bytes.push_back(value.storage.nbytes() + kStorageOverhead);
  const auto ends_of = [&](int collective) {
    const Op& op = record.trace.ops[record.instructions[collective].op];
    return std::pair(record.value_at(record.trace.list(op.operands[Op::kReads])[0]), record.value_at(op.output));
  };
  for (const CollectivePlan::SharedWork& work : shared) {
    double sent = 0, returned = 0;
    for (int gather : work.gathers) {
      sent += std::exchange(bytes[ends_of(gather).first], 0);
      bytes[ends_of(gather).second] = 0;
    }
    for (const auto [value, window] : work.results) {
      const View* const view = window == kNone ? nullptr : &record.trace.views[window];
      if (view) bytes[value] = view->layout->count * c10::elementSize(view->dtype) + kStorageOverhead;
      returned += bytes[value];
    }
    // Each copy on the way is freed once the next is complete. On average a rank holds as much of the whole matrices
    // that it works on as of all its shards.
    needs.held[work.at.section][work.cohort] += 2 * std::max(sent, returned);
    if (!plan.tried.empty() && work.at <= plan.end_of_trial)
      needs.kept_by_trial += returned * record.cohorts[work.cohort].rows.size();
  }
  // The operand of a collective is packed with those of other rows, and torch copies that once more.
  for (const auto [cohort, at] : record.events<Collective>()) {
    const auto [operand, result] = ends_of(at);
    if (plan.lives[result].first == CollectivePlan::kNever) continue;
    needs.held[plan.lives[result].first.section][cohort] += 2 * bytes[operand] + bytes[result];
  }
  for (size_t at = 0; at < plan.lives.size(); ++at) {
    const Value& value = record.values[at];
    const auto [first, first_write, last] = plan.lives[at];
    if (!value.owner.is_cohort()) continue;
    const bool is_temporary = value.origin == Value::kMade && !is_made_for_each_row(value);
    const bool is_copied = !is_temporary && !shared.empty() && is_private_in_trial(record, plan, at);
    if (!is_copied && !(is_temporary && plan.lives[at].is_stored())) continue;
    if (is_copied || first.section == last.section) {
      needs.held[(is_copied ? first_write : first).section][value.owner.cohort()] += bytes[at];
    } else {
      needs.for_all += bytes[at] * record.width(value.owner);
    }
  }
  return needs;
}

CollectivePlan::Waves waves_for(const Record& record, CollectivePlan& plan,
                                c10::ArrayRef<CollectivePlan::SharedWork> shared) {
  const Needs needs = needs_of(record, plan, shared);
  const c10::Device device = record.process_groups[0].second;
  const double allowed = BatchRoom::allowance_for(policy::kCollectiveEighths, device),
               for_wave = std::max(allowed - needs.for_all, 1.0);
  std::map<std::pair<int, int>, int64_t> sharing_ranks;
  for (const CollectivePlan::SharedWork& work : shared) sharing_ranks[{work.at.section, work.cohort}] = work.ranks;
  CollectivePlan::Waves waves;
  double most = 0;
  for (size_t section = 0; section < needs.held.size(); ++section) {
    double bytes = 0;
    int64_t total = 0;
    for (const Seat& seat : seats_of(record.cohorts)) {
      if (!plan.sections[section].digests[seat.cohort]) continue;
      const double own = needs.held[section][seat.cohort];
      int64_t share = std::ceil(std::min(own / for_wave, 2.0) * CollectivePlan::kWholeWave);
      // A wave gives all ranks equally many rows, and at least one: the plain loop holds a whole matrix too.
      if (const int64_t ranks = sharing_ranks[{section, seat.cohort}])
        share = CollectivePlan::kWholeWave /
                (ranks * std::clamp<int64_t>(for_wave / own / ranks, 1, CollectivePlan::kWholeWave / ranks));
      bytes += own;
      total += waves.shares.emplace_back(share);
    }
    waves.are_several |= total > CollectivePlan::kWholeWave;
    most = std::max(most, std::min(bytes, for_wave));
  }
  plan.can_keep_trial &= needs.kept_by_trial <= BatchRoom::allowance_for(policy::kSolvedEighths, device);
  const double all = needs.for_all + most + plan.can_keep_trial * needs.kept_by_trial;
  plan.has_room &= 2 * needs.for_all <= allowed && can_allocate(all, device);
  return waves;
}

}  // namespace

bool is_private_in_trial(const Record& record, const CollectivePlan& plan, int index) {
  const Value& value = record.values[index];
  return !plan.tried.empty() && value.owner.is_cohort() && value.is_symbolic &&
         plan.lives[index].first_write <= plan.end_of_trial &&
         (value.origin == Value::kRow || is_made_for_each_row(value));
}

void divide_into_waves(const Record& record, CollectivePlan& plan) {
  plan.waves = waves_for(record, plan, {});
  if (!plan.shared.empty()) plan.shared_waves = waves_for(record, plan, plan.shared);
}

}  // namespace fb
