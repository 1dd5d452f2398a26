// Tells atoms from containers, describes both for the key of a class, and copies containers.
#include "speculate/rows/containers.h"

#include "watch/facts.h"

namespace fb {
namespace {

PyTypeObject* imported_type(const char* module, const char* name) {
  return reinterpret_cast<PyTypeObject*>(py::object(py::module_::import(module).attr(name)).release().ptr());
}

// These are found before any row is read. An import may give up the GIL, which the initialiser of a static must not.
struct {
  PyTypeObject *deque, *default_dict, *enumeration;
  PyObject* count_weak_references;
} library_types;

bool is_numpy_scalar(PyTypeObject* type) {
  for (PyTypeObject* base = type; base; base = base->tp_base) {
    if (std::strcmp(base->tp_name, "numpy.number") == 0) return !(type->tp_flags & Py_TPFLAGS_HEAPTYPE);
  }
  return std::string_view(type->tp_name).starts_with("numpy.bool");
}

}  // namespace

void find_library_types() {
  library_types = {imported_type("collections", "deque"), imported_type("collections", "defaultdict"),
                   imported_type("enum", "Enum"),
                   py::object(py::module_::import("weakref").attr("getweakrefcount")).release().ptr()};
}

bool has_weak_references(py::handle object) {
  return PyObject_IsTrue(owned(PyObject_CallOneArg(library_types.count_weak_references, object.ptr())).ptr());
}

bool Atoms::describe_other(PyObject* value, Words& words) {
  PyTypeObject* const type = Py_TYPE(value);
  const auto add = [&](auto... more) {
    words.append({word_of(type), Word(more)...});
    return true;
  };
  if (type == &PyFloat_Type) return add(std::bit_cast<Word>(PyFloat_AS_DOUBLE(value)));
  if (type == &PyLong_Type) {
    int overflow = 0;
    const long long integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    if (!overflow) return add(0, integer);
  }
  if (value == Py_None || value == Py_Ellipsis || PyBool_Check(value)) return add(word_of(value));
  if (PyDict_Check(value) || PyList_Check(value)) return false;
  if (type == &PyLong_Type || type == &PyUnicode_Type || type == &PyBytes_Type || THPDevice_Check(value) ||
      type == &THPSizeType) {
    PyObject* const first = PyDict_SetDefault(first_equal_.ptr(), value, value);
    if (!first) throw py::error_already_set();
    return add(1, word_of(first));
  }
  if (type == &PyComplex_Type) {
    return add(std::bit_cast<Word>(PyComplex_RealAsDouble(value)), std::bit_cast<Word>(PyComplex_ImagAsDouble(value)));
  }
  if (THPDtype_Check(value) || THPLayout_Check(value) || THPMemoryFormat_Check(value)) return add(word_of(value));
  if (PyType_Check(value) || PyObject_TypeCheck(value, library_types.enumeration)) {
    shared.insert(value);
    return add(word_of(value));
  }
  if (PyFunction_Check(value) || PyCFunction_Check(value)) {
    if (admits_new_functions) shared.insert(value);
    return shared.count(value) && add(word_of(value));
  }
  if (!is_numpy_scalar(type)) return false;
  const py::buffer_info bytes = py::reinterpret_borrow<py::buffer>(value).request();
  std::array<Word, 4> bits = {};
  std::memcpy(bits.data(), bytes.ptr, std::min<size_t>(bytes.itemsize, sizeof(bits)));
  return add(bits[0], bits[1], bits[2], bits[3]);
}

void Atoms::note_behaviour(PyObject* container, Container kind) {
  if (kind == Container::Object || (kind == Container::Tuple && !PyTuple_CheckExact(container)))
    shared.insert(reinterpret_cast<PyObject*>(Py_TYPE(container)));
  if (Py_TYPE(container) == library_types.default_dict)
    shared.insert(py::handle(container).attr("default_factory").ptr());
}

Container container_kind(PyObject* value) {
  PyTypeObject* const type = Py_TYPE(value);
  if (type == &PyDict_Type || type == &PyODict_Type || type == library_types.default_dict) return Container::Dict;
  if (type == &PyList_Type) return Container::List;
  if (type == library_types.deque) return Container::Deque;
  const bool named = type->tp_base == &PyTuple_Type && type->tp_dictoffset == 0 &&
                     type->tp_flags & Py_TPFLAGS_HEAPTYPE && PyObject_HasAttrString(value, "_fields");
  if (type == &PyTuple_Type || named) return Container::Tuple;
  // An object cannot be copied if a finalizer would run for the copy, or if another object shares its `__dict__`.
  const bool is_plain = facts_of_type(type)->is_plain && !type->tp_finalize && Py_REFCNT(namespace_of(value)) == 1 &&
                        PyDict_CheckExact(namespace_of(value));
  return is_plain ? Container::Object : Container::None;
}

void describe_container(PyObject* container, Container kind, Words& words) {
  PyObject* const items = kind == Container::Object ? namespace_of(container) : container;
  words.append({word_of(Py_TYPE(container)), Word(PyObject_Length(items))});
  if (kind == Container::Deque) {
    words.push_back(py::handle(container).attr("maxlen").cast<std::optional<Word>>().value_or(-1));
  } else if (Py_TYPE(container) == library_types.default_dict) {
    words.push_back(word_of(py::object(py::handle(container).attr("default_factory")).ptr()));
  }
}

py::object empty_like(PyObject* container, Container kind) {
  if (PyDict_CheckExact(container)) return py::dict();
  if (kind == Container::List) return py::list();
  if (kind == Container::Object) {
    PyTypeObject* native = Py_TYPE(container);
    while (native->tp_flags & Py_TPFLAGS_HEAPTYPE) native = native->tp_base;
    return owned(native->tp_new(Py_TYPE(container), py::tuple().ptr(), nullptr));
  }
  const py::object copy = py::handle(container).attr("copy")();
  clear_items(copy.ptr(), kind);
  return copy;
}

void add_item(PyObject* container, Container kind, PyObject* key, const py::object& item) {
  if (kind == Container::Deque) return void(py::handle(container).attr("append")(item));
  if (kind == Container::Object) container = namespace_of(container);
  if ((key ? PyObject_SetItem(container, key, item.ptr()) : PyList_Append(container, item.ptr())) < 0) {
    throw py::error_already_set();
  }
}

void clear_items(PyObject* container, Container kind) {
  py::handle(kind == Container::Object ? namespace_of(container) : container).attr("clear")();
}

py::object tuple_of(py::handle type, std::span<py::object> items) {
  py::tuple plain(items.size());
  for (size_t at = 0; at < items.size(); ++at) PyTuple_SET_ITEM(plain.ptr(), at, items[at].release().ptr());
  auto* const wanted = reinterpret_cast<PyTypeObject*>(type.ptr());
  return wanted == &PyTuple_Type ? py::object(plain)
                                 : owned(PyTuple_Type.tp_new(wanted, py::make_tuple(plain).ptr(), nullptr));
}

}  // namespace fb
