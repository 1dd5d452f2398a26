// Allocates what a commit needs, makes the random draws in the order of the plain loop, and has the ops executed.
#include "speculate/run/commit.h"

#include "record/random_ops.h"
#include "speculate/passes/passes.h"
#include "speculate/run/executor.h"

namespace fb {
namespace {

// Gives the instructions to run, and marks the values that they use. It leaves out the ops that a dry run has made
// needless, and those that a total has taken the place of.
std::vector<int> choose_instructions(Placement& placement, c10::ArrayRef<int> numbers, std::vector<bool>& used) {
  const Record& record = placement.record;
  if (!record.has<Guard, Requirement, Gather, Solution>()) {
    used.assign(record.values.size(), true);
    const auto all = std::views::iota(0, int(record.instructions.size()));
    return {all.begin(), all.end()};
  }
  for (const Value& value : record.values) {
    used.push_back(value.is_given || value.origin != Value::kMade ||
                   (value.owner.is_uniform() && record.other_holders(value)));
  }
  for (int value : numbers) used[value] = true;
  // Another rank may need a collective whose result this one does not.
  for (const Instruction& instruction : record.instructions) {
    if (instruction.as<Collective>()) used[record.value_at(record.trace.ops[instruction.op].output)] = true;
  }
  // The same goes for the results of shared work.
  for (size_t at = 0; record.collective_plan && at < record.collective_plan->shared.size(); ++at) {
    for (int instruction : record.collective_plan->shared[at].instructions)
      record.for_each_use(record.instructions[instruction], [&](int value, bool) { used[value] = true; });
  }
  return placement.instructions_for(used);
}

// A counter in the rows' state, such as `step`, has been changed at once, and only in its proxy.
void write_counter(Placement& placement, const Value& value) {
  for (int row : placement.record.cohorts[value.owner.cohort()].rows) {
    const Node& node = placement.rows.nodes(row)[value.node];
    std::memcpy(static_cast<char*>(node.storage.mutable_data()) + node.begin, value.storage.data(),
                value.storage.nbytes());
  }
}

void make_draws(Placement& placement, const std::vector<Event>& draws, c10::ArrayRef<Seat> seats) {
  const events::Stopwatch drawing(/*counts=*/false);
  const py::gil_scoped_release released;
  const BareDispatch bare;
  const c10::MultiStreamGuard streams(placement.record.trace.streams.all());
  in_loop_order(draws, seats, [&](int at, Seat) {
    const Draw& draw = *placement.record.instructions[at].as<Draw>();
    Place& place = placement[draw.result];
    if (draw.in_a_kernel)
      return place.states.push_back(reserve_for_kernel(draw.arguments, draw.layout->count, draw.device));
    const at::Tensor values =
        at::empty_strided(draw.layout->sizes, draw.layout->strides, at::dtype(draw.dtype).device(draw.device));
    torch::jit::Stack arguments = draw.arguments;
    arguments[0] = values;
    fill_at_random(*draw.op, std::move(arguments));
    place.own.push_back(values.storage());
    events::left_unfused(draw.op->name, reasons::kRandomInOrder, draw.site, 1, values.nbytes());
  });
}

// Draws for as many consecutive rows as there is room for, and then runs those rows, round by round.
std::exception_ptr run_in_order(Placement& placement, c10::ArrayRef<int> chosen, const std::vector<Event>& draws) {
  const Record& record = placement.record;
  const std::vector<Seat> seats = seats_of(record.cohorts);
  const std::vector<int64_t> bytes = drawn_bytes(record);
  std::vector<int64_t> costs;
  for (const Seat& seat : seats) costs.push_back(bytes[seat.cohort]);
  std::exception_ptr interrupted;
  for_each_wave(costs, allowance_for(policy::kRetainedEighths), [&](size_t first, size_t end, int64_t) {
    const c10::ArrayRef<Seat> wave = c10::ArrayRef(seats).slice(first, end - first);
    make_draws(placement, draws, wave);
    std::map<int, RowSet> rounds;
    for (size_t row = first; row < end; ++row)
      rounds.try_emplace(record.rounds.empty() ? 0 : record.rounds[row], record).first->second.add(seats[row]);
    for (const auto& [round, rows] : rounds) {
      if (const std::exception_ptr error = execute(placement, chosen, rows, {.is_last = true})) interrupted = error;
    }
    // The executor has not taken over the draws that no op reads.
    in_loop_order(draws, wave, [&](int at, Seat seat) {
      const Draw& draw = *record.instructions[at].as<Draw>();
      if (!draw.in_a_kernel && !record.values[draw.result].is_given) placement[draw.result].own[seat.member] = {};
    });
  });
  return interrupted;
}

}  // namespace

py::list commit(Placement& placement, py::handle finish, const Agreement& agreement) {
  const Record& record = placement.record;
  std::vector<int> numbers;  // The lazy numbers that end up in the rows' results or state.
  for (const Outcome& outcome : record.outcomes) {
    for (const auto& [value, dtype] : outcome.numbers) numbers.push_back(value);
  }
  std::vector<bool> used;
  const std::vector<int> chosen = choose_instructions(placement, numbers, used);
  const std::vector<Event> draws = record.events<Draw>();
  for (const Event& draw : draws) used[record.instructions[draw.subject].as<Draw>()->result] = false;

  // All that can fail for want of memory before the ops run comes before the first write.
  try {
    placement.place_for_host(numbers);
  } catch (const Shortage& shortage) {
    std::rethrow_exception(shortage.error);
  }
  for (const Instruction& instruction : record.instructions) {
    if (const Gather* const gather = instruction.as<Gather>()) placement.place_terms(*gather);
  }
  for (size_t at = 0; at < used.size(); ++at) {
    if (used[at] && is_made_for_each_row(record.values[at])) placement.place_apart(at);
  }

  for (const Value& value : record.values) {
    if (value.origin == Value::kRow && value.is_changed) write_counter(placement, value);
  }
  std::exception_ptr interrupted;
  if (record.collective_plan) {
    interrupted = run_with_collectives(placement, chosen, agreement);
  } else if (draws.empty() && record.rounds.empty()) {
    interrupted = execute(placement, chosen, RowSet(record), {.is_last = true});
  } else {
    interrupted = run_in_order(placement, chosen, draws);
  }
  placement.fetch(numbers);
  if (!interrupted && PyErr_CheckSignals() < 0) interrupted = std::make_exception_ptr(py::error_already_set());

  // The ops have run even after an interruption, so the state must follow them.
  const py::list results = repeat_outcomes(placement);
  if (!finish.is_none()) finish(results);
  if (interrupted) std::rethrow_exception(interrupted);
  return results;
}

}  // namespace fb
