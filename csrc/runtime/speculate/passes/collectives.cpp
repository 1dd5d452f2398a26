// Sorts a record's instructions into the sections and levels of a CollectivePlan, and divides the memory among waves.
#include "core/memory.h"
#include "speculate/passes/passes.h"

namespace fb {
namespace {

using Moment = CollectivePlan::Moment;

// A GPU's allocator rounds up to this, and on the CPU a storage costs about as much.
constexpr size_t kStorageOverhead = 512;

// Gives each instruction the first moment that its dependencies allow.
std::vector<Moment> earliest_moments(const Record& record) {
  std::vector<Moment> moments, after_writes(record.values.size()), after_all(record.values.size());
  for (const Instruction& instruction : record.instructions) {
    Moment& at = moments.emplace_back();
    if (instruction.as<Guard>() || instruction.as<Requirement>()) continue;  // These are checked before the commit.
    record.for_each_use(instruction,
                        [&](int value, bool writes) { at = std::max(at, (writes ? after_all : after_writes)[value]); });
    if (at.section % 2 != instruction.owner.is_cohort()) at = {at.section + 1};
    at.communicates = instruction.as<Collective>();
    const Moment next{at.section, at.level + at.communicates};
    record.for_each_use(instruction, [&](int value, bool writes) {
      after_all[value] = std::max(after_all[value], next);
      if (writes) after_writes[value] = next;
    });
  }
  return moments;
}

// A local op waits until another needs it, so that fewer temporaries are stored.
void postpone(const Record& record, std::vector<Moment>& moments) {
  std::vector<Moment> next_write(record.values.size(), CollectivePlan::kNever), next_use = next_write;
  for (size_t index = moments.size(); index-- > 0;) {
    const Instruction& instruction = record.instructions[index];
    if (instruction.as<Guard>() || instruction.as<Requirement>()) continue;
    Moment &at = moments[index], needed = CollectivePlan::kNever;
    record.for_each_use(instruction, [&](int value, bool writes) {
      needed = std::min(needed, (writes ? next_use : next_write)[value]);
    });
    if (!at.communicates && needed != CollectivePlan::kNever) {
      const bool fits_there = needed.section % 2 == instruction.owner.is_cohort();
      at = std::max(at, fits_there ? Moment{needed.section, needed.level} : Moment{needed.section - 1});
    }
    record.for_each_use(instruction, [&](int value, bool writes) {
      next_use[value] = std::min(next_use[value], at);
      if (writes) next_write[value] = std::min(next_write[value], at);
    });
  }
}

// Sizes are the same within a process group, but ranks that share only another group may have shards of other sizes.
Word digest_of(const Record& record, const Op& op, int group, int level) {
  const RecordedCall& call = record.trace.call_of(op);
  const OpaqueCall::Operand& operand = call.operands[0];
  const Word reduction = call.arguments[1].isString() ? std::hash<std::string>()(call.arguments[1].toStringRef()) : 0;
  const Word size = record.process_groups.size() == 1 ? element_count(operand.geometry.sizes) : 0;
  const Word traits[] = {Word(op.signature->op->role), Word(group), Word(level), Word(operand.dtype),
                         Word(call.device.type()),     size};
  return std::accumulate(std::begin(traits), std::end(traits), reduction + 1, mixed);
}

// What a later section needs is stored for all rows, and what a later level needs only for the rows of a wave.
void divide_memory(const Record& record, c10::ArrayRef<Seat> seats, CollectivePlan& plan) {
  std::vector<std::vector<double>> held(plan.sections.size(), std::vector<double>(record.cohorts.size()));
  double for_all = 0, most = 0;
  for (size_t at = 0; at < plan.lives.size(); ++at) {
    const Value& value = record.values[at];
    const auto [first, last] = plan.lives[at];
    if (!plan.lives[at].is_stored() || value.origin != Value::kMade || !value.owner.is_cohort()) continue;
    const double bytes = value.storage.nbytes() + kStorageOverhead;
    const int cohort = value.owner.cohort();
    // The operand of a collective is packed with those of other rows, and torch copies that once more.
    held[last.section][cohort] += 2 * bytes * last.communicates;
    held[first.section][cohort] += bytes * first.communicates;
    if (is_made_for_each_row(value)) continue;
    if (first.section == last.section) {
      held[first.section][cohort] += bytes;
    } else {
      for_all += bytes * record.width(value.owner);
    }
  }
  const double allowed = BatchRoom::allowance_for(policy::kCollectiveEighths, plan.devices[0]),
               for_wave = std::max(allowed - for_all, 1.0);
  for (size_t section = 0; section < held.size(); ++section) {
    double bytes = 0;
    int64_t total = 0;
    for (const Seat& seat : seats) {
      if (!plan.sections[section].digests[seat.cohort]) continue;
      const double own = held[section][seat.cohort];
      bytes += own;
      total += plan.shares.emplace_back(std::ceil(std::min(own / for_wave, 2.0) * CollectivePlan::kWholeWave));
    }
    plan.need_waves |= total > CollectivePlan::kWholeWave;
    most = std::max(most, std::min(bytes, for_wave));
  }
  plan.has_room = 2 * for_all <= allowed && can_allocate(for_all + most, plan.devices[0]);
}

}  // namespace

CollectivePlan plan_collectives(const Record& record) {
  std::vector<Moment> moments = earliest_moments(record);
  postpone(record, moments);
  CollectivePlan plan;
  plan.lives.resize(record.values.size());
  for (size_t index = 0; index < moments.size(); ++index) {
    const Instruction& instruction = record.instructions[index];
    if (instruction.op == kNone) continue;
    const Moment at = moments[index];
    while (int(plan.sections.size()) <= at.section)
      plan.sections.emplace_back().digests.resize(record.cohorts.size() + 1);
    plan.sections[at.section].instructions[at].push_back(index);
    record.for_each_use(instruction, [&](int value, bool) {
      plan.lives[value] = {std::min(plan.lives[value].first, at), std::max(plan.lives[value].last, at)};
    });
    if (!at.communicates) continue;
    const Op& op = record.trace.ops[instruction.op];
    const size_t group = instruction.as<Collective>()->group;
    if (group == plan.devices.size()) plan.devices.push_back(record.trace.call_of(op).device);
    Word& digest = plan.sections[at.section].digests[instruction.owner.slot(record.cohorts.size())];
    digest = mixed(digest + 1, digest_of(record, op, group, at.level));
  }
  // Rows and sections without collectives stay out of the digest, since other ranks need not have them.
  const std::vector<Seat> seats = seats_of(record.cohorts);
  for (const CollectivePlan::Section& section : plan.sections) {
    const Word before = plan.digest;
    if (section.digests.back()) plan.digest = mixed(plan.digest + 1, section.digests.back());
    for (const Seat& seat : seats) {
      if (section.digests[seat.cohort]) plan.digest = mixed(plan.digest + 2, section.digests[seat.cohort]);
    }
    if (plan.digest != before) plan.digest = mixed(plan.digest, 3);
  }
  divide_memory(record, seats, plan);
  return plan;
}

}  // namespace fb
