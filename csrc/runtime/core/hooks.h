// Swaps the C pointers of Python's native functions, which also covers references that were taken earlier.
#pragma once

#include <Python.h>
#include <torch/csrc/Exceptions.h>

#include <array>
#include <vector>

#include "core/python.h"

namespace fb {

// Every calling convention of CPython passes at most five words, in registers.
struct Call {
  using Entry = PyObject* (*)(PyObject*, void*, void*, void*, void*);

  PyObject* self;
  void *a, *b, *c, *d;
};

struct Hook {
  PyMethodDef* definition;
  PyCFunction original;

  PyObject* proceed(const Call& call) const {
    return reinterpret_cast<Call::Entry>(reinterpret_cast<void*>(original))(call.self, call.a, call.b, call.c, call.d);
  }
};

// No C++ exception may pass into the interpreter. Gives null, with the error set, in place of one.
template <class Work>
PyObject* with_python_errors(Work work) {
  try {
    return work();
  } catch (py::error_already_set& error) {
    return error.restore(), nullptr;
  } catch (const std::exception&) {
    return torch::translate_exception_to_python(std::current_exception()), nullptr;
  }
}

inline PyMethodDef* definition_of(PyObject* function) {
  if (PyInstanceMethod_Check(function)) function = PyInstanceMethod_GET_FUNCTION(function);
  if (PyObject_TypeCheck(function, &PyMethodDescr_Type))
    return reinterpret_cast<PyMethodDescrObject*>(function)->d_method;
  // Cython's functions begin with the same fields.
  const bool cython = std::string_view(Py_TYPE(function)->tp_name).ends_with("cython_function_or_method");
  TORCH_CHECK_TYPE(cython || PyCFunction_Check(function), "only a native function can be guarded");
  return reinterpret_cast<PyCFunctionObject*>(function)->m_ml;
}

// While armed, a hooked function calls `Kind::enter` on its hook. All of this needs the GIL.
template <class Kind, size_t kCapacity>
class Hooks {
 public:
  // Gives null if the function has a hook already.
  static Kind* add(PyObject* function) {
    PyMethodDef* const definition = definition_of(function);
    if (std::ranges::any_of(hooks_, [&](const Kind& hook) { return hook.definition == definition; })) return nullptr;
    TORCH_INTERNAL_ASSERT(hooks_.size() < kCapacity);
    hooks_.reserve(kCapacity);
    Py_INCREF(function);
    return &hooks_.emplace_back(Kind{{definition, definition->ml_meth}});
  }

  static void arm() {
    static constexpr auto kEntries = entries(std::make_index_sequence<kCapacity>());
    for (size_t at = 0; at < hooks_.size(); ++at) {
      hooks_[at].definition->ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(kEntries[at]));
    }
  }

  static void disarm() {
    for (const Kind& hook : hooks_) hook.definition->ml_meth = hook.original;
  }

 private:
  C10_NOINLINE static PyObject* enter(PyObject* self, void* a, void* b, void* c, void* d, size_t index) {
    return hooks_[index].enter({self, a, b, c, d});
  }

  template <size_t... kIndex>
  static constexpr std::array<Call::Entry, kCapacity> entries(std::index_sequence<kIndex...>) {
    return {[](PyObject* self, void* a, void* b, void* c, void* d) { return enter(self, a, b, c, d, kIndex); }...};
  }

  static inline std::vector<Kind>& hooks_ = *new std::vector<Kind>;
};

}  // namespace fb
