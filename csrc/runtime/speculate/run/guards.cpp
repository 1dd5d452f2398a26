// Computes the operands of guards and requirements in dry runs, and compares them with what the step was told.
#include "speculate/run/guards.h"

#include "speculate/passes/passes.h"
#include "speculate/run/executor.h"

namespace fb {
namespace {

bool is_within(double x, Range range) {
  if (std::isnan(x)) return range.may_be_nan;
  return (x != 0 || range.may_be_zero) &&
         ((range.low <= x && x <= range.high) || (std::isinf(x) && range.may_be_infinite));
}

}  // namespace

Number GuardChecker::check(const at::Tensor& total) {
  const std::span<const Instruction> unchecked = std::span(record_.instructions).subspan(checked_);
  std::vector<int> for_host;
  for (const Instruction& instruction : unchecked) {
    if (!instruction.as<Guard>() && !instruction.as<Requirement>()) continue;
    if (!instruction.owner.is_cohort()) throw Refusal{reasons::kNeedsRealNumber};
    record_.for_each_use(instruction, [&](int value, bool) { for_host.push_back(value); });
  }
  if (for_host.empty() && !total.defined()) return {};
  const events::Stopwatch running(/*counts=*/false);
  std::vector<bool> wanted(record_.values.size());
  for (int value : for_host) wanted[value] = true;
  if (total.defined()) wanted[record_.find(total.storage())] = true;
  try {
    placement_.place_for_host(for_host);
    compute(std::move(wanted));
  } catch (const Shortage&) {
    throw Refusal{reasons::kCommitTooLarge};
  }
  placement_.fetch(for_host);
  checked_ = record_.instructions.size();
  bool would_raise = false;
  for (const Instruction& instruction : unchecked) {
    for (size_t member = 0; instruction.op == kNone && member < record_.width(instruction.owner); ++member) {
      if (const Guard* const guard = instruction.as<Guard>()) {
        const bool is_true = placement_.number(guard->value, member, c10::kBool).integer;
        paths.outcomes.resize(record_.rows.size());
        paths.outcomes[record_.cohorts[instruction.owner.cohort()].rows[member]] += char(is_true);
        guessed_wrong |= is_true != guard->assumed;
      } else if (const Requirement* const required = instruction.as<Requirement>()) {
        would_raise |= !is_within(placement_.number(required->value, member, required->dtype).real, required->range);
      }
    }
  }
  if (guessed_wrong || would_raise) throw Refusal{guessed_wrong ? reasons::kWrongGuess : reasons::kNumberWouldRaise};
  if (!total.defined()) return {};
  const BareDispatch bare;
  const py::gil_scoped_release released;
  return Placement::number_at(total.cpu().storage(), 0, total.scalar_type());
}

void GuardChecker::solve() {
  std::vector<bool> wanted;
  for (size_t at = 0; at < record_.instructions.size(); ++at) {
    const Solution* const solution = record_.instructions[at].as<Solution>();
    if (!solution || !solution->may_raise) continue;
    if (record_.collective_plan && std::ranges::binary_search(record_.collective_plan->tried, int(at))) continue;
    wanted.resize(record_.values.size());
    for (int value : solution->values) wanted[value] = true;
  }
  if (wanted.empty()) return;
  const events::Stopwatch running(/*counts=*/false);
  try {
    compute(std::move(wanted));
  } catch (const Refusal& why) {
    throw Refusal{why.reason == reasons::kReadsCollective ? reasons::kFactorisesCollective : why.reason};
  }
}

// The terms of each gather get a run of their own. So no run has to store the rows' temporaries until a total is known.
void GuardChecker::compute(std::vector<bool> wanted) {
  std::vector<bool> used = wanted;
  for (int at : record_.has<Gather>() ? placement_.instructions_for(used) : std::vector<int>()) {
    const Gather* const gather = record_.instructions[at].as<Gather>();
    if (!gather || placement_[gather->terms[0].subject].known_before) continue;
    placement_.place_terms(*gather);
    std::vector<bool> terms(wanted.size());
    for (const Event& term : gather->terms) terms[term.subject] = true;
    run_dry(terms);
  }
  run_dry(wanted);
}

void GuardChecker::run_dry(std::vector<bool> wanted) {
  std::vector<bool> used = wanted;
  std::vector<int> needed = placement_.instructions_for(used);
  if (record_.has<Solution>()) {
    for (const Event& event : record_.events<Solution>()) {
      const std::vector<int>& values = record_.instructions[event.subject].as<Solution>()->values;
      if (std::ranges::none_of(values, [&](int value) { return used[value]; })) continue;
      for (int value : values) wanted[value] = true;
    }
    if (!has_room_for_solutions(record_, wanted)) throw Refusal{reasons::kCommitTooLarge};
    needed = placement_.instructions_for(used = wanted);
  }
  for (int at : needed) {
    const Instruction& instruction = record_.instructions[at];
    if (instruction.as<Collective>()) throw Refusal{reasons::kReadsCollective};
    if (instruction.as<Draw>()) throw Refusal{reasons::kBranchesOnDraw};
    if (instruction.op == kNone) continue;
    // A kernel asserts if an index is out of range, which a guard may have been there to rule out.
    const Signature& signature = *record_.trace.ops[instruction.op].signature;
    if (signature.shape >= ShapeRule::Gather && !backend_of(signature.device).reads_indices_on_host &&
        record_.has<Guard>())
      throw Refusal{reasons::kIndexesOnAGuess};
  }
  try {
    if (const std::exception_ptr interrupted = execute(placement_, needed, RowSet(record_), {.dry_run_for = &wanted}))
      std::rethrow_exception(interrupted);
  } catch (const c10::Error& error) {
    throw Refusal{is_shortage(error) ? reasons::kCommitTooLarge : reasons::kSolverFails};
  } catch (const Shortage&) {
    throw Refusal{reasons::kCommitTooLarge};
  }
}

}  // namespace fb
