// What the driver double and a kernel built for the host know of each other.
#pragma once

#include <cstddef>

struct Dim {
  unsigned x;
};

struct Device {
  Dim thread, block;
  void (*check_access)(const void* address, size_t bytes, size_t alignment);
  void (*sync_block)();
  void (*sync_warp)();
  unsigned (*shuffle)(unsigned value, unsigned lane);
};

struct Entry {
  void (*run)(Device* device, const void* parameter);
  size_t parameter_bytes;
};
