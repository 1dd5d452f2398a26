// Turns reads of symbolic tensors into lazy numbers, guards and totals, and lazy numbers back into arguments of ops.
#include "speculate/recorder/numbers.h"

namespace fb {
namespace {

py::handle lazy_float, lazy_int, group_numbers;

bool is_uniform(const at::Tensor& tensor) { return recorder()->find(tensor)->owner.is_uniform(); }

Argument argument_of_lazy(PyObject* object) {
  if (speculation && is_group_number(object)) return speculation->group_number(object);
  const at::Tensor* const tensor = speculation ? tensor_of_lazy(object) : nullptr;
  const py::handle lazy = object;
  Argument given;
  given.strange = !tensor || !recorder()->find(*tensor);
  if (given.strange) return given;
  if (is_uniform(*tensor)) return to_number(lazy.attr("_real")().ptr());
  given.tensor = tensor;
  given.is_lazy = true;
  given.number.real = lazy.attr("_low").cast<double>();
  given.number.imag = lazy.attr("_high").cast<double>();
  return given;
}

// A number is a copy of the element, since the step may write the tensor later.
at::Tensor copy_as(const at::Tensor& element, c10::ScalarType dtype) {
  recorder()->stacks.settle(element);
  const TraceLock lock;
  at::Tensor copy = record_scalar_copy(element, dtype);
  // The plain read would raise. A graph must not freeze what the program means to work out on the host in each step.
  if (backend_of(element.device()).is_capturing(element.device())) speculation->fail(reasons::kCapturing);
  if (recorder()->find(copy)->owner.is_undecided()) speculation->fail(reasons::kBranchesOnDraw);
  return copy;
}

py::object read_lazily(const at::Tensor& element) {
  const c10::ScalarType dtype = element.scalar_type();
  if (dtype == c10::kBool) return py::bool_(read_truth(element));
  if (element.is_complex() || dtype == c10::kUInt64) speculation->fail(reasons::kReadsToHost);
  const at::Tensor number = copy_as(element, element.is_floating_point() ? c10::kDouble : c10::kLong);
  if (is_uniform(number)) return to_python(recorder()->evaluate(number));
  const double most = dtype == c10::kHalf           ? 65504
                      : dtype == c10::kDouble       ? std::numeric_limits<double>::max()
                      : element.is_floating_point() ? std::numeric_limits<float>::max()
                                                    : std::ldexp(1, 8 * element.itemsize());
  return lazy_number(*recorder(), number, -most, most);
}

}  // namespace

bool is_group_number(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(group_numbers.ptr()));
}

const at::Tensor* tensor_of_lazy(PyObject* object) {
  PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != lazy_float.ptr() && type != lazy_int.ptr()) return nullptr;
  static PyObject* const kName = PyUnicode_InternFromString("_tensor");
  return &THPVariable_Unpack(owned(PyObject_GetAttr(object, kName)).ptr());
}

py::object lazy_number(Recorder& recorder, const at::Tensor& scalar, double low, double high) {
  if (!recorder.number_mark) recorder.number_mark = py::list();
  const py::handle type = scalar.is_floating_point() ? lazy_float : lazy_int;
  return type(to_python(at::Tensor(scalar)), low, high, recorder.number_mark);
}

bool can_read_lazily(const at::Tensor& tensor) {
  return tensor.numel() == 1 && recorder()->stacks.settle(tensor) && recorder()->is_symbolic(tensor);
}

bool read_truth(const at::Tensor& element) {
  const at::Tensor truth = copy_as(element, c10::kBool);
  return is_uniform(truth) ? recorder()->evaluate(truth).integer : recorder()->add_guard(truth);
}

c10::Scalar read_as_scalar(const at::Tensor& element) {
  const py::gil_scoped_acquire gil;
  const py::object number = read_lazily(element);
  if (!tensor_of_lazy(number.ptr()))
    return PyBool_Check(number.ptr()) ? c10::Scalar(number.cast<bool>()) : to_number(number.ptr()).scalar();
  const c10::SymNode node = c10::make_intrusive<torch::impl::PythonSymNodeImpl>(number.attr("node"));
  return element.is_floating_point() ? c10::Scalar(c10::SymFloat(node)) : c10::Scalar(c10::SymInt(node));
}

py::object Recorder::item(const at::Tensor* tensor, c10::function_ref<PyObject*()> as_usual) {
  if (tensor && can_read_lazily(*tensor)) return read_lazily(*tensor);
  // On its way back through the dispatcher, a lazy number is wrapped in one of torch's symbols.
  const py::object read = owned(as_usual());
  const bool is_wrapped = !PyFloat_CheckExact(read.ptr()) && (torch::is_symfloat(read) || torch::is_symint(read));
  return is_wrapped ? py::getattr(read.attr("node"), "number", read) : read;
}

void bind_numbers(py::module_& module) {
  lazy_argument = argument_of_lazy;
  module.def("prepare_numbers", [](py::object floats, py::object ints, py::object of_groups) {
    group_numbers = of_groups.release();
    lazy_float = floats.release();
    lazy_int = ints.release();
  });
  const auto own = [](py::handle tensor) -> const at::Tensor& {
    TORCH_CHECK(speculation && recorder()->find(THPVariable_Unpack(tensor.ptr())),
                "foreach_backend: a number of a dropped recording was used later");
    return THPVariable_Unpack(tensor.ptr());
  };
  module.def("has_lazy_numbers", [] { return speculation && recorder()->number_mark; });
  module.def("is_uniform", [own](py::handle tensor) { return is_uniform(own(tensor)); });
  module.def("require", [own](py::handle tensor, double low, double high, bool may_be_infinite, bool may_be_zero) {
    speculation->require(own(tensor), {low, high, may_be_infinite, may_be_zero});
  });
}

}  // namespace fb
