#include <ATen/ops/empty_like.h>
#include <ATen/ops/neg.h>
#include <ATen/ops/ones.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include "scale.h"

namespace {

void scale(const at::Tensor& x) {
  for (int64_t at = 0; at < x.numel(); ++at) x.data_ptr<float>()[at] *= 2;
}

struct Holder {
  at::Tensor held;
};

}  // namespace

void scale_in_place(PyObject* tensor) { scale(py::handle(tensor).cast<at::Tensor>()); }

PYBIND11_MODULE(by_pybind11, module) {
  module.def("scale", &scale);
  module.def("scale_without_the_gil", &scale, py::call_guard<py::gil_scoped_release>());
  module.def("make_scale", [] { return py::cpp_function(&scale); });
  module.def("bind_late", [](py::module_ to) { to.def("late", &scale); });
  module.def("first", [](const at::Tensor& x) { return *x.const_data_ptr<float>(); });
  module.def("negated", [](const at::Tensor& given) {
    const at::Tensor x = given.contiguous().neg(), result = at::empty_like(x);
    std::copy_n(x.const_data_ptr<float>(), x.numel(), result.data_ptr<float>());
    return result;
  });
  module.def("scale_after", [](const py::function& make) { return scale_in_place(make().ptr()); });
  module.def("let_neg_copy", [](bool on) {
    static std::optional<torch::Library> library;
    library.reset();
    if (!on) return;
    library.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
    library->impl("neg", [](const at::Tensor& x) { return x.clone(); });
  });
  module.def("fail", [] { throw std::invalid_argument("as asked"); });
  module.attr("made_while_loading") = *at::ones({1}, at::kFloat).mul(3).const_data_ptr<float>();
  py::class_<Holder>(module, "Holder", py::module_local())
      .def(py::init<at::Tensor>())
      .def("scale", [](Holder& self) { scale(self.held); })
      .def_static("scale_given", &scale)
      .def_property_readonly("scaled", [](Holder& self) { scale(self.held); });
}
