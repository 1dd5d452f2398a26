// A generated kernel, loaded for one device.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <string>
#include <vector>

#include "core/number.h"

namespace fb {

class Batch;
struct Piece;

struct Kernel {
  // Read from Operand in foreach_backend/ir/body.py.
  struct Operand {
    c10::ScalarType dtype;
    Axes axes;
    Map map;
    bool loaded, stored;
    int index, dim;
    bool by_vector, wraps, splat;
    bool holds_positions = false;  // it is another's `index`

    int64_t bytes = c10::elementSize(dtype);

    int64_t itemsize() const { return bytes; }
    bool is_array() const { return axes == Axes::All && map != Map::Listed; }
  };

  int id;
  std::string name;  // for the profiler
  c10::Device device;
  std::vector<Operand> operands;
  int numbers;
  int partial_bytes;            // 0 unless it reduces
  int passes;                   // over each row; 0 unless it has rows
  int row_bytes, column_bytes;  // of a CUDA thread's accumulators for one row, and for one column that it crosses
  bool crosses;
  bool loops = false, indexes = false, multiplies = false;
  int least_inner = 2;                        // columns that are worth reading side by side
  int64_t (*launch)(const Batch&) = nullptr;  // its target's, which returns the number of launches

  template <class... Rest>
  using CpuFunction = int (*)(const Word* data, const Word* numbers, const Word* extra, int64_t count, Rest...);

  // For the results along one axis. See foreach_backend/backends/cpu/codegen_axes.py.
  struct CpuSteps {
    CpuFunction<int64_t, void*, int, int> step;
    void (*merge)(void* state, const void* other, int results);
    int64_t state_bytes;
  };

  struct {
    CpuFunction<const int64_t*, bool, void*> run;  // lengths, splats, partial
    CpuFunction<const void*, int64_t> finish;      // partials, chunks
    CpuFunction<int64_t, void*, int, const Piece&> pass;
    CpuSteps rows, columns;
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
  void load_products();
};

}  // namespace fb
