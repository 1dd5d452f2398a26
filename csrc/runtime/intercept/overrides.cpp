#include "intercept/overrides.h"

#include <c10/util/flat_hash_map.h>

#include "schedule/planner.h"

namespace fb {
namespace {

std::atomic<bool> overrides_are_stale{true};
std::atomic<const Reason*> reason_to_stop{nullptr};

}  // namespace

const Reason* why_overridden(const Operator& op) {
  static auto& verdicts = *new ska::flat_hash_map<const Operator*, const Reason*>;
  if (reason_to_stop) return reason_to_stop;
  if (overrides_are_stale) verdicts.clear();
  if (const auto found = verdicts.find(&op); found != verdicts.end()) return found->second;
  const auto ask = [&] {
    overrides_are_stale = false;
    // Without a kernel of ours, there is no telling which other ops the call is made of.
    const bool waits_without_kernel = op.composition || op.random || (op.is_opaque && !op.python);
    const py::object found = planner.attr("overrides").attr("current")();
    // Whatever sets the other flags holds the GIL, and so cannot come in between.
    may_have_overrides = py::len(found) > 0 || overrides_are_stale || reason_to_stop;
    return to_reason(planner.attr("overrides").attr("why_plain")(found, op.name, waits_without_kernel));
  };
  const Reason* const verdict = ask_python(ask);
  return verdicts[&op] = verdict;
}

void forget_overrides() { overrides_are_stale = may_have_overrides = true; }

void stop_recording(const Reason* reason) {
  reason_to_stop = reason;
  may_have_overrides = true;
}

}  // namespace fb
