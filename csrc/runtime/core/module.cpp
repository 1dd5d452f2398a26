// The Python module of the runtime.
#include <torch/csrc/Exceptions.h>

#include "core/events.h"
#include "core/python.h"
#include "launch/driver.h"
#include "launch/kernel.h"

namespace fb {
namespace {

std::shared_ptr<Kernel> make_kernel(int id, std::string name, py::handle device, py::handle operands, int numbers,
                                    int partial_bytes, bool loops) {
  const auto to_operand = [](py::handle operand) {
    const auto [dtype, role, loaded, stored] = operand.cast<std::tuple<py::object, int, bool, bool>>();
    return Kernel::Operand{to_dtype(dtype), Role(role), loaded, stored};
  };
  return std::make_shared<Kernel>(
      Kernel{id, std::move(name), to_device(device), to_vector(operands, to_operand), numbers, partial_bytes, loops});
}

py::list drain_events() {
  py::list rows;
  for (const events::Tally& tally : events::drain()) {
    rows.append(py::make_tuple(tally.thread, tally.kernel, tally.op, tally.reason, to_python(tally.site),
                               to_python(tally.cause), tally.calls, tally.tensors, tally.ops, tally.bytes));
  }
  return rows;
}

void bind(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    }
  });
  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel", py::module_local())
      .def(py::init(&make_kernel))
      .def("load_cpu", &Kernel::load_cpu)
      .def("load_cuda", &Kernel::load_cuda);
  module.def("open_driver", &driver::open);
  module.def("listen", [](bool on) { events::listening = on; });
  module.def("drain_events", &drain_events);
  bind_graph_call(module);
  bind_input_check(module);
  bind_eager(module);
  bind_map(module);
}

}  // namespace
}  // namespace fb

PYBIND11_MODULE(foreach_runtime, module) { fb::bind(module); }
