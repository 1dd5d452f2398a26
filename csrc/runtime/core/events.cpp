#include "core/events.h"

#include <pybind11/pybind11.h>

#include <map>
#include <mutex>
#include <string_view>
#include <tuple>
#include <unordered_map>

#include "core/collector.h"

namespace fb::events {
namespace {

std::mutex mutex;
std::map<std::tuple<unsigned long, int, const char*, const char*, void*, int>, Tally> tallies;

void add(const Tally& event) {
  const std::lock_guard lock(mutex);
  const auto key = std::tuple(event.thread, event.kernel, event.op, event.reason, event.site.code, event.site.line);
  if (const auto [found, fresh] = tallies.try_emplace(key, event); !fresh) {
    found->second.calls += event.calls;
    found->second.tensors += event.tensors;
    found->second.ops += event.ops;
  }
}

// True for the Python halves of tensor methods and functions, which are no place to send a user.
bool is_torch_wrapper(PyCodeObject* code) {
  static std::unordered_map<PyCodeObject*, bool> known;  // guarded by the GIL
  const auto [entry, fresh] = known.try_emplace(code, false);
  if (fresh) {
    Py_INCREF(code);
    // Nothing here may run Python, or signal handlers as `str` does: the trace may be locked.
    const std::string file = pybind11::reinterpret_steal<pybind11::bytes>(PyUnicode_EncodeFSDefault(code->co_filename));
    for (const char* name : {"torch/_tensor.py", "torch/functional.py", "torch/_ops.py", "torch/nn/functional.py",
                             "mapping/trials.py", "optimizers/views.py"}) {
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
  if (listening) add({PyThread_get_thread_ident(), kernel, "", "", {}, launches, tensors, ops});
}

void left_unfused(const char* op, const char* reason, Site site, int64_t ops) {
  if (listening) add({PyThread_get_thread_ident(), -1, op, reason, site, 1, 0, ops});
}

std::vector<Tally> drain() {
  const std::lock_guard lock(mutex);
  std::vector<Tally> result;
  for (const auto& entry : tallies) result.push_back(entry.second);
  tallies.clear();
  return result;
}

}  // namespace fb::events
