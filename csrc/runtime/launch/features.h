// What a device with streams may use only once its model has passed a probe.
#pragma once

namespace fb {

// `name` is a key of PROBES in foreach_backend/backends/device_features.py. Python is asked until it has a verdict, and
// raises if the user wants no fallback.
bool has_feature(const char* name, c10::Device device);

}  // namespace fb
