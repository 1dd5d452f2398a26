// Lets a C++ compiler take generated CUDA source unchanged.
#pragma once

#include "abi.h"

static Device* device;

#define __global__
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ static  // blocks run one at a time
#define threadIdx (device->thread)
#define blockIdx (device->block)
#define FB_CHECK_ACCESS(pointer) device->check_access(pointer, sizeof(*(pointer)), alignof(decltype(*(pointer))))
#define FB_ASSERT(condition) ((condition) ? void() : device->check_access(nullptr, 1, 1))

inline void __syncthreads() { device->sync_block(); }
inline void __syncwarp() { device->sync_warp(); }
inline void __threadfence() {}
inline unsigned __shfl_down_sync(unsigned, unsigned value, int distance) {
  return device->shuffle(value, threadIdx.x % 32 + distance);
}
inline unsigned __shfl_xor_sync(unsigned, unsigned value, int bits) {
  return device->shuffle(value, threadIdx.x % 32 ^ bits);
}

inline unsigned atomicAdd(unsigned* address, unsigned value) {
  FB_CHECK_ACCESS(address);
  return (*address += value) - value;
}

template <class Parameter>
constexpr size_t size_of_parameter(void (*)(Parameter)) {
  return sizeof(Parameter);
}

template <class Parameter>
void call(void (*kernel)(Parameter), const void* parameter) {
  kernel(*static_cast<const Parameter*>(parameter));
}

#define DOUBLE_ENTRY(name)                                                       \
  extern "C" __attribute__((visibility("default"))) const Entry entry_##name = { \
      [](Device* given, const void* parameter) { device = given, call(name, parameter); }, size_of_parameter(name)};
