#include <nanobind/nanobind.h>

#include "scale.h"

namespace {

struct Scaler {};

}  // namespace

NB_MODULE(by_nanobind, module) {
  module.def("scale", [](nanobind::handle tensor) { scale_in_place(tensor.ptr()); });
  module.def("make_scales", [] {
    return nanobind::make_tuple(nanobind::cpp_function([](nanobind::handle tensor) { scale_in_place(tensor.ptr()); }));
  });
  nanobind::class_<Scaler>(module, "Scaler").def(nanobind::init<>()).def("scale", [](Scaler&, nanobind::handle tensor) {
    scale_in_place(tensor.ptr());
  });
}
