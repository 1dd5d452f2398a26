// The functions of ATen/autocast_mode.h that the runtime calls. That header declares every operator of ATen three times
// over, which would add a third to the time of a build.
#pragma once

namespace at::autocast {

TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);

}  // namespace at::autocast
