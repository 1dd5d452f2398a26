// Some of torch's Python functions reach memory without the dispatcher. While a block is open, each of them
// first runs the work that it would miss.

#include "core/collector.h"
#include "core/hooks.h"
#include "core/python.h"
#include "intercept/block.h"
#include "intercept/dtensor.h"
#include "intercept/hooked.h"
#include "record/plain.h"
#include "record/sharing.h"
#include "trace/trace.h"

namespace fb {
namespace {

struct EscapeHook : Hook {
  Escape kind;
  PyObject* enter(const Call& call) const;
};

using EscapeHooks = Hooks<EscapeHook, 384>;

// Dynamo makes this call on its way into a compiled function, and again from the same frame on its way out.
// In between, kernels read raw memory and the checks of compiled code look at the dispatch keys.
void cross_compiled_boundary() {
  const PyFrameObject* const frame = PyEval_GetFrame();
  if (!own_blocks || own_blocks->entries.empty()) return;
  if (own_blocks->entries.back().owner == frame) return close_block(frame);
  if (!wants_recording()) return;
  lock_and_flush_all();
  events::left_unfused("", reasons::kCompiledCallee, events::current_site(), /*ops=*/0);
  open_block(frame, /*record=*/false);
}

// The tensor of a method, or the first argument of a function.
PyObject* subject(const EscapeHook& hook, const Call& call) {
  PyObject* const object = call.self && THPVariable_Check(call.self) ? call.self : hook.first_argument(call);
  return object && THPVariable_Check(object) ? object : nullptr;
}

void prepare(Escape kind, const at::Tensor* tensor) {
  if (speculation) speculation->fail(reasons::kReadsRawMemory);
  if (kind == Escape::EntersMode ? in_dtensor_handler : tensor && is_rehearsal_tensor(*tensor)) return;
  if (!tensor || tensor->key_set().has(c10::DispatchKey::Python)) return lock_and_flush_all();
  if (Trace::idle() && kind != Escape::Export) return;
  const TraceLock lock;
  flush_for_access(*tensor, Access::ReadWrite);
  if (has_streams(tensor->device())) Trace::get().flush_streams();
  if (kind == Escape::Export && tensor->has_storage()) mark_address_taken(tensor->storage());
}

PyObject* EscapeHook::enter(const Call& call) const {
  if (TraceLock::held()) return proceed(call);
  try {
    if (kind == Escape::RestoresKeys || kind == Escape::ListsKeys) {
      if (kind == Escape::ListsKeys) c10::impl::tls_set_dispatch_key_included(kRecordKey, false);
      PyObject* const result = proceed(call);
      restore_record_key();
      return result;
    }
    if (kind == Escape::SetsPrecision) {
      if (speculation && !speculation->outer_precision) speculation->outer_precision = current_precision();
      return proceed(call);
    }
    if (kind == Escape::CompiledCall) {
      cross_compiled_boundary();
      return proceed(call);
    }
    if (kind == Escape::Tensor || kind == Escape::Export) {
      PyObject* const object = subject(*this, call);
      prepare(kind, object ? &THPVariable_Unpack(object) : nullptr);
      // A `__torch_function__` may read any other tensor.
      const bool overridden = object && (!THPVariable_CheckExact(object) || at::impl::torch_function_mode_enabled());
      if (overridden && !is_rehearsal_tensor(THPVariable_Unpack(object))) lock_and_flush_all();
    } else {
      prepare(kind, nullptr);
    }
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
  const NotRecording plain;             // the function may read the results of its own ATen calls
  std::optional<CollectorPause> pause;  // a finalizer that ran unrecorded would miss pending work
  if (kind <= Escape::Export && !Trace::idle()) pause.emplace();
  return proceed(call);
}

// Each build of torch has one table for writable tensors, and may have another for read-only ones.
std::vector<DLPackExchangeAPI> original_tables;

// Gives -1, with the error set, if the work that the export needs has failed.
template <class Export>
int export_by_dlpack(void* given, Export make) {
  int status = -1;
  with_python_errors([&] {
    PyObject* const object = static_cast<PyObject*>(given);
    if (!TraceLock::held() && THPVariable_Check(object)) prepare(Escape::Tensor, &THPVariable_Unpack(object));
    const NotRecording plain;
    status = make(object);
    return Py_None;
  });
  return status;
}

template <size_t kTable>
void hook_table(DLPackExchangeAPI& live) {
  original_tables.push_back(live);
  live.managed_tensor_from_py_object_no_sync = [](void* given, DLManagedTensorVersioned** result) {
    return export_by_dlpack(given, [&](PyObject* object) {
      py::object exported = borrowed(object);
      if (THPVariable_Check(object) && is_ordinary(THPVariable_Unpack(object))) {
        // The consumer gets a tensor of its own, whose end tells that it has let go.
        exported = to_python(THPVariable_Unpack(object).detach());
        mark_exported(THPVariable_Unpack(exported.ptr()), /*ends_with_it=*/true);
      }
      return original_tables[kTable].managed_tensor_from_py_object_no_sync(exported.ptr(), result);
    });
  };
  if (!live.dltensor_from_py_object_no_sync) return;
  // What this one gives is valid only until the consumer returns.
  live.dltensor_from_py_object_no_sync = [](void* given, DLTensor* result) {
    return export_by_dlpack(given, [&](PyObject* object) {
      return original_tables[kTable].dltensor_from_py_object_no_sync(object, result);
    });
  };
}

}  // namespace

void add_dlpack_escapes(void* table) {
  auto* const live = static_cast<DLPackExchangeAPI*>(table);
  TORCH_CHECK(live->header.version.major == DLPACK_MAJOR_VERSION && original_tables.size() < 2,
              "unknown DLPack tables");
  original_tables.empty() ? hook_table<0>(*live) : hook_table<1>(*live);
}

void add_escape(PyObject* function, Escape kind) {
  if (EscapeHook* const hook = EscapeHooks::add(function)) hook->kind = kind;
}

void arm_escapes() {
  EscapeHooks::arm();
  arm_fast_paths();
}

void disarm_escapes() {
  EscapeHooks::disarm();
  disarm_fast_paths();
  forget_taken_addresses();
}

}  // namespace fb
