// A program without a race tells another thread when that may touch a tensor: by a lock, a queue or a pipe, or by
// starting it or waiting for it. At each such call the thread's pending work runs first, and a speculation is dropped.

#include "core/hooks.h"
#include "intercept/block.h"
#include "intercept/dtensor.h"
#include "intercept/hooked.h"
#include "record/plain.h"
#include "trace/speculation.h"
#include "watch/frames.h"

namespace fb {
namespace {

py::handle is_private;

// True for a pipe, a socket or an event counter. Files and the standard streams are output, for which no thread waits.
bool is_channel(PyObject* file) {
  const int descriptor = file ? PyObject_AsFileDescriptor(file) : -1;
  if (descriptor < 0) PyErr_Clear();  // the function itself will raise
  struct stat status;
  if (descriptor <= STDERR_FILENO || fstat(descriptor, &status) != 0) return false;
  return !S_ISREG(status.st_mode) && !S_ISCHR(status.st_mode) && !S_ISDIR(status.st_mode);
}

using Storages = ska::flat_hash_set<const c10::StorageImpl*>;

// While a handoff runs pending work, these are the storages of that work. The lock is held only to copy the pointer.
std::shared_ptr<const Storages> handed_off;
std::mutex& handed_off_mutex = *new std::mutex;
std::atomic<bool> is_handing_off{false};

std::shared_ptr<const Storages> storages_being_handed_off() {
  const std::lock_guard lock(handed_off_mutex);
  return handed_off;
}

void set_handed_off(std::shared_ptr<const Storages> storages) {
  const std::lock_guard lock(handed_off_mutex);
  is_handing_off = storages != nullptr;
  handed_off = std::move(storages);
}

// A thread with other tensors must not wait: it may hold a lock that a build needs, such as a log's.
std::unique_ptr<at::ObserverContext> wait_if_operands_are_pending(const at::RecordFunction& call) {
  const bool may_work_for_the_flush = TraceLock::held() || !PyGILState_GetThisThreadState() || at::in_parallel_region();
  const auto storages = may_work_for_the_flush ? nullptr : storages_being_handed_off();
  if (!storages) return nullptr;
  for_each_tensor(c10::ArrayRef<c10::IValue>(call.inputs().data(), call.inputs().size()),
                  [&](const at::Tensor& tensor) {
                    if (tensor.has_storage() && storages->count(tensor.storage().unsafeGetStorageImpl()))
                      wait_for_handoff();
                  });
  return nullptr;
}

// A thread that polls a flag may have been told already, by a write that nothing shows. So while this work runs, other
// threads' calls on its tensors wait for it. The profiler's hook is the only one that all threads pass.
void flush_for_other_threads() {
  const TraceLock lock;
  Trace& trace = Trace::get();
  const auto storages = std::make_shared<Storages>();
  for (const Buffer& buffer : trace.buffers)
    trace.for_each_storage(buffer, [&](const c10::Storage& held) { storages->insert(held.unsafeGetStorageImpl()); });
  set_handed_off(storages);
  const at::CallbackHandle hook = at::addGlobalCallback(
      at::RecordFunctionCallback(wait_if_operands_are_pending).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  const auto end = c10::make_scope_exit([&] {
    at::removeCallback(hook);
    set_handed_off(nullptr);
  });
  const py::gil_scoped_release released;
  trace.flush_thread();
}

struct HandoffHook : Hook {
  Handoff kind;

  bool may_hand_off(const Call& call) const {
    if (!wants_recording() || Trace::idle() || TraceLock::held() || in_dtensor_handler) return false;
    // A speculation has no watcher while it writes a log or a warning, and those are only output.
    if (speculation && !frame_watcher) return false;
    if (kind != Handoff::Writes && kind != Handoff::Reads) return true;
    return is_channel(PyModule_Check(call.self) ? first_argument(call) : call.self);
  }

  PyObject* enter(const Call& call) const {
    if (!may_hand_off(call)) return proceed(call);
    const auto hand_off = [&] {
      if (is_private(py::handle(call.self ? call.self : Py_None)).cast<bool>()) return Py_None;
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

using HandoffHooks = Hooks<HandoffHook, 128>;

}  // namespace

void wait_for_handoff() {
  if (is_handing_off.load(std::memory_order_relaxed) && !TraceLock::held()) const TraceLock lock;
}

void hook_handoffs(py::handle functions, py::object exempts) {
  is_private = exempts.release();
  for (py::handle entry : functions) {
    const auto [function, kind] = entry.cast<std::pair<py::object, int>>();
    if (HandoffHook* const hook = HandoffHooks::add(function.ptr())) hook->kind = Handoff(kind);
  }
  HandoffHooks::arm();
}

}  // namespace fb
