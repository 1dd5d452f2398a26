#include "speculate/execution.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "core/memory.h"
#include "core/tensors.h"
#include "record/random_ops.h"
#include "schedule/flush.h"
#include "speculate/order.h"
#include "trace/results.h"

namespace fb {
namespace {

using Memory = Speculation::Memory;
using Draw = Speculation::Draw;

// For each memory, whether a tensor on it outlives the call.
std::vector<bool> given_memories(const Mapping& mapping) {
  std::vector<bool> given(mapping.speculation.memories.size());
  for (const Outcome& outcome : mapping.outcomes) {
    for (const TensorRecipe& recipe : outcome.tensors) given[recipe.memory] = true;
  }
  return given;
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

// Rows that run in one flush.
class RowSet {
 public:
  explicit RowSet(const std::vector<Cohort>& cohorts) : cohorts_(cohorts) {}  // all of them, until one is added

  void add(DrawOrder::Seat seat) { members_.resize(cohorts_.size()), members_[seat.cohort].push_back(seat.member); }
  bool is_whole() const { return members_.empty(); }
  size_t size(int cohort) const { return is_whole() ? cohorts_[cohort].rows.size() : members_[cohort].size(); }
  int member(int cohort, size_t at) const { return is_whole() ? at : members_[cohort][at]; }

 private:
  const std::vector<Cohort>& cohorts_;
  std::vector<std::vector<int>> members_;
};

class Execution {
 public:
  Execution(Mapping& mapping, MadeStorages& made)
      : mapping_(mapping), speculation_(mapping.speculation), rows_(*mapping.rows), made_(made) {}

  std::exception_ptr run() {
    made_.resize(given_.size());
    for (size_t at = 0; at < made_.size(); ++at) allocate(at);
    for (const Memory& memory : speculation_.memories) write_counter(memory);
    if (speculation_.draws.empty() && mapping_.rounds.empty()) {
      run_part(RowSet(mapping_.cohorts));
    } else {
      run_in_order();
    }
    if (!interrupted_ && PyErr_CheckSignals() < 0) interrupted_ = std::make_exception_ptr(py::error_already_set());
    return interrupted_;
  }

 private:
  // All that can fail for want of memory before the ops run comes before the first write.
  void allocate(size_t index) {
    const Memory& memory = speculation_.memories[index];
    if (memory.origin != Memory::kMade || memory.owner == kNone || memory.drawn || !(given_[index] || memory.has_value))
      return;
    for (size_t row = 0; row < mapping_.cohorts[memory.owner].rows.size(); ++row) {
      made_[index].push_back(memory.has_value ? copy_of(memory.storage)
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
    const DrawOrder order(speculation_, mapping_.cohorts);
    const std::vector<size_t> bytes = drawn_bytes(mapping_, given_);
    const int count = rows_.size();
    states_.resize(speculation_.draws.size());
    for (int first = 0, end = 0; first < count; first = end) {
      for (size_t held = 0; end < count; ++end) {
        const size_t own = bytes[order.seats[end].cohort];
        if (held > 0 && held + own > allowance_for(policy::kRetainedEighths)) break;
        held += own;
      }
      draw_for(order, first, end);
      if (end - first == count && mapping_.rounds.empty()) return run_part(RowSet(mapping_.cohorts));
      std::map<int, RowSet> rounds;
      for (int row = first; row < end; ++row) {
        const int round = mapping_.rounds.empty() ? 0 : mapping_.rounds[row];
        rounds.try_emplace(round, mapping_.cohorts).first->second.add(order.seats[row]);
      }
      for (const auto& [round, part] : rounds) run_part(part);
    }
  }

  void draw_for(const DrawOrder& order, int first, int end) {
    const events::Stopwatch drawing(/*counts=*/false);
    const py::gil_scoped_release released;
    const BareDispatch bare;
    const c10::MultiStreamGuard streams(mapping_.trace->streams.all());
    order.for_each(first, end, [&](const Draw& draw, int) {
      if (draw.kernel_op != kNone) {
        return states_[&draw - speculation_.draws.data()].push_back(
            reserve_for_kernel(draw.arguments, draw.layout->count, draw.device));
      }
      const at::Tensor values =
          at::empty_strided(draw.layout->sizes, draw.layout->strides, at::dtype(draw.dtype).device(draw.device));
      torch::jit::Stack arguments = draw.arguments;
      arguments[0] = values;
      fill_at_random(*draw.op, std::move(arguments));
      made_[draw.memory].push_back(values.storage());
      events::left_unfused(draw.op->name, reasons::kRandomInOrder, draw.site, 1, values.nbytes());
    });
  }

  // A flush uses up its trace, so any part but the whole gets a copy of its ops.
  void run_part(const RowSet& part) {
    const Trace& model = *mapping_.trace;
    if (!part.is_whole() && !copy_) copy_ = std::make_unique<Trace>(/*is_speculative=*/true);
    Trace& trace = part.is_whole() ? *mapping_.trace : *copy_;
    std::vector<int> selected, positions(model.ops.size(), kNone);
    for (size_t op = 0; op < positions.size(); ++op) {
      const size_t width = part.size(speculation_.owners[op]);
      if (width == 0) continue;
      if (!part.is_whole()) trace.append_copy(model, model.ops[op], 0);
      Op& own = trace.ops[positions[op] = selected.emplace_back(selected.size())];
      own.width = width, own.joined = true;
    }
    for (size_t at = 0; at < made_.size(); ++at) bind(trace, part, at);
    for (size_t at = 0; at < states_.size(); ++at) {
      const Draw& draw = speculation_.draws[at];
      if (draw.kernel_op != kNone && part.size(draw.owner))
        bind_states(trace, trace.ops[positions[draw.kernel_op]], part, at);
    }
    if (selected.empty()) return;
    const auto tidy = c10::make_scope_exit([&] {
      if (copy_) copy_->drop();
    });
    if (copy_) copy_->streams = model.streams;
    try {
      const py::gil_scoped_release released;
      const TraceLock lock;
      const ScopedCause cause(kEndOfBlock);
      run_ops(trace, selected);
    } catch (const py::error_already_set&) {
      interrupted_ = std::current_exception();
    }
  }

  void bind(Trace& trace, const RowSet& part, size_t index) {
    const Memory& memory = speculation_.memories[index];
    if (memory.owner == kNone || !memory.symbolic) return;
    const int buffer = trace.find_buffer(memory.storage);
    const bool of_row = memory.origin == Memory::kRow;
    Column column{part.size(memory.owner), {}, memory.storage.nbytes()};
    const size_t count = of_row ? (buffer != kNone) * column.width : !made_[index].empty() * column.width;
    column.rows.reserve(count);
    const auto take = [&](c10::Storage& storage) { return given_[index] ? storage : std::move(storage); };
    for (size_t at = 0; at < count; ++at) {
      const int member = part.member(memory.owner, at);
      if (of_row) {
        Node& node = rows_.nodes(mapping_.cohorts[memory.owner].rows[member])[memory.node];
        column.rows.push_back({take(node.storage), node.begin - memory.lead, nullptr});
      } else {
        column.rows.push_back({take(made_[index][member]), 0, nullptr});
      }
    }
    if (buffer != kNone) trace.widen(buffer, std::move(column));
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
  MadeStorages& made_;
  const std::vector<bool> given_ = given_memories(mapping_);
  std::vector<std::vector<PhiloxState>> states_;  // by draw, for each row of its cohort
  std::unique_ptr<Trace> copy_;
  std::exception_ptr interrupted_;
};

}  // namespace

// A commit makes all rows' new tensors before it lets go of any old one, where a loop would take turns.
bool memory_suffices(const Mapping& mapping) {
  const std::vector<bool> given = given_memories(mapping);
  double kept = 0, passing = 0, dropped = 0, drawn = 0;
  std::optional<c10::Device> device;
  size_t largest = 0;
  for (size_t at = 0; at < given.size(); ++at) {
    const Memory& memory = mapping.speculation.memories[at];
    if (memory.origin != Memory::kMade || memory.owner == kNone || !(given[at] || memory.has_value)) continue;
    (given[at] ? kept : passing) += double(memory.storage.nbytes()) * mapping.cohorts[memory.owner].rows.size();
    if (memory.storage.nbytes() > largest) largest = memory.storage.nbytes(), device = memory.storage.device();
  }
  for (size_t cohort = 0; cohort < mapping.cohorts.size(); ++cohort) {
    dropped += mapping.outcomes[cohort].dropped_bytes * mapping.cohorts[cohort].rows.size();
  }
  // A second pass can draw for the first row only once the first pass has drawn for all.
  if (!mapping.speculation.draws.empty() && DrawOrder(mapping.speculation, mapping.cohorts).passes() > 1) {
    const std::vector<size_t> bytes = drawn_bytes(mapping, given);
    for (size_t cohort = 0; cohort < bytes.size(); ++cohort)
      drawn += double(bytes[cohort]) * mapping.cohorts[cohort].rows.size();
  }
  const double extra = passing + std::min(kept, dropped);
  return drawn <= allowance_for(policy::kRetainedEighths) &&
         (!device || (extra <= allowance_for(policy::kWaveEighths) && can_allocate(extra, *device)));
}

std::exception_ptr run_for_all_rows(Mapping& mapping, MadeStorages& made) { return Execution(mapping, made).run(); }

}  // namespace fb
