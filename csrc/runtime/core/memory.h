// The allowance, and allocations that may fail.
#pragma once

#include "core/backend.h"
#include "core/tensors.h"

namespace fb {

// How far the peak may lie above the plain loop's. foreach_backend/policy.py divides it.
inline std::atomic<size_t> allowance{size_t(64) << 20};

inline size_t allowance_for(int eighths) { return allowance / 8 * eighths; }

// False if the user has set the allowance, which then bounds batches too.
inline std::atomic<bool> batches_have_room{true};

// While this lives, products, factorisations and collectives on a device with streams may take as much memory as the
// tensors that are being stepped or mapped. Small batches would leave such a device idle.
class BatchRoom {
 public:
  explicit BatchRoom(size_t bytes)
      : outer_(std::exchange(bytes_, std::clamp(bytes, bytes_, size_t(policy::kMaxBatchRoomMb) << 20))) {}
  BatchRoom(const BatchRoom&) = delete;
  ~BatchRoom() { bytes_ = outer_; }

  static size_t allowance_for(int eighths, c10::Device device) {
    return std::max(fb::allowance_for(eighths), has_streams(device) && batches_have_room ? bytes_ / 8 * eighths : 0);
  }

 private:
  static inline thread_local size_t bytes_ = 0;
  const size_t outer_;
};

// Thrown in place of the allocator's own error, so that it cannot be taken for a fault.
struct Shortage {
  std::exception_ptr error;
};

inline c10::DataPtr allocate(size_t bytes, c10::Device device) {
  std::optional<c10::DeviceGuard> on_device;
  if (has_streams(device)) on_device.emplace(device);
  try {
    return c10::GetAllocator(device.type())->allocate(bytes);
  } catch (const c10::Error&) {
    throw Shortage{std::current_exception()};
  }
}

inline c10::Storage allocated_storage(size_t bytes, c10::Device device) {
  return storage_of(bytes, allocate(bytes, device), c10::GetAllocator(device.type()));
}

inline bool can_allocate(size_t bytes, c10::Device device) {
  try {
    return allocate(bytes, device), true;
  } catch (const Shortage&) {
    return false;
  }
}

// The CPU's allocator has no class of its own for this.
inline bool is_shortage(const c10::Error& error) {
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
         error.msg().find("DefaultCPUAllocator") != std::string::npos;
}

}  // namespace fb
