// All that the rest of the runtime may know of a type of device. Python's half is foreach_backend/backends/backend.py.
#pragma once

namespace fb {

// The place in a counter-based generator's stream at which one call's random numbers begin.
struct PhiloxState {
  int64_t seed, offset;
};

struct Backend {
  // Its work is queued, so the host may have to wait for it, and may not read its memory.
  bool has_streams;
  // An index is checked when its op is recorded. Otherwise the kernel asserts, as ATen's does.
  bool reads_indices_on_host;
  double max_product_work;

  // Addresses that may be read and written, and take up next to no memory. Null if there are none to be had.
  void* (*reserve_placeholder)(size_t bytes, c10::Device device);
  // False while torch's batched products would ignore a setting that its single ones obey.
  bool (*can_batch_products)(c10::ScalarType dtype) = [](c10::ScalarType) { return true; };
  // True while launches go into a graph, and do not run.
  bool (*is_capturing)(c10::Device device) = [](c10::Device) { return false; };
  // Moves one of its own generators on as ATen's kernel for `count` elements would. Gives nothing for any other.
  std::optional<PhiloxState> (*reserve_random)(at::Generator generator, int64_t count, c10::Device device) = nullptr;
  // A batch is cut into parts of this many multiplications, and `share_out` calls `run` for each of some parts.
  double part_work = INFINITY;
  void (*share_out)(int64_t parts, c10::function_ref<void(int64_t)> run) =
      [](int64_t, c10::function_ref<void(int64_t)> run) { run(0); };
  // Adds the functions by which its Python half loads kernels.
  void (*bind)(pybind11::module_& module);
};

extern const Backend cpu_backend, cuda_backend;

struct DeviceType {
  c10::DeviceType type;
  c10::DispatchKey dense, autograd, autocast;
  const Backend* backend;
};

inline constexpr DeviceType kDeviceTypes[] = {
    {c10::kCPU, c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutocastCPU, &cpu_backend},
    {c10::kCUDA, c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCUDA, c10::DispatchKey::AutocastCUDA, &cuda_backend},
};

// One key of each type of device.
constexpr c10::DispatchKeySet keys_of_all_devices(c10::DispatchKey DeviceType::* key) {
  c10::DispatchKeySet keys;
  for (const DeviceType& known : kDeviceTypes) keys = keys | c10::DispatchKeySet(known.*key);
  return keys;
}

// Null for a device that has no back end.
inline const DeviceType* find_device_type(c10::Device device) {
  for (const DeviceType& known : kDeviceTypes) {
    if (known.type == device.type()) return &known;
  }
  return nullptr;
}

inline const DeviceType& device_type_of(c10::Device device) {
  const DeviceType* const known = find_device_type(device);
  TORCH_CHECK(known, "foreach_backend has no back end for ", device);
  return *known;
}

inline const Backend& backend_of(c10::Device device) { return *device_type_of(device).backend; }

inline bool has_streams(c10::Device device) {
  const DeviceType* const known = find_device_type(device);
  return known && known->backend->has_streams;
}

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace fb
