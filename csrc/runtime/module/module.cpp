// The Python module of the runtime.

#include "core/events.h"
#include "core/memory.h"
#include "core/python.h"
#include "launch/kernel.h"

namespace fb {

// Each layer defines what Python sees of it.
void bind_graph_call(py::module_& module);
void bind_product_calls(py::module_& module);
void bind_input_check(py::module_& module);
void bind_trials(py::module_& module);
void bind_features(py::module_& module);
void bind_eager(py::module_& module);
void bind_speculation(py::module_& module);

namespace {

std::shared_ptr<Kernel> make_kernel(int id, std::string name, py::handle device, py::handle operands,
                                    const py::set& loaded, int numbers, int partial_bytes, int passes, int slice_bytes,
                                    int column_bytes, bool crosses) {
  auto kernel = std::make_shared<Kernel>(Kernel{
      id, std::move(name), to_device(device), {}, numbers, partial_bytes, passes, slice_bytes, column_bytes, crosses});
  for (py::handle given : operands) {
    const Kernel::Operand operand{to_dtype(given.attr("dtype")),          Axes(to_int(given.attr("axes"))),
                                  Map(to_int(given.attr("map"))),         loaded.contains(kernel->operands.size()),
                                  to_position(given.attr("result")) >= 0, to_position(given.attr("indices")),
                                  to_position(given.attr("dim")),         given.attr("by_vector").cast<bool>(),
                                  given.attr("wraps").cast<bool>(),       given.attr("splat").cast<bool>()};
    kernel->loops |= operand.axes != Axes::None;
    kernel->indexes |= operand.map == Map::Indexed;
    kernel->operands.push_back(operand);
  }
  for (const Kernel::Operand& operand : kernel->operands) {
    if (operand.index >= 0) kernel->operands[operand.index].holds_positions = true;
  }
  return kernel;
}

// Calls `read` only when a variable that every call depends on has changed, which is far cheaper to find out here. It
// gives the allowance, or None if the package is disabled. False in that case.
bool follow_environment(py::handle read) {
  static std::optional<std::string> known;
  static bool enabled = true;
  std::string text;
  for (const char* name : {"FOREACH_BACKEND_MEMORY_MB", "FOREACH_BACKEND_DISABLE"}) {
    const char* const given = std::getenv(name);
    (text += given ? given : "") += '=';
  }
  if (known == text) return enabled;
  const auto bytes = read().cast<std::optional<size_t>>();
  known = text;
  if (bytes) allowance = *bytes;
  batches_have_room = text.starts_with('=');
  return enabled = bytes.has_value();
}

void bind_events(py::module_& module) {
  using events::Tally;
  py::class_<Tally>(module, "Event", py::module_local())
      .def_readonly("kind", &Tally::kind)
      .def_readonly("thread", &Tally::thread)
      .def_readonly("kernel", &Tally::kernel)
      .def_readonly("op", &Tally::op)
      .def_property_readonly("reason", [](const Tally& tally) { return to_python(tally.reason); })
      .def_property_readonly("site", [](const Tally& tally) { return to_python(tally.site); })
      .def_property_readonly("cause", [](const Tally& tally) { return to_python(tally.cause); })
      .def_readonly("calls", &Tally::calls)
      .def_readonly("tensors", &Tally::tensors)
      .def_readonly("ops", &Tally::ops)
      .def_readonly("bytes", &Tally::bytes)
      .def_readonly("nanoseconds", &Tally::nanoseconds);
  module.def("set_library_folders", &events::set_library_folders);
  module.def("listen", [](bool on) { events::listening = on; });
  module.def("drain_events", &events::drain);
}

void bind(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const c10::Error&) {
      torch::translate_exception_to_python(error);
    } catch (python_error& raised) {
      raised.restore();
    }
  });
  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel", py::module_local()).def(py::init(&make_kernel));
  module.def("read_reasons", &read_reasons);
  module.def("follow_environment", &follow_environment);
  module.def("can_allocate", [](size_t bytes, py::handle device) { return can_allocate(bytes, to_device(device)); });
  for (const DeviceType& known : kDeviceTypes) known.backend->bind(module);
  bind_events(module);
  bind_graph_call(module);
  bind_product_calls(module);
  bind_input_check(module);
  bind_trials(module);
  bind_features(module);
  bind_eager(module);
  bind_speculation(module);
}

}  // namespace
}  // namespace fb

PYBIND11_MODULE(foreach_runtime, module) { fb::bind(module); }
