// Describes a record by what a later step must share with it, for one audit to vouch for both.
#include "speculate/audit/coverage.h"

namespace fb {
namespace {

struct CohortTraits {
  Word guards = 0;     // A hash of the way that its guards went, or 0 if it has none.
  Word treatment = 0;  // A hash of what was done to it, without sizes and numbers.
  Word look = 0;       // A hash of its parameter's sizes and dtype.
};

std::vector<CohortTraits> traits_of(const Record& record) {
  std::vector<CohortTraits> traits(record.cohorts.size());
  for (const auto [cohort, at] : record.events<Guard>())
    traits[cohort].guards = mixed(traits[cohort].guards + 1, 1 + record.instructions[at].as<Guard>()->assumed);
  for (size_t cohort = 0; cohort < traits.size(); ++cohort) {
    const int row = record.cohorts[cohort].rows[0];
    CohortTraits& own = traits[cohort];
    own.treatment = mixed(mixed(record.fingerprints[cohort].coarse, own.guards), record.rows.has_gradient(row));
    if (!is_tensor_or_dtensor(record.rows.item(row, 0))) continue;
    const at::Tensor& parameter = THPVariable_Unpack(record.rows.item(row, 0));
    own.look =
        std::accumulate(parameter.sizes().begin(), parameter.sizes().end(), Word(parameter.scalar_type()), mixed);
  }
  return traits;
}

// The lists of events whose order among the rows decides values: the draws, and the terms of each gather.
std::vector<std::vector<Event>> ordered_events(const Record& record) {
  std::vector<std::vector<Event>> lists;
  if (record.has<Draw>()) lists.push_back(record.events<Draw>());
  for (const Instruction& instruction : record.instructions) {
    if (const Gather* const gather = instruction.as<Gather>()) lists.push_back(gather->terms);
  }
  return lists;
}

// A step may go over its rows sorted by shape, dtype or state. That shows only once those alternate among the rows, so
// each pair of neighbours is a thing to be audited.
void add_order(const Record& record, const std::vector<CohortTraits>& traits, Coverage& coverage) {
  std::vector<std::vector<Event>> lists = ordered_events(record);
  if (record.process_groups.size() > 1) lists.push_back(record.events<Collective>());
  if (lists.empty() && record.rounds.empty()) return;
  std::vector<bool> is_ordered(traits.size(), !record.rounds.empty());
  coverage.kind = mixed(coverage.kind, record.has<Draw>());
  for (const std::vector<Event>& events : lists) {
    coverage.kind = mixed(coverage.kind, sweeps_of(events).size());
    for (const Event& event : events) is_ordered[event.cohort] = true;
  }
  std::pair<Word, const RowClass*> previous;
  for (const auto [cohort, member] : seats_of(record.cohorts)) {
    if (!is_ordered[cohort]) continue;
    const auto [look, kind] = std::exchange(previous, {traits[cohort].look, record.cohorts[cohort].kind});
    coverage.counts[mixed(mixed(look + 1, ~previous.first), (kind <= previous.second) + (kind < previous.second))] = 1;
  }
}

// A step may count the rows that take a branch, which shows only in a cohort of several rows. A branch may also change
// later rows, as `break` does, which shows only if its first row lies among the rows of another cohort.
void add_branches(const Record& record, const std::vector<CohortTraits>& traits, Coverage& coverage) {
  ska::flat_hash_map<Word, int> latest_group;  // By treatment.
  for (size_t cohort = 0; cohort < traits.size(); ++cohort) {
    const auto [guards, treatment, look] = traits[cohort];
    const Cohort& own = record.cohorts[cohort];
    if (!guards) continue;
    if (own.rows.size() > 1) coverage.branches.push_back(mixed(mixed(treatment, look), own.kind->group));
    const auto [latest, is_first_of_all] = latest_group.emplace(treatment, kNone);
    if (std::exchange(latest->second, own.kind->group) == own.kind->group) continue;
    for (size_t other = cohort; other-- > 0 && record.cohorts[other].kind->group == own.kind->group;) {
      if (record.cohorts[other].rows.back() < own.rows[0]) continue;
      const Word around = mixed(mixed(~treatment, traits[other].treatment), traits[other].look);
      coverage.branches.push_back(mixed(mixed(around, own.kind->group), is_first_of_all));
    }
  }
}

}  // namespace

Coverage coverage_of(const Record& record) {
  const std::vector<CohortTraits> traits = traits_of(record);
  Coverage coverage{mixed(mixed(record.switches, record.fingerprints.back().coarse), record.rounds.empty())};
  // A step that counts a group's parameters may pass an audit while the groups are apart, and fail one once they are
  // not.
  coverage.kind = mixed(coverage.kind, record.rows.merges_groups + 2 * record.rows.merges_shapes);
  for (size_t cohort = 0; cohort < traits.size(); ++cohort) {
    coverage.paths.insert(traits[cohort].guards);
    const size_t rows = record.cohorts[cohort].rows.size();
    coverage.counts[traits[cohort].treatment] += rows;
    // If the step counts its rows, an audit can see that only where a cohort has more rows than its representative.
    if (rows > 1) coverage.counts[~traits[cohort].treatment] = 1;
  }
  add_order(record, traits, coverage);
  add_branches(record, traits, coverage);
  return coverage;
}

std::vector<std::set<Word>> fingerprints_by_class(const Record& record) {
  std::vector<std::set<Word>> by_class(record.rows.classes.size());
  for (size_t cohort = 0; cohort < record.cohorts.size(); ++cohort)
    by_class[record.rows.class_of(record.cohorts[cohort].rows[0])].insert(record.fingerprints[cohort].exact);
  by_class.push_back({record.fingerprints.back().exact});
  return by_class;
}

bool treats_classes_alike(const Record& record) {
  std::vector<std::optional<Word>> first(record.rows.classes.size());
  return std::ranges::all_of(record.cohorts, [&](const Cohort& cohort) {
    const Word own = record.fingerprints[&cohort - record.cohorts.data()].exact;
    return std::exchange(first[record.rows.class_of(cohort.rows[0])], own).value_or(own) == own;
  });
}

Word order_of(const Record& record) {
  // Rounds are right only for a step that finishes one row before it begins the next.
  Word hash = !record.rounds.empty() && !record.is_row_by_row;
  const auto add = [&](int, Seat seat) { hash = mixed(hash + 1, record.cohorts[seat.cohort].rows[seat.member]); };
  for (const std::vector<Event>& events : ordered_events(record)) {
    if (!record.is_audit) in_loop_order(events, seats_of(record.cohorts), add);
    for (size_t at = 0; record.is_audit && at < events.size(); ++at) add(0, {events[at].cohort, 0});
  }
  for (const auto& [group, device] : record.process_groups) hash = mixed(hash, std::hash<std::string>()(group));
  return hash;
}

}  // namespace fb
