#include "eager/guards.h"

#include <torch/csrc/Exceptions.h>

#include "core/python.h"
#include "eager/block.h"
#include "eager/dtensor.h"
#include "eager/plain.h"
#include "eager/trace.h"

namespace fb {
namespace {

// Every calling convention of CPython passes at most five words, in registers.
using Entry = PyObject* (*)(PyObject*, void*, void*, void*, void*);

struct Guard {
  PyMethodDef* definition;
  PyCFunction original;
  GuardKind kind;
};

constexpr size_t kMaxGuards = 192;
std::vector<Guard> guards;
bool exported = false;

// Dynamo makes this call on its way into a compiled function, and again from the same frame on its way out.
// In between, kernels read raw memory and the guards of compiled code look at the dispatch keys.
void cross_compiled_boundary() {
  thread_local std::vector<PyFrameObject*> entered;
  PyFrameObject* const frame = PyEval_GetFrame();
  if (!entered.empty() && entered.back() == frame) {
    wants_recording = true;
    entered.pop_back();
  } else if (wants_recording) {
    settle_everything();
    entered.push_back(frame);
    wants_recording = false;
  }
  restore_record_key();
}

// The tensor of a method, or the first argument of a function.
const at::Tensor* subject(const Guard& guard, PyObject* self, void* arguments, void* count) {
  if (!self || !THPVariable_Check(self)) {
    const int flags = guard.definition->ml_flags;
    PyObject* const given = static_cast<PyObject*>(arguments);
    if (flags & METH_FASTCALL) {
      self = count ? *static_cast<PyObject**>(arguments) : nullptr;
    } else {
      self = flags & METH_VARARGS ? (PyTuple_GET_SIZE(given) ? PyTuple_GET_ITEM(given, 0) : nullptr) : given;
    }
  }
  return self && THPVariable_Check(self) ? &THPVariable_Unpack(self) : nullptr;
}

void prepare(GuardKind kind, const at::Tensor* tensor) {
  if (kind == GuardKind::EntersMode ? in_dtensor_handler : tensor && is_rehearsal_tensor(*tensor)) return;
  if (!tensor || tensor->key_set().has(c10::DispatchKey::Python)) return settle_everything();
  if (Trace::idle() && kind != GuardKind::Export) return;
  const TraceLock lock;
  settle_tensor(*tensor, Access::ReadWrite);
  if (kind == GuardKind::Export && tensor->has_storage()) {
    Trace::get().mark_exported(tensor->storage());
    exported = true;
  }
}

PyObject* enter(size_t index, PyObject* self, void* a, void* b, void* c, void* d) {
  const Guard guard = guards[index];
  const auto original = reinterpret_cast<Entry>(reinterpret_cast<void*>(guard.original));
  if (TraceLock::held()) return original(self, a, b, c, d);
  try {
    if (guard.kind == GuardKind::RestoresKeys) {
      PyObject* const result = original(self, a, b, c, d);
      restore_record_key();
      return result;
    }
    if (guard.kind == GuardKind::CompiledCall) {
      cross_compiled_boundary();
      return original(self, a, b, c, d);
    }
    const bool has_subject = guard.kind == GuardKind::Tensor || guard.kind == GuardKind::Export;
    prepare(guard.kind, has_subject ? subject(guard, self, a, b) : nullptr);
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
  const NotRecording plain;  // it may read what its own ATen calls give
  return original(self, a, b, c, d);
}

template <size_t... kIndex>
constexpr std::array<Entry, kMaxGuards> make_entries(std::index_sequence<kIndex...>) {
  return {[](PyObject* self, void* a, void* b, void* c, void* d) { return enter(kIndex, self, a, b, c, d); }...};
}

constexpr auto kEntries = make_entries(std::make_index_sequence<kMaxGuards>());

}  // namespace

void add_guard(PyObject* function, GuardKind kind) {
  if (PyInstanceMethod_Check(function)) function = PyInstanceMethod_GET_FUNCTION(function);
  const bool method = PyObject_TypeCheck(function, &PyMethodDescr_Type);
  TORCH_CHECK_TYPE(method || PyCFunction_Check(function), "only a native function can be guarded");
  PyMethodDef* const definition = method ? reinterpret_cast<PyMethodDescrObject*>(function)->d_method
                                         : reinterpret_cast<PyCFunctionObject*>(function)->m_ml;
  const auto known = [&](const Guard& guard) { return guard.definition == definition; };
  if (std::any_of(guards.begin(), guards.end(), known)) return;
  TORCH_INTERNAL_ASSERT(guards.size() < kMaxGuards);
  Py_INCREF(function);
  guards.push_back({definition, definition->ml_meth, kind});
}

void arm_guards() {
  for (size_t index = 0; index < guards.size(); ++index) {
    guards[index].definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(kEntries[index]));
  }
}

void disarm_guards() {
  for (const Guard& guard : guards) guard.definition->ml_meth = guard.original;
  if (!std::exchange(exported, false) || TraceLock::held()) return;
  const TraceLock lock;
  Trace::get().forget_exports();
}

}  // namespace fb
