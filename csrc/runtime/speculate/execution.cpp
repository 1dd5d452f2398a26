#include "speculate/execution.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/StreamGuard.h>

#include "core/memory.h"
#include "core/tensors.h"
#include "record/random_ops.h"
#include "trace/results.h"

namespace fb {
namespace {

using Memory = Speculation::Memory;
using Draw = Speculation::Draw;

bool is_made_for_each_row(const Speculation& speculation, size_t index, const std::vector<bool>& given) {
  const Memory& memory = speculation.memories[index];
  return memory.origin == Memory::kMade && speculation.is_row(memory.owner) && (given[index] || memory.has_value);
}

// For each cohort, what one row's draws take up until its ops have run.
std::vector<size_t> drawn_bytes(const Mapping& mapping, const std::vector<bool>& given) {
  std::vector<size_t> bytes(mapping.cohorts.size());
  for (const Draw& draw : mapping.speculation.draws) {
    if (draw.kernel_op == kNone && !given[draw.memory])
      bytes[draw.owner] += mapping.speculation.memories[draw.memory].storage.nbytes();
  }
  return bytes;
}

class Execution {
 public:
  explicit Execution(Mapping& mapping)
      : mapping_(mapping), speculation_(mapping.speculation), rows_(*mapping.rows), placement_(mapping.placement) {}

  std::exception_ptr run() {
    std::vector<int> numbers;
    for (const Outcome& outcome : mapping_.outcomes) {
      for (const auto& [memory, dtype] : outcome.numbers) numbers.push_back(memory);
    }
    choose_ops(numbers);
    try {
      placement_.place_for_host(numbers);
    } catch (const Shortage& shortage) {
      std::rethrow_exception(shortage.error);
    }
    for (const Speculation::Gather& gather : speculation_.gathers) placement_.place_terms(gather);
    for (size_t at = 0; at < given_.size(); ++at) allocate(at);
    for (const Memory& memory : speculation_.memories) write_counter(memory);
    if (mapping_.stages) {
      interrupted_ = run_in_stages(mapping_, chosen_);
    } else if (speculation_.draws.empty() && mapping_.rounds.empty()) {
      run_part(RowSet(mapping_.cohorts));
    } else {
      run_in_order();
    }
    placement_.fetch(numbers);
    if (!interrupted_ && PyErr_CheckSignals() < 0) interrupted_ = std::make_exception_ptr(py::error_already_set());
    return interrupted_;
  }

 private:
  // Leaves out the ops that have been evaluated, and those that a total has taken the place of.
  void choose_ops(const std::vector<int>& numbers) {
    if (speculation_.guards.empty() && speculation_.requirements.empty() && speculation_.gathers.empty()) return;
    used_ = given_;
    for (int memory : numbers) used_[memory] = true;
    for (size_t at = 0; at < used_.size(); ++at) {
      const Memory& memory = speculation_.memories[at];
      const bool is_held = memory.storage.use_count() > 1u + (mapping_.trace->find_buffer(memory.storage) != kNone);
      used_[at] = used_[at] || memory.origin != Memory::kMade || (memory.owner == speculation_.everyone && is_held);
    }
    // Another rank may need a collective whose result this one does not.
    for (const Op& op : mapping_.trace->ops) {
      if (is_collective(op.signature->op->role)) used_[placement_.memory_of(op.output)] = true;
    }
    chosen_ = placement_.needed_ops(used_);
  }

  // All that can fail for want of memory before the ops run comes before the first write.
  void allocate(size_t index) {
    const Memory& memory = speculation_.memories[index];
    if (!is_made_for_each_row(speculation_, index, given_) || memory.drawn || (!used_.empty() && !used_[index])) return;
    std::vector<c10::Storage>& own = placement_[index].own;
    while (own.size() < mapping_.cohorts[memory.owner].rows.size()) {
      own.push_back(memory.has_value ? copy_of(memory.storage)
                                     : unallocated_storage(memory.storage.nbytes(), memory.storage.device()));
    }
  }

