#include "launch/features.h"

#include "core/planner.h"
#include "core/python.h"
#include "launch/opaque.h"

namespace fb {
namespace {

// A probe must be able to use the feature that it tries.
thread_local bool is_trying_features = false;
std::mutex& feature_mutex = *new std::mutex;
auto& feature_verdicts = *new std::map<std::tuple<std::string, c10::DeviceType, c10::DeviceIndex>, bool>;

py::object placeholder_tensor(int64_t bytes, py::handle given) {
  const c10::Device device = to_device(given);
  void* const data = backend_of(device).reserve_placeholder(bytes, device);
  if (!data) return py::none();
  return to_python(tensor_at(static_cast<char*>(data), c10::kByte, device, contiguous({bytes})));
}

}  // namespace

bool has_feature(const char* name, c10::Device device) {
  if (!has_streams(device) || is_trying_features) return true;
  const std::tuple key(std::string(name), device.type(), device.index());
  if (const std::lock_guard lock(feature_mutex); feature_verdicts.contains(key)) return feature_verdicts[key];
  const auto ask = [&] {
    const py::module_ features = py::module_::import("foreach_backend.backends.device_features");
    return features.attr("verdict")(name, to_python(device)).cast<std::optional<bool>>();
  };
  const std::optional<bool> verdict = ask_python(ask, current_stream(device));
  if (!verdict) return false;
  const std::lock_guard lock(feature_mutex);
  return feature_verdicts[key] = *verdict;
}

void bind_features(py::module_& module) {
  module.def("try_features_on_this_thread", [] { is_trying_features = true; });
  module.def("placeholder_tensor", &placeholder_tensor);
  module.def("forget_features", [] {
    const std::lock_guard lock(feature_mutex);
    feature_verdicts.clear();
  });
}

}  // namespace fb
