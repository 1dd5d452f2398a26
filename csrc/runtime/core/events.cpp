#include "core/events.h"

#include "core/collector.h"

namespace fb::events {
namespace {

std::mutex mutex;
std::map<std::tuple<const char*, unsigned long, int, const char*, const Reason*, Site, Site>, Tally> tallies;

void add(Tally event) {
  event.thread = PyThread_get_thread_ident();
  const std::lock_guard lock(mutex);
  const auto key = std::tuple(event.kind, event.thread, event.kernel, event.op, event.reason, event.site, event.cause);
  if (const auto [found, fresh] = tallies.try_emplace(key, event); !fresh) {
    found->second.calls += event.calls;
    found->second.tensors += event.tensors;
    found->second.ops += event.ops;
    found->second.bytes += event.bytes;
    found->second.nanoseconds += event.nanoseconds;
  }
}

thread_local int64_t inner_time = 0;  // of the stopwatches that have ended

int64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

enum class Origin { kUser, kLibrary, kOptimizers, kPrinting };

// Protected by the GIL.
std::vector<std::string> library_prefixes;
std::string optimizer_folder;

Origin origin_of(PyCodeObject* code) {
  static std::unordered_map<PyCodeObject*, Origin> known;
  const auto [entry, fresh] = known.try_emplace(code, Origin::kUser);
  if (!fresh) return entry->second;
  Py_INCREF(code);
  // Nothing here may run Python, or signal handlers as `str` does: the trace may be locked.
  const std::string file = pybind11::reinterpret_steal<pybind11::bytes>(PyUnicode_EncodeFSDefault(code->co_filename));
  if (std::ranges::none_of(library_prefixes, [&](const std::string& x) { return file.starts_with(x); }))
    return Origin::kUser;
  if (file.ends_with("/_tensor_str.py")) return entry->second = Origin::kPrinting;
  // optimizer.py only wraps the steps, the user's too.
  const bool steps = file.starts_with(optimizer_folder) && !file.ends_with("/optimizer.py");
  return entry->second = steps ? Origin::kOptimizers : Origin::kLibrary;
}

int offset_in(PyFrameObject* frame) {
#if PY_MINOR_VERSION == 10
  return 2 * frame->f_lasti;
#else
  return PyFrame_GetLasti(frame);
#endif
}

}  // namespace

void set_library_folders(std::vector<std::string> prefixes, std::string optimizers) {
  library_prefixes = std::move(prefixes);
  optimizer_folder = std::move(optimizers);
}

Site find_site() {
  const pybind11::gil_scoped_acquire gil;
  const CollectorPause pause;
  bool is_in_optimizer = false, is_printing = false;
  for (PyFrameObject* frame = PyEval_GetFrame(); frame;) {
    PyCodeObject* const code = PyFrame_GetCode(frame);
    Py_DECREF(code);
    const Origin origin = origin_of(code);
    if (origin == Origin::kUser)
      return {code, PyFrame_GetLineNumber(frame), offset_in(frame), is_in_optimizer, is_printing};
    is_in_optimizer |= origin == Origin::kOptimizers;
    is_printing |= origin == Origin::kPrinting;
    frame = PyFrame_GetBack(frame);
    Py_XDECREF(frame);  // the call stack keeps it
  }
  return {};
}

void launched(int kernel, int64_t launches, int64_t tensors, int64_t ops) {
  if (listening) add({.kind = "launch", .kernel = kernel, .calls = launches, .tensors = tensors, .ops = ops});
}

void left_unfused(const char* op, const Reason* reason, Site site, int64_t ops, int64_t bytes, Site cause) {
  if (listening && !site.is_printing)
    add({.kind = "unfused", .op = op, .reason = reason, .site = site, .cause = cause, .ops = ops, .bytes = bytes});
}

void ran_early(Site cause, int64_t ops, int64_t bytes) {
  if (listening) add({.kind = "early", .cause = cause, .ops = ops, .bytes = bytes});
}

int64_t Stopwatch::begin() {
  inner_before_ = inner_time;
  return now();
}

void Stopwatch::end() {
  const int64_t whole = now() - start_, own = whole - (inner_time - inner_before_);
  inner_time = inner_before_ + whole;
  if (counts_) add({.kind = "recording", .nanoseconds = own});
}

std::vector<Tally> drain() {
  const std::lock_guard lock(mutex);
  std::vector<Tally> result;
  for (const auto& entry : tallies) result.push_back(entry.second);
  tallies.clear();
  return result;
}

}  // namespace fb::events
