// Sorts a record's instructions into the sections and levels of a CollectivePlan.
#include "speculate/passes/passes.h"

namespace fb {
namespace {

using Moment = CollectivePlan::Moment;

// Gives each instruction the first moment that its dependencies allow.
std::vector<Moment> earliest_moments(const Record& record) {
  std::vector<Moment> moments, after_writes(record.values.size()), after_all(record.values.size());
  for (const Instruction& instruction : record.instructions) {
    Moment& at = moments.emplace_back();
    if (instruction.as<Guard>() || instruction.as<Requirement>()) continue;  // These are checked before the commit.
    record.for_each_use(instruction,
                        [&](int value, bool writes) { at = std::max(at, (writes ? after_all : after_writes)[value]); });
    if (at.section % 2 != instruction.owner.is_cohort()) at = {at.section + 1};
    at.turn = instruction.as<Collective>() ? CollectivePlan::kCollectives : CollectivePlan::kLocal;
    const Moment next{at.section, at.level + at.communicates()};
    record.for_each_use(instruction, [&](int value, bool writes) {
      after_all[value] = std::max(after_all[value], next);
      if (writes) after_writes[value] = next;
    });
  }
  return moments;
}

// Ops that nothing needs never run. DTensor's own share of a product is one, if the whole product took its place.
void drop_needless_ops(const Record& record, std::vector<Moment>& moments) {
  std::vector<bool> is_used;
  for (const Value& value : record.values)
    is_used.push_back(value.is_given || value.origin != Value::kMade || value.owner.is_uniform());
  for (const Outcome& outcome : record.outcomes) {
    for (const auto& [value, dtype] : outcome.numbers) is_used[value] = true;
  }
  for (size_t at = moments.size(); at-- > 0;) {
    const Instruction& instruction = record.instructions[at];
    const Solution* const solution = instruction.as<Solution>();
    const Collective* const collective = instruction.as<Collective>();
    bool is_needed = solution     ? solution->may_raise
                     : collective ? !collective->is_optional
                                  : !instruction.as<Compute>();
    record.for_each_use(instruction, [&](int value, bool writes) { is_needed |= writes && is_used[value]; });
    if (is_needed) record.for_each_use(instruction, [&](int value, bool) { is_used[value] = true; });
    if (!is_needed || solution) moments[at] = CollectivePlan::kNever;
  }
}

// A local op waits until another needs it, so that fewer temporaries are stored.
void postpone(const Record& record, std::vector<Moment>& moments) {
  std::vector<Moment> next_write(record.values.size(), CollectivePlan::kNever), next_use = next_write;
  for (size_t index = moments.size(); index-- > 0;) {
    const Instruction& instruction = record.instructions[index];
    if (instruction.as<Guard>() || instruction.as<Requirement>() || moments[index] == CollectivePlan::kNever) continue;
    Moment &at = moments[index], needed = CollectivePlan::kNever;
    record.for_each_use(instruction, [&](int value, bool writes) {
      needed = std::min(needed, (writes ? next_use : next_write)[value]);
    });
    if (!at.communicates() && needed != CollectivePlan::kNever) {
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

void place_instructions(const Record& record, c10::ArrayRef<Moment> moments, CollectivePlan& plan) {
  const Recomputation recomputation = find_recomputation(record, moments);
  std::set<std::pair<Moment, int>> runs = recomputation.repeats;
  for (size_t index = 0; index < moments.size(); ++index) {
    if (record.instructions[index].op != kNone && moments[index] != CollectivePlan::kNever)
      runs.emplace(moments[index], index);
  }
  std::map<Owner, Word> counts;
  std::map<int, Word> ordinals;  // Ranks must leave out the same optional collectives.
  for (const auto [cohort, index] : record.events<Collective>()) {
    if (record.instructions[index].as<Collective>()->is_optional) ordinals[index] = ++counts[Owner::of(cohort)];
  }
  plan.lives.resize(record.values.size());
  for (const auto& [at, index] : runs) {
    const Instruction& instruction = record.instructions[index];
    while (int(plan.sections.size()) <= at.section)
      plan.sections.emplace_back().digests.resize(record.cohorts.size() + 1);
    plan.sections[at.section].instructions[at].push_back(index);
    record.for_each_use(instruction, [&](int value, bool writes) {
      CollectivePlan::Life& life = plan.lives[value];
      if (!recomputation.values[value])
        life = {std::min(life.first, at), writes ? std::min(life.first_write, at) : life.first_write, at};
    });
    if (!at.communicates()) continue;
    Word& digest = plan.sections[at.section].digests[instruction.owner.slot(record.cohorts.size())];
    digest = mixed(digest + 1 + ordinals[index],
                   digest_of(record, record.trace.ops[instruction.op], instruction.as<Collective>()->group, at.level));
  }
  // A shard that goes to one rank alone is sent when the shared work begins.
  for (const CollectivePlan::SharedWork& work : plan.shared) {
    for (int gather : work.gathers)
      record.for_each_use(record.instructions[gather], [&](int value, bool) { plan.lives[value].last = work.at; });
  }
}

// A trial undoes nothing. It copies the rows' tensors wave by wave, so it can write those only in its last section.
bool can_be_tried(const Record& record, const CollectivePlan& plan) {
  for (size_t at = 0; at < record.values.size(); ++at) {
    const Value& value = record.values[at];
    const Moment written = plan.lives[at].first_write;
    if (written > plan.end_of_trial) continue;
    if (value.owner.is_uniform() ? value.origin != Value::kMade || value.has_contents
                                 : is_private_in_trial(record, plan, at) && written.section < plan.end_of_trial.section)
      return false;
  }
  return true;
}

// A factorisation that no trial covers is left to the dry runs, which refuse one that needs a collective.
void plan_trial(const Record& record, c10::ArrayRef<Moment> moments, CollectivePlan& plan) {
  Moment solved;
  for (size_t at = 0; at < moments.size(); ++at) {
    const Instruction& instruction = record.instructions[at];
    if (instruction.op != kNone && is_solver(record.trace.ops[instruction.op].signature->op->role))
      solved = moments[at];
    const Solution* const solution = instruction.as<Solution>();
    if (!solution || !solution->may_raise || solved.turn != CollectivePlan::kShared) continue;
    plan.tried.push_back(at);
    plan.end_of_trial = std::max(plan.end_of_trial, solved);
  }
  if (!can_be_tried(record, plan)) plan.tried.clear();
}

// Rows and sections without collectives stay out of the digests, since other ranks need not have them.
void add_digests(const Record& record, CollectivePlan& plan) {
  const std::vector<Seat> seats = seats_of(record.cohorts);
  std::map<std::pair<int, int>, Word> shared;  // By section and cohort.
  for (const CollectivePlan::SharedWork& work : plan.shared) {
    Word& digest = shared[{work.at.section, work.cohort}];
    digest = mixed(digest + 1, work.digest);
  }
  Word all_shared = mixed(plan.end_of_trial.level + 1, plan.tried.empty());
  for (size_t at = 0; at < plan.sections.size(); ++at) {
    const CollectivePlan::Section& section = plan.sections[at];
    const Word before = plan.digest;
    if (section.digests.back()) plan.digest = mixed(plan.digest + 1, section.digests.back());
    for (const Seat& seat : seats) {
      if (!section.digests[seat.cohort]) continue;
      plan.digest = mixed(plan.digest + 2, section.digests[seat.cohort]);
      all_shared = mixed(all_shared + 1 + (int(at) == plan.end_of_trial.section), shared[{at, seat.cohort}]);
    }
    if (plan.digest != before) plan.digest = mixed(plan.digest, 3);
  }
  // A rank that has edited its shard in mid-chain, or has used a number of its own there, gathers other tensors.
  for (const Seat& seat : seats) {
    const auto found = record.chain_digests.find(Owner::of(seat.cohort));
    if (found != record.chain_digests.end()) plan.digest = mixed(plan.digest + 4, found->second);
  }
  if (!plan.shared.empty()) plan.shared_digest = all_shared | 1;
}

}  // namespace

CollectivePlan plan_collectives(const Record& record) {
  std::vector<Moment> moments = earliest_moments(record);
  drop_needless_ops(record, moments);
  postpone(record, moments);
  CollectivePlan plan;
  plan.shared = find_shared_work(record, moments);
  place_instructions(record, moments, plan);
  plan_trial(record, moments, plan);
  add_digests(record, plan);
  divide_into_waves(record, plan);
  return plan;
}

}  // namespace fb
