#include "speculate/evaluation.h"

#include <ATen/MethodOperators.h>

#include "core/memory.h"
#include "core/tensors.h"
#include "record/own_ops.h"
#include "trace/results.h"

namespace fb {

Number Evaluator::evaluate(const at::Tensor& wanted) {
  const events::Stopwatch running(/*counts=*/false);
  std::vector<int> for_host;
  for (size_t at = checked_guards_; at < speculation_.guards.size(); ++at)
    for_host.push_back(speculation_.guards[at].memory);
  for (size_t at = checked_requirements_; at < speculation_.requirements.size(); ++at) {
    const int memory = speculation_.requirements[at].memory;
    if (!speculation_.is_row(speculation_.resolve(speculation_.memories[memory].owner)))
      throw Refusal{reasons::kNeedsRealNumber};
    for_host.push_back(memory);
  }
  std::vector<bool> memories(speculation_.memories.size());
  for (int memory : for_host) memories[memory] = true;
  if (wanted.defined()) memories[speculation_.index_of(wanted)] = true;
  try {
    placement_.place_for_host(for_host);
    compute(std::move(memories));
  } catch (const Shortage&) {
    throw Refusal{reasons::kCommitTooLarge};
  }
  placement_.fetch(for_host);
  check();
  if (!wanted.defined()) return {};
  const BareDispatch bare;
  const py::gil_scoped_release released;
  return Placement::number_at(wanted.cpu().storage(), 0, wanted.scalar_type());
}

// Each gather gets a run of its own. So no run has to keep the rows' temporaries until a total is known.
void Evaluator::compute(std::vector<bool> memories) {
  if (!speculation_.gathers.empty()) {
    std::vector<bool> needed = memories;
    placement_.needed_ops(needed);
    for (const Speculation::Gather& gather : speculation_.gathers) {
      if (!needed[gather.memory] || placement_[gather.terms[0].memory].known_before) continue;
      placement_.place_terms(gather);
      std::vector<bool> terms(memories.size());
      for (const auto& term : gather.terms) terms[term.memory] = true;
      run_dry(std::move(terms));
    }
  }
  run_dry(std::move(memories));
}

// What a reduction has given is kept, so that the commit uses the very numbers that the guards saw.
bool Evaluator::can_keep(size_t index, const std::vector<bool>& wanted, const Op& writer) const {
  const Speculation::Memory& memory = speculation_.memories[index];
  const Trace& model = speculation_.trace;
  const bool is_reduced = model.views[writer.output].layout->count == 1 && model.outputs(writer).size() == 1 &&
                          (writer.is_opaque() || writer.signature->shape != ShapeRule::Broadcast);
  return (wanted[index] || is_reduced) && writer.signature->destination < 0 && memory.writes == 0;
}

// Gives a temporary that starts as the memory is. Most kernels keep it in registers.
c10::Storage Evaluator::copy_before_writing(Trace& trace, int at, size_t index, std::vector<int>& owners) {
  const Trace& model = speculation_.trace;
  const Speculation::Memory& memory = speculation_.memories[index];
  const c10::Storage copy = unallocated_storage(memory.storage.nbytes(), memory.storage.device());
  const View& first = model.views[model.buffers[at].first_view];
  const int64_t count = memory.storage.nbytes() / c10::elementSize(first.dtype);
  const bool is_whole = first.layout->order && first.layout->count == count;
  const Layout* const layout = is_whole ? first.layout : trace.layouts.of(contiguous({count}));
  const TraceLock lock;
  const Signature* const signature =
      cast_signature({layout->sizes.empty() ? Kind::Scalar : Kind::Array, first.dtype, copy.device()}, first.dtype);
  if (!signature || memory.storage.nbytes() % c10::elementSize(first.dtype)) throw Refusal{reasons::kReadsToHost};
  trace.append({.signature = signature,
                .operands = {trace.view_at(memory.storage, 0, layout, first.dtype, false)},
                .output = trace.view_at(copy, 0, layout, first.dtype, true)});
  owners.push_back(speculation_.resolve(memory.owner));
  return copy;
}

void Evaluator::run_dry(std::vector<bool> memories) {
  const Trace& model = speculation_.trace;
  const std::vector<bool> wanted = memories, needed = placement_.needed_ops(memories);
  const SpareTrace own;
  Trace& trace = *own;
  std::vector<c10::Storage> temporaries(model.buffers.size());
  std::vector<bool> is_seen(model.buffers.size());
  std::vector<int> owners, kept;
  for (size_t at = 0; at < needed.size(); ++at) {
    if (!needed[at]) continue;
    const Op& op = model.ops[at];
    if (is_collective(op.signature->op->role)) throw Refusal{reasons::kReadsCollective};
    // A kernel asserts if an index is out of range, which a guard may have been there to rule out.
    if (op.signature->shape >= ShapeRule::Gather && !speculation_.guards.empty() &&
        !backend_of(op.signature->device).reads_indices_on_host) {
      throw Refusal{reasons::kIndexesOnAGuess};
    }
    for (int view : model.outputs(op)) {
      const int buffer = model.views[view].buffer, index = placement_.memory_of(view);
      const Speculation::Memory& memory = speculation_.memories[index];
      if (is_seen[buffer]) continue;
      is_seen[buffer] = true;
      if (can_keep(index, wanted, op)) {
        kept.push_back(index);
      } else if (op.signature->destination < 0) {
        temporaries[buffer] = unallocated_storage(memory.storage.nbytes(), memory.storage.device());
      } else {
        temporaries[buffer] = copy_before_writing(trace, buffer, index, owners);
      }
    }
    trace.append_copy(model, op, 0, temporaries);
    owners.push_back(speculation_.resolve(speculation_.owners[at]));
  }
  const RowSet all(cohorts_);
  const auto width_of = [&](int owner) { return owner == speculation_.everyone ? 0 : all.size(owner); };
  for (int index : kept) {
    const Speculation::Memory& memory = speculation_.memories[index];
    Placement::Place& place = placement_[index];
    for (size_t row = width_of(speculation_.resolve(memory.owner)); !place.cells && row-- > 0;)
      place.own.push_back(unallocated_storage(memory.storage.nbytes(), memory.storage.device()));
  }
  for (size_t index = 0; index < memories.size(); ++index) {
    const Speculation::Memory& memory = speculation_.memories[index];
    if (!memories[index] || !memory.symbolic) continue;
    if (memory.drawn) throw Refusal{reasons::kBranchesOnDraw};
    // A new tensor that no op has made holds the same in every row.
    if (!memory.has_value || memory.origin == Speculation::Memory::kRow)
      placement_.widen(trace, index, all, /*moves=*/false);
    const int buffer = model.find_buffer(memory.storage), width = width_of(speculation_.resolve(memory.owner));
    if (buffer != kNone && temporaries[buffer] && width)
      trace.widen(trace.find_buffer(temporaries[buffer]), {size_t(width), {}, memory.storage.nbytes()});
  }
  temporaries.clear();
  std::vector<int> ops(owners.size());
  for (size_t at = 0; at < ops.size(); ++at) trace.ops[ops[at] = at].width = width_of(owners[at]);
  trace.streams = model.streams;
  if (const std::exception_ptr interrupted = Placement::run(trace, ops)) std::rethrow_exception(interrupted);
  for (int index : kept) placement_[index].known_before = needed.size();
}

void Evaluator::check() {
  if (checked_guards_ < speculation_.guards.size()) paths.outcomes.resize(placement_.seats().size());
  const auto rows_of = [&](int memory) -> auto& {
    return cohorts_[speculation_.resolve(speculation_.memories[memory].owner)].rows;
  };
  for (; checked_guards_ < speculation_.guards.size(); ++checked_guards_) {
    const auto [memory, assumed] = speculation_.guards[checked_guards_];
    const std::vector<int>& rows = rows_of(memory);
    for (size_t member = 0; member < rows.size(); ++member) {
      const bool outcome = placement_.number(memory, member, c10::kBool).integer;
      paths.outcomes[rows[member]] += char(outcome);
      guessed_wrong |= outcome != assumed;
    }
  }
  if (guessed_wrong) throw Refusal{reasons::kWrongGuess};
  for (; checked_requirements_ < speculation_.requirements.size(); ++checked_requirements_) {
    const auto [memory, dtype, range] = speculation_.requirements[checked_requirements_];
    for (size_t member = 0; member < rows_of(memory).size(); ++member) {
      const double x = placement_.number(memory, member, dtype).real;
      if (((x < range.low || x > range.high) && !(range.may_be_infinite && std::isinf(x))) ||
          (x == 0 && !range.may_be_zero) || (std::isnan(x) && !range.may_be_nan))
        throw Refusal{reasons::kNumberWouldRaise};
    }
  }
}

}  // namespace fb
