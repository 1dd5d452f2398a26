// A generated kernel, loaded for one device.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <string>
#include <vector>

#include "core/number.h"

namespace fb {

class Batch;

struct Kernel {
  struct Operand {
    c10::ScalarType dtype;
    Role role;
    bool loaded, stored;
    int64_t itemsize() const { return c10::elementSize(dtype); }
  };

  int id;
  std::string name;  // for the profiler
  c10::Device device;
  std::vector<Operand> operands;
  int numbers;
  int partial_bytes;  // 0 unless it reduces
  bool loops;
  int64_t (*launch)(const Batch&) = nullptr;  // its target's, which returns the number of launches

  struct {
    int (*run)(const Word* data, const Word* numbers, const Word* extra, int64_t count, int64_t length, void* partial);
    int (*finish)(const Word* data, const Word* numbers, const Word* extra, int64_t count, const void* partials,
                  int64_t chunks);
  } cpu = {};

  struct CudaFunctions {
    Word context;
    void *small, *large, *upload;  // CUfunction; `large` and `upload` may be null
  };

  struct {
    std::string image;
    int lanes;
    bool large_table;
    mutable std::vector<CudaFunctions> loaded;
  } cuda = {};

  // Both throw if the code cannot be loaded. It is never unloaded.
  void load_cpu(const std::string& path);
  void load_cuda(const std::string& image, int lanes, bool large_table);
};

}  // namespace fb
