#include "schedule/flush.h"

#include "core/blocks.h"
#include "schedule/schedule.h"
#include "trace/results.h"

namespace fb {
namespace {

// Null for an op that another thread has recorded.
Predictor* predictor_of(const Op& op) {
  return op.context && op.thread == TraceLock::thread() && own_blocks ? &own_blocks->predictor : nullptr;
}

bool repeats_a_step(const Trace& trace, const std::vector<int>& selected) {
  if (selected.size() == 1) return trace.ops[selected[0]].width > 0;
  c10::SmallVector<uint32_t, 64> hashes;
  for (size_t wanted = 64;; wanted *= 8) {  // a loop shows itself early
    while (hashes.size() < std::min(wanted, selected.size())) {
      const Op& op = trace.ops[selected[hashes.size()]];
      if (op.width > 0 || op.signature->step_signature) return true;
      hashes.push_back(op.structural_hash);
    }
    std::ranges::sort(hashes);
    if (std::ranges::adjacent_find(hashes) != hashes.end()) return true;
    if (hashes.size() == selected.size()) return false;
  }
}

class Flush {
 public:
  explicit Flush(Trace& trace) : trace_(trace) {}

  void run(std::vector<int>& selected) {
    drop_dead_calls(trace_, selected);
    gather_accumulations(trace_, selected);
    if (selected.empty()) return;
    try {
      if (!repeats_a_step(trace_, selected) && !is_large_chain(trace_, selected)) {
        return replay_all(selected, reasons::kAlone);
      }
      expand_stacks(trace_, selected);
      trace_.has_joins ? run_phases(selected) : run_phase(selected);
    } catch (const Shortage& shortage) {
      std::rethrow_exception(shortage.error);
    }
    if (interrupted_) std::rethrow_exception(interrupted_);
  }

 private:
  void run_phases(const std::vector<int>& selected) {
    const std::vector<std::vector<int>> phases = split_into_phases(trace_, selected);
    if (const auto windows = split_to_fit(trace_, selected, phases); windows.size() > 1) {
      for (const std::vector<int>& window : windows) run_phases(window);
      return;
    }
    for (const std::vector<int>& phase : phases) {
      if (!phase.empty()) run_phase(phase);
    }
  }

  void run_phase(const std::vector<int>& selected) {
    Assignment assignment;
    try {
      if (!interrupted_) assignment = schedule_for(trace_, find_components(trace_, selected));
    } catch (...) {
      interrupted_ = std::current_exception();
    }
    if (interrupted_) return replay_all(selected, reasons::kInterrupted);
    int64_t ops = 0, bytes = 0;
    for (size_t plan = 0; cause_.code && plan < assignment.followers.size(); ++plan) {
      if (assignment.schedule->reasons[plan]) continue;
      for (const Component* component : assignment.followers[plan]) {
        for (int op : component->ops) ops += trace_.calls_in(trace_.ops[op]), bytes += trace_.bytes_in(trace_.ops[op]);
      }
    }
    run_in_waves(trace_, assignment);
    for (size_t plan = 0; plan < assignment.followers.size(); ++plan) {
      const Reason* const reason = assignment.schedule->reasons[plan];
      if (!reason) continue;
      for (const Component* component : assignment.followers[plan]) replay_all(component->ops, reason);
    }
    if (ops) events::ran_early(cause_, ops, bytes);
  }

  // Each op is retired at once, which frees each temporary when the plain loop would have.
  void replay_all(c10::ArrayRef<int> ops, const Reason* reason) {
    const bool is_alone = reason == reasons::kAlone;
    for (int op : ops) {
      replay(trace_, op, reason, is_alone ? cause_ : events::Site());
      Predictor* const predictor = is_alone ? predictor_of(trace_.ops[op]) : nullptr;
      if (predictor) predictor->ran_alone(trace_.ops[op].context, cause_);
      trace_.retire(op);
    }
  }

  Trace& trace_;
  const events::Site cause_ = ScopedCause::current();
  std::exception_ptr interrupted_;  // once planning has been interrupted, the rest runs plainly
};

}  // namespace

void run_ops(Trace& trace, std::vector<int>& selected) {
  const events::Stopwatch running(/*counts=*/false);
  Flush flush(trace);
  const BareDispatch bare;
  try {
    const c10::MultiStreamGuard streams(trace.streams.all());
    flush.run(selected);
  } catch (...) {
    // Memory ran out even for one tensor, or a device failed: the ops that have not run are lost.
    for (int op : selected) {
      for (int view : trace.outputs(trace.ops[op])) {
        if (trace.ops[op].pending) poison(trace, trace.buffer_of(view));
      }
      trace.retire(op);
    }
    throw;
  }
}

}  // namespace fb
