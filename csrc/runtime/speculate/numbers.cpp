#include "speculate/numbers.h"

#include <torch/csrc/utils/python_symnode.h>

#include "core/tensors.h"
#include "speculate/bundles.h"

namespace fb {
namespace {

// The classes of Python's half.
py::handle lazy_float, lazy_int;

bool is_everyones(const at::Tensor& tensor) { return speculation->find(tensor)->owner == speculation->everyone; }

Argument argument_of_lazy(py::handle lazy) {
  Argument given;
  given.tensor = speculation ? tensor_of_lazy(lazy.ptr()) : nullptr;
  if (!given.tensor || !speculation->find(*given.tensor)) return given.tensor = nullptr, given.strange = true, given;
  if (is_everyones(*given.tensor)) return to_number(lazy.attr("_real")().ptr());
  given.is_lazy = true;
  given.number.real = lazy.attr("_low").cast<double>(), given.number.imag = lazy.attr("_high").cast<double>();
  return given;
}

// A copy, since the tensor may be written later.
at::Tensor copy_as(const at::Tensor& element, c10::ScalarType dtype) {
  if (speculation->bundles) speculation->bundles->settle(element);
  const TraceLock lock;
  at::Tensor copy = record_scalar_copy(element, dtype);
  // The plain read would raise. A graph must not freeze what the program means to work out on the host in each step.
  if (backend_of(element.device()).is_capturing(element.device())) speculation->fail(reasons::kCapturing);
  if (speculation->resolve(speculation->find(copy)->owner) < kNone) speculation->fail(reasons::kBranchesOnDraw);
  return copy;
}

}  // namespace

const at::Tensor* tensor_of_lazy(PyObject* object) {
  PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != lazy_float.ptr() && type != lazy_int.ptr()) return nullptr;
  static PyObject* const kName = PyUnicode_InternFromString("_tensor");
  return &THPVariable_Unpack(owned(PyObject_GetAttr(object, kName)).ptr());
}

py::object lazy_number(Speculation& own, const at::Tensor& scalar, double low, double high) {
  if (!own.number_mark) own.number_mark = py::list();
  const py::handle type = scalar.is_floating_point() ? lazy_float : lazy_int;
  return type(to_python(at::Tensor(scalar)), low, high, own.number_mark);
}

Argument lazy_argument(const c10::Scalar& symbol) {
  const py::gil_scoped_acquire gil;
  const c10::SymNode node = symbol.isSymFloat() ? symbol.toSymFloat().toSymNodeImpl()
                            : symbol.isSymInt() ? symbol.toSymInt().toSymNode()
                                                : c10::SymNode();
  const auto* const in_python = dynamic_cast<torch::impl::PythonSymNodeImpl*>(node.get());
  return argument_of_lazy(in_python ? py::getattr(in_python->getPyObj(), "number", py::none()) : py::none());
}

Argument lazy_argument(const at::Tensor& wrapped_symbol) {
  const py::gil_scoped_acquire gil;
  return argument_of_lazy(symbol_in(wrapped_symbol));
}

bool is_lazy(const c10::IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), is_lazy);
  const bool is_wrapped = value.isTensor() && value.unsafeToTensorImpl()->is_wrapped_number();
  return is_wrapped ? symbol_in(value.toTensor()) != nullptr : value.isSymFloat() || value.isSymInt();
}

bool can_read_lazily(const at::Tensor& tensor) {
  return tensor.numel() == 1 && (!speculation->bundles || speculation->bundles->settle(tensor)) &&
         speculation->is_symbolic(tensor);
}

bool read_truth(const at::Tensor& element) {
  const at::Tensor truth = copy_as(element, c10::kBool);
  if (is_everyones(truth)) return speculation->evaluate(truth).integer;
  const int owner = speculation->resolve(speculation->find(truth)->owner);
  return speculation->guards.emplace_back(speculation->index_of(truth), speculation->assume(owner)).assumed;
}

py::object read_lazily(const at::Tensor& element) {
  const c10::ScalarType dtype = element.scalar_type();
  if (dtype == c10::kBool) return py::bool_(read_truth(element));
  if (element.is_complex() || dtype == c10::kUInt64) speculation->fail(reasons::kReadsToHost);
  const at::Tensor number = copy_as(element, element.is_floating_point() ? c10::kDouble : c10::kLong);
  if (is_everyones(number)) return to_python(speculation->evaluate(number));
  const double most = dtype == c10::kHalf           ? 65504
                      : dtype == c10::kDouble       ? std::numeric_limits<double>::max()
                      : element.is_floating_point() ? std::numeric_limits<float>::max()
                                                    : std::ldexp(1, 8 * element.itemsize());
  return lazy_number(*speculation, number, -most, most);
}

py::object unwrap_symbol(py::object read) {
  const bool is_wrapper = torch::is_symfloat(read) || torch::is_symint(read);
  return is_wrapper ? py::getattr(read.attr("node"), "number", read) : read;
}

c10::Scalar read_as_scalar(const at::Tensor& element) {
  const py::gil_scoped_acquire gil;
  const py::object number = read_lazily(element);
  if (!tensor_of_lazy(number.ptr()))
    return PyBool_Check(number.ptr()) ? c10::Scalar(number.cast<bool>()) : to_number(number.ptr()).scalar();
  const c10::SymNode node = c10::make_intrusive<torch::impl::PythonSymNodeImpl>(number.attr("node"));
  return element.is_floating_point() ? c10::Scalar(c10::SymFloat(node)) : c10::Scalar(c10::SymInt(node));
}

void bind_numbers(py::module_& module) {
  module.def("prepare_numbers",
             [](py::object floats, py::object ints) { lazy_float = floats.release(), lazy_int = ints.release(); });
  // A number of a dropped speculation is nobody's.
  const auto own = [](py::handle tensor) -> const at::Tensor& {
    TORCH_CHECK(speculation && speculation->find(THPVariable_Unpack(tensor.ptr())),
                "foreach_backend: a number of a dropped recording was used later");
    return THPVariable_Unpack(tensor.ptr());
  };
  module.def("is_everyones", [own](py::handle tensor) { return is_everyones(own(tensor)); });
  module.def("require", [own](py::handle tensor, double low, double high, bool may_be_infinite, bool may_be_zero) {
    speculation->require(own(tensor), {low, high, may_be_infinite, may_be_zero});
  });
}

}  // namespace fb
