// Swaps the C pointers of Python's native functions, which also covers references that were taken earlier.
#pragma once

#include "core/python.h"

namespace fb {

// Every calling convention of CPython passes at most five words, in registers.
struct Call {
  using Entry = PyObject* (*)(PyObject*, void*, void*, void*, void*);

  PyObject* self;
  void *a, *b, *c, *d;

  PyObject* make(Entry function) const { return function(self, a, b, c, d); }
};

struct Hook {
  PyMethodDef* definition;
  PyCFunction original;

  PyObject* proceed(const Call& call) const {
    return call.make(reinterpret_cast<Call::Entry>(reinterpret_cast<void*>(original)));
  }

  // Null if none is given by position.
  PyObject* first_argument(const Call& call) const {
    PyObject* const given = static_cast<PyObject*>(call.a);
    if (definition->ml_flags & METH_FASTCALL) return call.b ? *static_cast<PyObject**>(call.a) : nullptr;
    if (definition->ml_flags & METH_VARARGS) return PyTuple_GET_SIZE(given) ? PyTuple_GET_ITEM(given, 0) : nullptr;
    return given;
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

// Null for anything but a native function or method.
inline PyMethodDef* find_definition(PyObject* function) {
  if (PyInstanceMethod_Check(function)) function = PyInstanceMethod_GET_FUNCTION(function);
  if (Py_IS_TYPE(function, &PyMethodDescr_Type) || Py_IS_TYPE(function, &PyClassMethodDescr_Type))
    return reinterpret_cast<PyMethodDescrObject*>(function)->d_method;
  // Cython's functions begin with the same fields.
  const std::string_view type = Py_TYPE(function)->tp_name;
  const bool cython = type.ends_with("cython_function_or_method") || type.ends_with("fused_cython_function");
  return cython || PyCFunction_Check(function) ? reinterpret_cast<PyCFunctionObject*>(function)->m_ml : nullptr;
}

inline PyMethodDef* definition_of(PyObject* function) {
  PyMethodDef* const definition = find_definition(function);
  TORCH_CHECK_TYPE(definition, "only a native function can be hooked");
  return definition;
}

// Keeps the hash of a function whose C pointer is swapped.
void note_thunk(void* thunk, void* original);

// A C function has no data of its own. So this has a fixed number of them, and each calls `enter` on one `Kind`,
// which stands in for its `original`.
template <class Kind, size_t kCapacity>
class Thunks {
 public:
  static bool are_used_up() { return targets_.size() == kCapacity; }

  static Call::Entry add(Kind target) {
    TORCH_INTERNAL_ASSERT(!are_used_up());
    targets_.reserve(kCapacity);
    const Call::Entry thunk = thunk_at(targets_.size());
    note_thunk(reinterpret_cast<void*>(thunk), reinterpret_cast<void*>(target.original));
    targets_.push_back(std::move(target));
    return thunk;
  }

 protected:
  static Call::Entry thunk_at(size_t index) {
    static constexpr auto kThunks = all_thunks(std::make_index_sequence<kCapacity>());
    return kThunks[index];
  }

  static inline std::vector<Kind>& targets_ = *new std::vector<Kind>;

 private:
  C10_NOINLINE static PyObject* enter(PyObject* self, void* a, void* b, void* c, void* d, size_t index) {
    return targets_[index].enter({self, a, b, c, d});
  }

  template <size_t kIndex>
  static PyObject* thunk(PyObject* self, void* a, void* b, void* c, void* d) {
    return enter(self, a, b, c, d, kIndex);
  }

  template <size_t... kIndex>
  static constexpr std::array<Call::Entry, kCapacity> all_thunks(std::index_sequence<kIndex...>) {
    return {thunk<kIndex>...};
  }
};

// While armed, a hooked function calls `Kind::enter` on its hook. All of this needs the GIL.
template <class Kind, size_t kCapacity>
class Hooks : Thunks<Kind, kCapacity> {
  using Base = Thunks<Kind, kCapacity>;

 public:
  // Gives null if the function has a hook already.
  static Kind* add(PyObject* function) {
    PyMethodDef* const definition = definition_of(function);
    if (std::ranges::count(Base::targets_, definition, &Hook::definition)) return nullptr;
    Base::add(Kind{{definition, definition->ml_meth}});
    Py_INCREF(function);
    return &Base::targets_.back();
  }

  static void arm() {
    for (size_t at = 0; at < Base::targets_.size(); ++at)
      Base::targets_[at].definition->ml_meth =
          reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(Base::thunk_at(at)));
  }

  static void disarm() {
    for (const Kind& hook : Base::targets_) hook.definition->ml_meth = hook.original;
  }
};

}  // namespace fb
