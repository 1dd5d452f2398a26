// Runs selected ops: as kernels where a chain repeats, and otherwise as the PyTorch calls that they were.
#include <c10/core/StreamGuard.h>

#include "core/memory.h"
#include "core/tensors.h"
#include "intercept/block.h"
#include "schedule/phases.h"
#include "schedule/replay.h"
#include "schedule/waves.h"
#include "trace/results.h"

namespace fb {
namespace {

// Null for an op that another thread has recorded.
Forecast* forecast_of(const Op& op) {
  return op.context && op.thread == TraceLock::thread() && own_blocks ? &own_blocks->forecast : nullptr;
}

// Retiring as it goes frees each temporary when the plain loop would have.
void replay_all(Trace& trace, c10::ArrayRef<int> ops, const char* reason) {
  for (int op : ops) {
    replay(trace, op, reason);
    Forecast* const forecast = reason == kAlone ? forecast_of(trace.ops[op]) : nullptr;
    if (forecast) forecast->ran_alone(trace.ops[op].context, trace.cause);
    trace.retire(op);
  }
}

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

// A loop that reads a value in each iteration flushes one tensor's chain at a time. If that tensor is large, a kernel
// of its own still saves trips through memory.
bool is_a_lone_iteration(Trace& trace, const std::vector<int>& selected) {
  constexpr int64_t kLarge = 1 << 15, kLeastOps = 3, kMostOps = 256;
  if (selected.size() > kMostOps) return false;
  const auto pays = [&](int index) {
    const Op& op = trace.ops[index];
    return trace.places[op.output].form->count >= kLarge && forecast_of(op) &&
           forecast_of(op)->has_run_alone(op.context);
  };
  return std::ranges::count_if(selected, pays) >= kLeastOps;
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
  int64_t ops = 0, bytes = 0;
  for (size_t plan = 0; trace.cause.code && plan < assignment.followers.size(); ++plan) {
    if (assignment.schedule->reasons[plan]) continue;
    for (const Component* component : assignment.followers[plan]) {
      for (int op : component->ops) ops += trace.calls_in(trace.ops[op]), bytes += trace.bytes_in(trace.ops[op]);
    }
  }
  run_in_waves(trace, assignment);
  for (size_t plan = 0; plan < assignment.followers.size(); ++plan) {
    const char* const reason = assignment.schedule->reasons[plan];
    if (!reason) continue;
    for (const Component* component : assignment.followers[plan]) replay_all(trace, component->ops, reason);
  }
  if (ops) events::ran_early(trace.cause, ops, bytes);
}

void run_phases(Trace& trace, const std::vector<int>& selected, std::exception_ptr& interrupted) {
  const std::vector<std::vector<int>> phases = split_into_phases(trace, selected);
  if (const auto windows = split_to_fit(trace, selected, phases); windows.size() > 1) {
    for (const std::vector<int>& window : windows) run_phases(trace, window, interrupted);
    return;
  }
  for (const std::vector<int>& phase : phases) {
    if (!phase.empty()) run_phase(trace, phase, interrupted);
  }
}

void execute(Trace& trace, std::vector<int>& selected) {
  gather_folds(trace, selected);
  std::exception_ptr interrupted;
  try {
    if (is_a_lone_iteration(trace, selected)) {
      for (int op : selected) trace.ops[op].joined = true;
    } else if (!repeats_a_step(trace, selected)) {
      return replay_all(trace, selected, kAlone);
    }
    (trace.has_joins ? run_phases : run_phase)(trace, selected, interrupted);
  } catch (const Shortage& shortage) {
    std::rethrow_exception(shortage.error);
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
    // Memory ran out even for one tensor, or a device failed: the ops that have not run are lost.
    for (int op : selected) {
      if (trace.ops[op].pending) spoil(trace, trace.buffer_of(trace.ops[op].output));
      trace.retire(op);
    }
    throw;
  }
}

}  // namespace fb
