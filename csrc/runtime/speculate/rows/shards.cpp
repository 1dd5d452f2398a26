// Reads and makes DTensors through their private slots.
#include "speculate/rows/shards.h"

#include "speculate/rows/containers.h"

namespace fb {
namespace {

constexpr size_t kMostKnownFields = 1 << 15;

struct {
  py::handle construct, name_of_field;
  PyObject *local, *spec, *mesh, *cached_hash, *keywords;
} dtensor;

// The fields of a spec cannot change, and most specs outlive a step. So Python is asked once for each object.
Word name_of_field(PyObject* field) {
  static auto& known = *new ska::flat_hash_map<PyObject*, std::pair<py::object, Word>>;
  if (const auto found = known.find(field); found != known.end()) return found->second.second;
  const py::object kept = borrowed(field), name = dtensor.name_of_field(kept);
  if (name.is_none()) throw Refusal{reasons::kOddPlacement};
  if (known.size() > kMostKnownFields) known.clear();
  return (known[field] = {kept, name.cast<int64_t>()}).second;
}

}  // namespace

PyObject* local_of(PyObject* given) { return owned(PyObject_GetAttr(given, dtensor.local)).ptr(); }

PyObject* spec_of(PyObject* given) { return owned(PyObject_GetAttr(given, dtensor.spec)).ptr(); }

void set_spec(PyObject* given, py::handle spec) { py::setattr(given, dtensor.spec, spec); }

Word name_of_spec(PyObject* spec) {
  Word name = 0;
  for_each_item(spec, Container::Object, [&](PyObject* key, PyObject* field) {
    if (key != dtensor.cached_hash) name = mixed(name + 1, key == dtensor.mesh ? word_of(field) : name_of_field(field));
  });
  return name;
}

// Only `__new__` is called. DTensor's `__init__` does nothing but keep Dynamo out, and would triple the cost.
py::object make_dtensor(py::handle local, py::handle spec, bool requires_grad, bool is_inference) {
  std::optional<c10::InferenceMode> mode;
  if (is_inference != c10::InferenceMode::is_enabled()) mode.emplace(is_inference);
  PyObject* const arguments[] = {reinterpret_cast<PyObject*>(dtensor_type), local.ptr(), spec.ptr(),
                                 requires_grad ? Py_True : Py_False};
  return owned(PyObject_Vectorcall(dtensor.construct.ptr(), arguments, 3, dtensor.keywords));
}

void prepare_dtensors(py::object type, py::object name_of_field) {
  dtensor = {py::object(type.attr("__new__")).release(),
             name_of_field.release(),
             PyUnicode_InternFromString("_local_tensor"),
             PyUnicode_InternFromString("_spec"),
             PyUnicode_InternFromString("mesh"),
             PyUnicode_InternFromString("_hash"),
             py::make_tuple("requires_grad").release().ptr()};
  dtensor_type = reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

size_t bytes_on_a_rank(py::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass))) return 0;
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  if (!has_streams(tensor.device())) return 0;
  const py::object spec = THPVariable_CheckExact(object.ptr()) ? py::none() : py::getattr(object, "_spec", py::none());
  return tensor.numel() * tensor.itemsize() / py::getattr(spec, "num_shards", py::int_(1)).cast<size_t>();
}

}  // namespace fb
