// The parts of a DTensor: its local tensor, and a spec that says how that is a part of the whole. Needs the GIL.
#pragma once

#include "core/python.h"

namespace fb {

// Null until the program has imported it.
inline PyTypeObject* dtensor_type = nullptr;

inline bool is_dtensor(PyObject* object) { return Py_TYPE(object) == dtensor_type; }
inline bool is_tensor_or_dtensor(PyObject* object) { return THPVariable_CheckExact(object) || is_dtensor(object); }

// These two give borrowed references.
PyObject* local_of(PyObject* dtensor);
PyObject* spec_of(PyObject* dtensor);
void set_spec(PyObject* dtensor, py::handle spec);

// The local tensor of a DTensor, or any other tensor itself.
inline const at::Tensor& local_tensor(PyObject* object) {
  return THPVariable_Unpack(is_dtensor(object) ? local_of(object) : object);
}

// Gives a word that is equal only for specs with one mesh, and equal placements and sizes. Throws a Refusal for an
// unknown placement.
Word name_of_spec(PyObject* spec);

py::object make_dtensor(py::handle local, py::handle spec, bool requires_grad, bool is_inference);

// See foreach_backend/compat/distributed.py.
void prepare_dtensors(py::object type, py::object name_of_field);

// The size of a tensor on a device with streams, and otherwise 0. For a DTensor it is the same on all ranks.
size_t bytes_on_a_rank(py::handle tensor);

}  // namespace fb
