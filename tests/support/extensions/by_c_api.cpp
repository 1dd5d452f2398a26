#include "scale.h"

namespace {

PyObject* scale(PyObject*, PyObject* tensor) {
  scale_in_place(tensor);
  Py_RETURN_NONE;
}

PyObject* scale_first(PyObject* self, PyObject* const* given, Py_ssize_t) { return scale(self, given[0]); }
PyObject* call(PyObject* self, PyObject* given, PyObject*) { return scale(self, PyTuple_GET_ITEM(given, 0)); }

int set(PyObject*, PyObject* tensor, void*) {
  scale_in_place(tensor);
  return 0;
}

int initialise(PyObject* self, PyObject* given, PyObject*) {
  return PyTuple_GET_SIZE(given) ? set(self, PyTuple_GET_ITEM(given, 0), nullptr) : 0;
}

// The loader makes this table read-only.
constexpr PyMethodDef kFunctions[] = {{"scale", scale, METH_O}, {}};
PyMethodDef methods[] = {{"scale", reinterpret_cast<PyCFunction>(scale_first), METH_FASTCALL},
                         {"scale_given", scale, METH_O | METH_CLASS},
                         {}};
PyGetSetDef properties[] = {{"scaled", nullptr, set}, {}};
PyNumberMethods operators = {.nb_matrix_multiply = scale};
PyTypeObject scaler = {.ob_base = PyVarObject_HEAD_INIT(nullptr, 0).tp_name = "by_c_api.Scaler",
                       .tp_basicsize = sizeof(PyObject),
                       .tp_as_number = &operators,
                       .tp_call = call,
                       .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                       .tp_methods = methods,
                       .tp_getset = properties,
                       .tp_init = initialise,
                       .tp_new = PyType_GenericNew};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "by_c_api", nullptr, -1, const_cast<PyMethodDef*>(kFunctions)};

}  // namespace

PyMODINIT_FUNC PyInit_by_c_api() {
  PyObject* const module = PyModule_Create(&definition);
  return PyModule_AddType(module, &scaler) == 0 ? module : nullptr;
}
