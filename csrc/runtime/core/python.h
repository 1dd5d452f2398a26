// Conversions between Python objects and the runtime's types.
#pragma once

#include "core/events.h"
#include "core/geometry.h"
#include "core/number.h"
#include "core/reasons.h"

namespace fb {

namespace py = pybind11;

inline c10::ScalarType to_dtype(py::handle dtype) {
  TORCH_CHECK_TYPE(THPDtype_Check(dtype.ptr()), "expected a dtype");
  return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
}

inline c10::Device to_device(py::handle device) {
  TORCH_CHECK_TYPE(THPDevice_Check(device.ptr()), "expected a device");
  return reinterpret_cast<THPDevice*>(device.ptr())->device;
}

inline py::object to_python(c10::Device device) { return py::reinterpret_steal<py::object>(THPDevice_New(device)); }

inline py::object owned(PyObject* made) {
  if (!made) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

inline py::object borrowed(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

inline py::object to_python(c10::ScalarType dtype) {
  return borrowed(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
}

inline py::object to_python(at::Tensor&& tensor) { return owned(THPVariable_Wrap(std::move(tensor))); }

// The arguments of `Line.at` in foreach_backend/diagnostics/lines.py.
inline py::tuple to_python(events::Site site) {
  return py::make_tuple(borrowed(site.code ? static_cast<PyObject*>(site.code) : Py_None), site.line, site.offset,
                        site.is_in_optimizer);
}

inline py::object to_python(const Reason* reason) {
  return reason ? py::object(py::make_tuple(reason->text, reason->remedy)) : py::none();
}

// For a wrapped number. Torch's parser puts a symbolic one on the Python object, and anything into the tensor.
// Python dispatch, as for a DTensor, gives an object to a real number too.
inline PyObject* symbol_in(const at::TensorBase& number) {
  PyObject* const object = number.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  if (!object) return nullptr;
  const py::gil_scoped_acquire gil;
  PyObject** const attributes = _PyObject_GetDictPtr(object);
  return attributes && *attributes ? PyDict_GetItemString(*attributes, "_wrapped_number") : nullptr;
}

inline const Reason* to_reason(py::handle reason) {
  if (reason.is_none()) return nullptr;
  const auto [text, remedy] = reason.cast<std::pair<std::string, std::string>>();
  return keep_reason(text, remedy);
}

inline int to_int(py::handle value) { return value.cast<int>(); }

// Gives -1 for None.
inline int to_position(py::handle value) { return value.is_none() ? -1 : to_int(value); }

template <class Convert>
auto to_vector(py::handle items, Convert convert) {
  std::vector<decltype(convert(items))> result;
  for (py::handle item : items) result.push_back(convert(item));
  return result;
}

inline Slot to_slot(py::handle slot) {
  const auto [position, part, low, high, floating] = slot.cast<std::tuple<int, int, double, double, bool>>();
  return {position, Part(part), low, high, floating};
}

inline StrideInput to_stride_input(py::handle input) {
  const auto [position, converted] = input.cast<std::pair<int, bool>>();
  return {position, converted};
}

// For a real or a whole one.
inline py::object to_python(const Number& number) {
  return owned(number.type == c10::kDouble ? PyFloat_FromDouble(number.real) : PyLong_FromLongLong(number.integer));
}

inline Number to_number(PyObject* value) {
  if (PyFloat_Check(value)) return Number::of_real(PyFloat_AS_DOUBLE(value));
  if (PyComplex_Check(value))
    return {c10::kComplexDouble, 0, PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value)};
  const int64_t integer = PyLong_AsLongLong(value);
  if (integer == -1 && PyErr_Occurred()) throw py::error_already_set();
  return Number::of_integer(integer);
}

}  // namespace fb