  void write_counter(const Memory& memory) const {
    if (memory.origin != Memory::kRow || !memory.changed) return;
    for (int row : mapping_.cohorts[memory.owner].rows) {
      const Node& node = rows_.nodes(row)[memory.node];
      std::memcpy(static_cast<char*>(node.storage.mutable_data()) + node.begin, memory.storage.data(),
                  memory.storage.nbytes());
    }
  }

  // Draws for as many consecutive rows as there is room for, and then runs those.
  void run_in_order() {
    const c10::ArrayRef<Seat> seats = placement_.seats();
    const std::vector<size_t> bytes = drawn_bytes(mapping_, given_);
    const int count = rows_.size();
    states_.resize(speculation_.draws.size());
    for (int first = 0, end = 0; first < count; first = end) {
      for (size_t held = 0; end < count; ++end) {
        const size_t own = bytes[seats[end].cohort];
        if (held > 0 && held + own > allowance_for(policy::kRetainedEighths)) break;
        held += own;
      }
      draw_for(seats.slice(first, end - first));
      if (end - first == count && mapping_.rounds.empty()) return run_part(RowSet(mapping_.cohorts));
      std::map<int, RowSet> rounds;
      for (int row = first; row < end; ++row) {
        const int round = mapping_.rounds.empty() ? 0 : mapping_.rounds[row];
        rounds.try_emplace(round, mapping_.cohorts).first->second.add(seats[row]);
      }
      for (const auto& [round, part] : rounds) run_part(part);
    }
  }

  void draw_for(c10::ArrayRef<Seat> seats) {
    const events::Stopwatch drawing(/*counts=*/false);
    const py::gil_scoped_release released;
    const BareDispatch bare;
    const c10::MultiStreamGuard streams(mapping_.trace->streams.all());
    Passes(speculation_.draws).for_each(seats, [&](const Draw& draw, Seat) {
      if (draw.kernel_op != kNone) {
        return states_[&draw - speculation_.draws.data()].push_back(
            reserve_for_kernel(draw.arguments, draw.layout->count, draw.device));
      }
      const at::Tensor values =
          at::empty_strided(draw.layout->sizes, draw.layout->strides, at::dtype(draw.dtype).device(draw.device));
      torch::jit::Stack arguments = draw.arguments;
      arguments[0] = values;
      fill_at_random(*draw.op, std::move(arguments));
      placement_[draw.memory].own.push_back(values.storage());
      events::left_unfused(draw.op->name, reasons::kRandomInOrder, draw.site, 1, values.nbytes());
    });
  }

  // A flush uses up its trace, so a part of the rows gets a copy of its ops.
  void run_part(const RowSet& part) {
    const Trace& model = *mapping_.trace;
    std::optional<SpareTrace> copy;
    if (!part.is_whole()) copy.emplace()->streams = model.streams;
    Trace& trace = copy ? **copy : *mapping_.trace;
    std::vector<int> positions(model.ops.size(), kNone);
    for (size_t op = 0; op < positions.size(); ++op) {
      const int owner = speculation_.owners[op];
      const size_t width = owner == speculation_.everyone ? 0 : part.size(owner);
      if ((copy && width == 0) || (!chosen_.empty() && !chosen_[op])) continue;
      if (copy) trace.append_copy(model, model.ops[op], 0);
      trace.ops[positions[op] = copy ? trace.ops.size() - 1 : op].width = width;
    }
    for (size_t at = 0; at < given_.size(); ++at) {
      const Memory& memory = speculation_.memories[at];
      if (memory.owner != kNone && memory.symbolic) placement_.widen(trace, at, part, !given_[at]);
    }
    for (size_t at = 0; at < states_.size(); ++at) {
      const int op = speculation_.draws[at].kernel_op;
      if (op != kNone && positions[op] != kNone) bind_states(trace, trace.ops[positions[op]], part, at);
    }
    for (size_t op = 0; op < positions.size() && !copy; ++op) {
      if (positions[op] == kNone) trace.retire(op);
    }
    auto gather = speculation_.gathers.begin();
    for (size_t op = 0; op < positions.size();) {
      const size_t end = gather == speculation_.gathers.end() ? positions.size() : gather++->first_reader;
      std::vector<int> stage;
      for (; op < end; ++op) {
        if (positions[op] != kNone) stage.push_back(positions[op]);
      }
      if (const std::exception_ptr interrupted = Placement::run(trace, stage)) interrupted_ = interrupted;
    }
  }

