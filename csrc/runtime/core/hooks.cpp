#include "core/hooks.h"

namespace fb {
namespace {

ska::flat_hash_map<void*, void*>& original_behind = *new ska::flat_hash_map<void*, void*>;
hashfunc python_hash = nullptr;

// Python hashes a native function by its C pointer. A table with such keys, as `__torch_function__` often has, must
// still find one that is hooked.
Py_hash_t hash_as_unhooked(PyObject* given) {
  PyCFunctionObject function = *reinterpret_cast<PyCFunctionObject*>(given);
  PyMethodDef definition = *function.m_ml;
  void* code = reinterpret_cast<void*>(definition.ml_meth);
  while (original_behind.count(code)) code = original_behind.at(code);
  definition.ml_meth = reinterpret_cast<PyCFunction>(code);
  function.m_ml = &definition;
  return python_hash(reinterpret_cast<PyObject*>(&function));
}

}  // namespace

void note_thunk(void* thunk, void* original) {
  original_behind.emplace(thunk, original);
  if (python_hash) return;
  python_hash = PyCFunction_Type.tp_hash;
  PyCFunction_Type.tp_hash = PyCMethod_Type.tp_hash = hash_as_unhooked;
}

}  // namespace fb
