#include "intercept/handoffs.h"

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/hooks.h"
#include "intercept/block.h"
#include "intercept/dtensor.h"
#include "speculate/speculation.h"
#include "watch/frames.h"

namespace fb {
namespace {

py::handle private_modules;

bool is_called_by_a_private_module() {
  PyObject* const globals = PyEval_GetGlobals();
  PyObject* const name = globals ? PyDict_GetItemString(globals, "__name__") : nullptr;
  return name && PyUnicode_CheckExact(name) && PySet_Contains(private_modules.ptr(), name) == 1;
}

// True for a pipe, a socket or an event counter. Files and the standard streams are output, for which no thread waits.
bool is_channel(PyObject* file) {
  const int descriptor = file ? PyObject_AsFileDescriptor(file) : -1;
  if (descriptor < 0) PyErr_Clear();  // the function itself will raise
  struct stat status;
  if (descriptor <= STDERR_FILENO || fstat(descriptor, &status) != 0) return false;
  return !S_ISREG(status.st_mode) && !S_ISCHR(status.st_mode) && !S_ISDIR(status.st_mode);
}

std::atomic<bool> is_handing_off{false};

// A thread that polls a flag may have been told already, by a write that nothing shows. So while this work runs, the
// ATen calls of Python's other threads wait for it. The profiler's hook is the only one that all threads pass.
void flush_for_other_threads() {
  const auto wait = [](const at::RecordFunction&) {
    const bool may_work_for_the_flush = !PyGILState_GetThisThreadState() || at::in_parallel_region();
    if (!may_work_for_the_flush) wait_for_handoff();
    return std::unique_ptr<at::ObserverContext>();
  };
  const TraceLock lock;
  const at::CallbackHandle hook =
      at::addGlobalCallback(at::RecordFunctionCallback(wait).scopes({at::RecordScope::FUNCTION}));
  is_handing_off = true;
  const auto end = c10::make_scope_exit([&] {
    is_handing_off = false;
    at::removeCallback(hook);
  });
  const py::gil_scoped_release released;
  Trace::get().flush_thread();
}

struct HandoffGuard : Hook {
  Handoff kind;

  bool hands_off(const Call& call) const {
    if (!wants_recording() || Trace::idle() || TraceLock::held() || in_dtensor_handler) return false;
    // A speculation has no watcher while it writes a log or a warning, and those are only output.
    if ((speculation && !frame_watcher) || is_called_by_a_private_module()) return false;
    if (kind != Handoff::Writes && kind != Handoff::Reads) return true;
    return is_channel(PyModule_Check(call.self) ? first_argument(call) : call.self);
  }

  PyObject* enter(const Call& call) const {
    if (!hands_off(call)) return proceed(call);
    const auto hand_off = [] {
      speculation ? speculation->fail(reasons::kHandsOff) : flush_for_other_threads();
      return Py_None;
    };
    if (with_python_errors(hand_off)) return proceed(call);
    if (speculation || kind == Handoff::Waits || kind == Handoff::Reads) return nullptr;
    // The work has failed or was interrupted. A lock is released all the same, or other threads would wait for ever.
    const py::error_scope raised;
    Py_XDECREF(proceed(call));
    return nullptr;
  }
};

using HandoffGuards = Hooks<HandoffGuard, 96>;

}  // namespace

void wait_for_handoff() {
  if (is_handing_off.load(std::memory_order_relaxed) && !TraceLock::held()) const TraceLock lock;
}

void guard_handoffs(py::handle functions, py::frozenset modules_with_private_locks) {
  private_modules = modules_with_private_locks.release();
  for (py::handle entry : functions) {
    const auto [function, kind] = entry.cast<std::pair<py::object, int>>();
    if (HandoffGuard* const guard = HandoffGuards::add(function.ptr())) guard->kind = Handoff(kind);
  }
  HandoffGuards::arm();
}

}  // namespace fb
