// A generated kernel, loaded for one device.
#pragma once

#include "core/number.h"

namespace fb {

class Batch;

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

    int64_t itemsize = c10::elementSize(dtype);

    bool is_array() const { return axes == Axes::All && map != Map::Listed; }
  };

  int id;
  std::string name;  // for the profiler
  c10::Device device;
  std::vector<Operand> operands;
  int numbers;
  int partial_bytes;              // 0 unless it reduces
  int passes;                     // over each slice; 0 unless it has slices
  int slice_bytes, column_bytes;  // of a CUDA thread's accumulators for one slice, and for one column that it crosses
  bool crosses;
  bool loops = false, indexes = false;

  // The back end sets the rest when it loads the code.
  int least_inner = 2;                        // columns that are worth reading side by side
  int64_t (*launch)(const Batch&) = nullptr;  // returns the number of launches
  std::shared_ptr<void> code;                 // of a type that only `launch` knows
};

}  // namespace fb
