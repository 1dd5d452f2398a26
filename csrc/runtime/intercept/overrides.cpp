#include "intercept/overrides.h"

#include "core/planner.h"

namespace fb {
namespace {

// The dispatcher tells nobody of a new kernel, but counts each operator's. An explicit instantiation may name a private
// member.
size_t registrations_of(const c10::OperatorHandle& handle);

template <auto kField>
struct HandleFields {
  friend size_t registrations_of(const c10::OperatorHandle& handle) { return (handle.*kField)->def_and_impl_count; }
};
template struct HandleFields<&c10::OperatorHandle::operatorDef_>;

std::vector<c10::OperatorHandle> aten_operators() {
  std::vector<c10::OperatorHandle> handles;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto found = name.name.starts_with("aten::") ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt;
    if (found) handles.push_back(*found);
  }
  return handles;
}

std::atomic<bool> needs_recount{true};
std::atomic<const Reason*> reason_to_stop{nullptr};

}  // namespace

size_t registration_changes() {
  static std::atomic<size_t> changes{0};
  static std::atomic<Word> last_counts{0};
  if (!needs_recount.exchange(false)) return changes;
  static const auto& operators = *new std::vector(aten_operators());
  Word counts = 0;
  for (const c10::OperatorHandle& handle : operators) counts = counts * 31 + registrations_of(handle);
  return changes += last_counts.exchange(counts) != counts;
}

const Reason* why_overridden(const Operator& op) {
  static auto& verdicts = *new ska::flat_hash_map<const Operator*, const Reason*>;
  static size_t known_changes = 0;
  static bool has_overrides = false;
  if (reason_to_stop) return reason_to_stop;
  if (const size_t changes = registration_changes(); changes != known_changes) {
    has_overrides = ask_python([] { return py::len(planner.attr("overrides").attr("current")()) > 0; });
    known_changes = changes;
    verdicts.clear();
  }
  if (!has_overrides) {
    may_have_overrides = false;
    if (reason_to_stop || registration_changes() != known_changes) may_have_overrides = true;  // by another thread
    return nullptr;
  }
  if (const auto found = verdicts.find(&op); found != verdicts.end()) return found->second;
  // Without a kernel of ours, there is no telling which other ops the call is made of.
  const bool may_call_any = op.composition || op.random || (op.is_opaque && !op.python);
  const Reason* const verdict =
      ask_python([&] { return to_reason(planner.attr("overrides").attr("why_plain")(op.name, may_call_any)); });
  return verdicts[&op] = verdict;
}

void expect_registrations() {
  if (needs_recount.load(std::memory_order_relaxed)) return;
  needs_recount = true;
  may_have_overrides = true;
}

void stop_recording(const Reason* reason) {
  reason_to_stop = reason;
  may_have_overrides = true;
}

}  // namespace fb
