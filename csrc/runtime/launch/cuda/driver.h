// The few calls of the CUDA driver that a launch needs, found at run time so that building needs no toolkit.
#pragma once

#include "core/number.h"

namespace fb::driver {

// Opens the driver's library and returns its CUDA version, such as 12010. Call it before any other.
int open(const std::string& library);

// The context that torch's own launches would use now: the current one if it is on this device, as a green context is,
// and otherwise the device's primary one, which is then current while this lives. A fresh thread has none.
class Context {
 public:
  explicit Context(c10::Device device);
  Context(const Context&) = delete;
  ~Context();

  Word id() const { return id_; }  // 0 for the primary context; never used again for another
  void* load_module(const std::string& image) const;
  void* function(void* module, const char* name) const;
  int multiprocessors() const;
  int64_t drawing_threads(int64_t count) const;  // in the grid with which ATen draws that many random numbers
  bool is_capturing() const;

  // On torch's current stream.
  void launch(void* function, unsigned blocks, unsigned threads, void* parameter) const;
  void zero(void* address, size_t words32) const;

  // Addresses that may be read and written, but all lead to one page of memory. Throws if the device cannot do that.
  void* reserve(size_t bytes) const;

 private:
  void* stream() const;

  c10::Device device_;
  Word id_ = 0;
  bool pushed_ = false;
};

}  // namespace fb::driver
