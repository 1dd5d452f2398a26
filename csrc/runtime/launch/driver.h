// The few calls of the CUDA driver that a launch needs, found at run time so that building needs no toolkit.
#pragma once

#include <c10/core/Device.h>

#include <string>

#include "core/number.h"

namespace fb::driver {

// Opens the driver's library and returns its CUDA version, such as 12010. Call it before any other.
int open(const std::string& library);

// Makes a device's primary context, which is torch's, current while it lives. A fresh thread has none.
class Context {
 public:
  explicit Context(c10::Device device);
  Context(const Context&) = delete;
  ~Context();

  void* load_module(const std::string& image) const;
  void* function(void* module, const char* name) const;
  int multiprocessors() const;

  // On torch's current stream.
  void launch(void* function, unsigned blocks, unsigned threads, void* parameter) const;
  void zero(void* address, size_t words32) const;

  // Addresses that may be read and written, but all lead to one page of memory. Throws if the device cannot do that.
  void* reserve(size_t bytes) const;

 private:
  void* stream() const;

  c10::Device device_;
  bool pushed_ = false;
};

}  // namespace fb::driver
