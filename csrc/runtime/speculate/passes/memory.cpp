// Works out how much more memory a commit needs than the plain loop does.
#include "core/memory.h"

#include "speculate/passes/passes.h"

namespace fb {
namespace {

// The plain loop holds one draw at a time in any case. A second sweep, or a total, needs those of all rows at once.
double extra_bytes_of_draws(const Record& record, const std::vector<Event>& draws) {
  const bool at_once = sweeps_of(draws).size() > 1 || record.has_uniform_ops();
  const std::vector<int64_t> bytes = drawn_bytes(record);
  std::vector<size_t> largest(bytes.size());
  for (const auto [cohort, at] : draws)
    largest[cohort] =
        std::max(largest[cohort], record.values[record.instructions[at].as<Draw>()->result].storage.nbytes());
  double extra = 0;
  for (size_t cohort = 0; cohort < bytes.size(); ++cohort) {
    const double own = bytes[cohort];
    extra = at_once ? extra + own * record.cohorts[cohort].rows.size() : std::max(extra, own - largest[cohort]);
  }
  return extra;
}

}  // namespace

std::vector<int64_t> drawn_bytes(const Record& record) {
  std::vector<int64_t> bytes(record.cohorts.size());
  for (const auto [cohort, at] : record.events<Draw>()) {
    const Draw& draw = *record.instructions[at].as<Draw>();
    const Value& drawn = record.values[draw.result];
    if (!draw.in_a_kernel && !drawn.is_given) bytes[cohort] += drawn.storage.nbytes();
  }
  return bytes;
}

bool has_room_for_solutions(const Record& record, const std::vector<bool>& kept) {
  std::unordered_map<c10::Device, double> bytes;
  for (const auto [cohort, at] : record.events<Solution>()) {
    for (int index : record.instructions[at].as<Solution>()->values) {
      const c10::Storage& storage = record.values[index].storage;
      bytes[storage.device()] += kept[index] * double(storage.nbytes()) * record.cohorts[cohort].rows.size();
    }
  }
  return std::ranges::all_of(
      bytes, [](const auto& own) { return own.second <= BatchRoom::allowance_for(policy::kSolvedEighths, own.first); });
}

size_t written_bytes(const Record& record) {
  size_t bytes = 0;
  for (const Value& value : record.values) {
    const bool is_written = value.origin == Value::kRow ? value.writes > 0 : value.is_given;
    if (!is_written || !value.owner.is_cohort() || !has_streams(value.storage.device())) continue;
    const Cohort& cohort = record.cohorts[value.owner.cohort()];
    // A DTensor's node comes just before its local tensor's. Other ranks have other sizes of a new one, so it is left
    // out.
    const bool is_shard = value.node > 0 && cohort.kind->nodes[value.node - 1].container == Container::DTensor;
    if (value.origin != Value::kRow &&
        std::ranges::count(cohort.kind->nodes, Container::DTensor, &NodeFacts::container))
      continue;
    for (int row : cohort.rows)
      bytes += is_shard ? bytes_on_a_rank(record.rows.nodes(row)[value.node - 1].object) : record.bytes_of(value, row);
  }
  return bytes;
}

// A commit makes all rows' new tensors before it lets go of any old one, where a loop would take turns.
bool memory_suffices(const Record& record) {
  double given = 0, passing = 0, dropped = 0;
  std::optional<c10::Device> device;  // That of the largest new tensor.
  size_t largest = 0;
  for (const Value& value : record.values) {
    if (!is_made_for_each_row(value)) continue;
    for (int row : record.cohorts[value.owner.cohort()].rows) {
      const size_t bytes = record.bytes_of(value, row);
      (value.is_given ? given : passing) += bytes;
      if (bytes > largest) device = value.storage.device();
      largest = std::max(largest, bytes);
    }
  }
  for (size_t cohort = 0; given > 0 && cohort < record.cohorts.size(); ++cohort) {
    for (int node : record.outcomes[cohort].dropped) {
      for (int row : record.cohorts[cohort].rows)
        dropped += local_tensor(record.rows.nodes(row)[node].object.ptr()).nbytes();
    }
  }
  const std::vector<Event> draws = record.events<Draw>();
  if (!draws.empty() && extra_bytes_of_draws(record, draws) > allowance_for(policy::kRetainedEighths)) return false;
  const double extra = passing + std::min(given, dropped);
  return !device || (extra <= allowance_for(policy::kWaveEighths) && can_allocate(extra, *device));
}

}  // namespace fb
