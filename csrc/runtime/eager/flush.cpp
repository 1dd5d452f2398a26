// Runs selected ops: as kernels where a chain repeats, and otherwise as the PyTorch calls that they were.
#include <c10/core/StreamGuard.h>

#include "core/tensors.h"
#include "eager/block.h"
#include "eager/phases.h"
#include "eager/replay.h"
#include "eager/results.h"
#include "eager/schedule.h"

namespace fb {
namespace {

// Retiring as it goes frees each temporary when the plain loop would have.
void replay_all(Trace& trace, c10::ArrayRef<int> ops, const char* reason) {
  for (int op : ops) {
    replay(trace, op, reason);
    charge(Ledger::kReplay * trace.ops[op].rows());
    if (reason == kAlone) trace.forecast.ran_alone(trace.ops[op].context, trace.cause);
    trace.retire(op);
  }
}

// Binds an executable's places to those of the trace. Also the frame of the row that it is at.
class TraceBinder {
 public:
  TraceBinder(Trace& trace, const Assignment& assignment) : trace_(trace), assignment_(assignment) {}

  size_t rows(const Task& task) const {
    size_t count = 0;
    for (const Component* component : assignment_.followers[task.plan]) count += component->rows;
    return count;
  }

  template <class Visit>
  void for_each_row(const Task& task, Visit visit) {
    for (const Component* component : assignment_.followers[task.plan]) {
      component_ = component;
      for (row_ = 0; row_ < component->rows; ++row_) visit(*this);
      size_t calls = task.ops.size() * component->rows;
      for (size_t at = 0; trace_.fold_steps >= kMinFold && at < task.ops.size(); ++at) {
        calls += trace_.calls_in(trace_.ops[component->ops[task.ops[at]]]) - component->rows;
      }
      (trace_.ops[component->ops[0]].signature->op->foreach ? items_ : calls_) += calls;
    }
  }

  void launch(const Step& step, const Batch& batch) {
    batch.launch(calls_ + items_);
    int64_t elements = 0;
    for (const Batch::Member& member : batch.members) elements += member.count;
    charge(Ledger::launch(step.kernel->device.is_cuda(), calls_, items_,
                          elements / std::max<size_t>(batch.members.size(), 1)));
    calls_ = items_ = 0;
  }

  void finish(const Step& step, const Task& task) {
    if (step.kernel && task.frees.empty()) return;
    for (const Component* component : assignment_.followers[task.plan]) {
      if (!step.kernel) {
        replay(trace_, component->ops[task.ops[0]], "reductions over some dimensions are not fused");
        charge(Ledger::kReplay * component->rows);
      }
      for (int place : task.frees) take_memory(trace_, trace_.buffer_of(component->places[place]));
    }
  }

  C10_ALWAYS_INLINE View view(int place, const Kernel::Operand&, bool stored) {
    return view_at(component_->places[place], stored);
  }

  void addresses(c10::ArrayRef<int> places, const Kernel::Operand&, std::vector<Word>& items) {
    for (int item : trace_.list(~component_->places[places[0]])) {
      items.push_back(reinterpret_cast<Word>(view_at(item, false).data));
    }
  }

  C10_ALWAYS_INLINE Word number(const Task::NumberRef& ref) const {
    return trace_.number(trace_.ops[component_->ops[ref.op]], ref.position, row_).word(ref.part);
  }

 private:
  C10_ALWAYS_INLINE View view_at(int at, bool stored) {
    const Place& place = trace_.places[at];
    if (Buffer& buffer = trace_.buffers[place.buffer]; buffer.unborn) give_memory(trace_, buffer);
    trace_.prefetch(place, row_ + 8);
    const Cell cell = trace_.cell(place, row_);
    const void* const base = stored ? cell.storage.mutable_data() : cell.storage.data();
    return {static_cast<const char*>(base) + cell.begin, cell.form, cell.form.canonical};
  }

  Trace& trace_;
  const Assignment& assignment_;
  const Component* component_ = nullptr;
  size_t row_ = 0;
  int64_t calls_ = 0, items_ = 0;  // that the next launch stands for: of single tensors, and of foreach ops
};

bool repeats_a_step(const Trace& trace, const std::vector<int>& selected) {
  if (selected.size() == 1) return trace.ops[selected[0]].width > 0;
  c10::SmallVector<uint32_t, 64> lineages;
  for (size_t wanted = 64;; wanted *= 8) {  // a loop shows itself early
    while (lineages.size() < std::min(wanted, selected.size())) {
      const Op& op = trace.ops[selected[lineages.size()]];
      if (op.width > 0 || op.signature->folded) return true;
      lineages.push_back(op.lineage);
    }
    std::sort(lineages.begin(), lineages.end());
    if (std::adjacent_find(lineages.begin(), lineages.end()) != lineages.end()) return true;
    if (lineages.size() == selected.size()) return false;
  }
}

// Once planning has been interrupted, the rest runs plainly.
void run_phase(Trace& trace, const std::vector<int>& selected, std::exception_ptr& interrupted) {
  Assignment assignment;
  try {
    if (!interrupted) assignment = schedule_for(trace, find_components(trace, selected));
  } catch (...) {
    interrupted = std::current_exception();
  }
  if (interrupted) return replay_all(trace, selected, "planning was interrupted");
  if (assignment.planned && own_blocks) own_blocks->ledger.planned = true;
  TraceBinder binder(trace, assignment);
  assignment.schedule->executable.run(binder);
  for (size_t plan = 0; plan < assignment.followers.size(); ++plan) {
    const char* const reason = assignment.schedule->reasons[plan];
    if (!reason) continue;
    for (const Component* component : assignment.followers[plan]) replay_all(trace, component->ops, reason);
  }
  int64_t ops = 0, bytes = 0;
  for (int op : selected) {
    if (trace.cause.code && trace.ops[op].pending)
      ops += trace.calls_in(trace.ops[op]), bytes += trace.bytes_in(trace.ops[op]);
    trace.retire(op);
  }
  if (ops) events::ran_early(trace.cause, ops, bytes);
}

void execute(Trace& trace, std::vector<int>& selected) {
  charge(Ledger::kFlush);
  gather_folds(trace, selected);
  if (!repeats_a_step(trace, selected)) return replay_all(trace, selected, kAlone);
  std::exception_ptr interrupted;
  if (trace.has_joins) {
    for (const std::vector<int>& phase : split_into_phases(trace, selected)) {
      if (!phase.empty()) run_phase(trace, phase, interrupted);
    }
  } else {
    run_phase(trace, selected, interrupted);
  }
  if (interrupted) std::rethrow_exception(interrupted);
}

}  // namespace

void flush(Trace& trace, std::vector<int>& selected) {
  const events::Stopwatch running(/*counts=*/false);
  trace.cause = trace.is_closing ? events::Site() : trace.blamed.code ? trace.blamed : events::current_site();
  const BareDispatch bare;
  try {
    const c10::MultiStreamGuard streams(trace.streams);
    execute(trace, selected);
  } catch (...) {
    // Memory ran out, or a device failed: the ops that have not run are lost.
    for (int op : selected) {
      if (trace.ops[op].pending) spoil(trace, trace.buffer_of(trace.ops[op].output));
      trace.retire(op);
    }
    throw;
  }
}

}  // namespace fb