  // The last two operands of a random op are the seed and the offset.
  void bind_states(Trace& trace, Op& op, const RowSet& part, size_t draw) const {
    const int owner = speculation_.draws[draw].owner;
    trace.numbers[op.operands[3]] = Number::of_integer(states_[draw][part.member(owner, 0)].seed);
    op.operands[op.listed = 4] = trace.numbers.size();
    for (size_t at = 0; at < part.size(owner); ++at)
      trace.numbers.push_back(Number::of_integer(states_[draw][part.member(owner, at)].offset));
  }

  Mapping& mapping_;
  const Speculation& speculation_;
  Rows& rows_;
  Placement& placement_;
  const std::vector<bool> given_ = given_memories(mapping_);
  std::vector<std::vector<PhiloxState>> states_;  // by draw, for each row of its cohort
  std::vector<bool> chosen_, used_;               // ops and memories; empty if all are
  std::exception_ptr interrupted_;
};

}  // namespace

std::vector<bool> given_memories(const Mapping& mapping) {
  std::vector<bool> given(mapping.speculation.memories.size());
  for (const Outcome& outcome : mapping.outcomes) {
    for (const TensorRecipe& recipe : outcome.tensors) given[recipe.memory] = true;
  }
  return given;
}

// A commit makes all rows' new tensors before it lets go of any old one, where a loop would take turns.
bool memory_suffices(const Mapping& mapping) {
  const std::vector<bool> given = given_memories(mapping);
  double kept = 0, passing = 0, dropped = 0, drawn = 0;
  std::optional<c10::Device> device;
  size_t largest = 0;
  for (size_t at = 0; at < given.size(); ++at) {
    const Memory& memory = mapping.speculation.memories[at];
    if (!is_made_for_each_row(mapping.speculation, at, given)) continue;
    (given[at] ? kept : passing) += double(memory.storage.nbytes()) * mapping.cohorts[memory.owner].rows.size();
    if (memory.storage.nbytes() > largest) largest = memory.storage.nbytes(), device = memory.storage.device();
  }
  for (size_t cohort = 0; cohort < mapping.cohorts.size(); ++cohort) {
    dropped += mapping.outcomes[cohort].dropped_bytes * mapping.cohorts[cohort].rows.size();
  }
  if (const std::vector<Draw>& draws = mapping.speculation.draws; !draws.empty()) {
    // A second pass, or a total, needs the draws of all rows at once. The plain loop holds one draw in any case.
    const bool at_once = Passes(draws).size() > 1 || mapping.has_ops_of_everyone();
    const std::vector<size_t> bytes = drawn_bytes(mapping, given);
    std::vector<size_t> most(bytes.size());
    for (const Draw& draw : draws)
      most[draw.owner] = std::max(most[draw.owner], mapping.speculation.memories[draw.memory].storage.nbytes());
    for (size_t at = 0; at < bytes.size(); ++at) {
      drawn = at_once ? drawn + double(bytes[at]) * mapping.cohorts[at].rows.size()
                      : std::max(drawn, double(bytes[at]) - most[at]);
    }
  }
  const double extra = passing + std::min(kept, dropped);
  return drawn <= allowance_for(policy::kRetainedEighths) &&
         (!device || (extra <= allowance_for(policy::kWaveEighths) && can_allocate(extra, *device)));
}

std::exception_ptr run_for_all_rows(Mapping& mapping) { return Execution(mapping).run(); }

}  // namespace fb
