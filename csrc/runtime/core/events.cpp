#include "core/events.h"

#include <pybind11/pybind11.h>

#include <chrono>
#include <map>
#include <mutex>
#include <string_view>
#include <tuple>
#include <unordered_map>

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

// True for this package and the Python halves of tensor methods and functions, which are no place to send a user.
bool is_torch_wrapper(PyCodeObject* code) {
  static std::unordered_map<PyCodeObject*, bool> known;  // guarded by the GIL
  const auto [entry, fresh] = known.try_emplace(code, false);
  if (fresh) {
    Py_INCREF(code);
    // Nothing here may run Python, or signal handlers as `str` does: the trace may be locked.
    const std::string file = pybind11::reinterpret_steal<pybind11::bytes>(PyUnicode_EncodeFSDefault(code->co_filename));
    for (const char* name :
         {"torch/_tensor.py", "torch/_tensor_str.py", "torch/functional.py", "torch/_ops.py", "torch/nn/functional.py",
          "torch/serialization.py", "torch/optim/optimizer.py", "foreach_backend/frontends/speculation.py",
          "foreach_backend/frontends/numbers.py", "foreach_backend/frontends/optimizer/proxies.py",
          "foreach_backend/frontends/optimizer/step.py", "foreach_backend/frontends/eager/block.py"}) {
      entry->second |= file.ends_with(name);
    }
  }
  return entry->second;
}

}  // namespace

Site find_site() {
  const pybind11::gil_scoped_acquire gil;
  const CollectorPause pause;
  for (PyFrameObject* frame = PyEval_GetFrame(); frame;) {
    PyCodeObject* const code = PyFrame_GetCode(frame);
    Py_DECREF(code);
    if (!is_torch_wrapper(code)) return {code, PyFrame_GetLineNumber(frame)};
    frame = PyFrame_GetBack(frame);
    Py_XDECREF(frame);  // the call stack keeps it
  }
  return {};
}

void launched(int kernel, int64_t launches, int64_t tensors, int64_t ops) {
  if (listening) add({.kind = "launch", .kernel = kernel, .calls = launches, .tensors = tensors, .ops = ops});
}

void left_unfused(const char* op, const Reason* reason, Site site, int64_t ops, int64_t bytes, Site cause) {
  if (listening)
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
