// Steps through the layouts that a batch describes.
#pragma once

#include "launch/batch.h"

namespace fb {

// One operand's part of a layout in Batch::extra.
struct Walk {
  Walk(const Word* layout, size_t operand)
      : ndim(layout[0]), sizes(reinterpret_cast<const int64_t*>(layout) + 1), strides(sizes + ndim * (1 + operand)) {}

  // True if the `count` elements from `position` lie side by side in memory.
  bool is_run(IntArrayRef position, int64_t count) const {
    if (strides[0] == 1 && position[0] + count <= sizes[0]) return true;
    int64_t expected = 1;
    for (int dim = 0; dim < ndim; expected *= sizes[dim++]) {
      if (strides[dim] != expected) return false;
    }
    return true;
  }

  bool repeats_a_slice() const {
    return ndim > 1 && strides[0] == 1 && std::all_of(strides + 1, strides + ndim, std::logical_not<>());
  }

  C10_ALWAYS_INLINE int64_t offset(IntArrayRef position) const {
    int64_t result = 0;
    for (int dim = 0; dim < ndim; ++dim) result += position[dim] * strides[dim];
    return result;
  }

  // Calls `visit(position, length)` for each range of the innermost dimension.
  template <class Visit>
  C10_ALWAYS_INLINE void for_each_run(DimVector position, int64_t count, Visit visit) const {
    while (count > 0) {
      const int64_t length = std::min(count, sizes[0] - position[0]);
      visit(position, length);
      count -= length;
      position[0] = 0;
      for (int dim = 1; dim < ndim && ++position[dim] == sizes[dim]; ++dim) position[dim] = 0;
    }
  }

  int ndim;
  const int64_t *sizes, *strides;
};

// Of an indexed operand: its stride and its size along the indexed dimension.
inline const int64_t* along_index(const Word* layout, size_t operands, size_t operand) {
  return reinterpret_cast<const int64_t*>(layout) + 1 + layout[0] * (1 + operands) + 2 * operand;
}

// The positions of an indexed operand, which have been checked. Negative ones count from the end.
struct Positions {
  Positions(const Kernel& kernel, const Word* data, const Word* layout, size_t indexed)
      : walk(layout, kernel.operands[indexed].index),
        base(data[kernel.operands[indexed].index]),
        is_long(kernel.operands[kernel.operands[indexed].index].itemsize == 8),
        step(along_index(layout, kernel.operands.size(), indexed)[0]),
        bound(along_index(layout, kernel.operands.size(), indexed)[1]) {}

  int64_t operator[](int64_t at) const {
    const int64_t position =
        is_long ? reinterpret_cast<const int64_t*>(base)[at] : reinterpret_cast<const int32_t*>(base)[at];
    return position < 0 ? position + bound : position;
  }

  Walk walk;
  Word base;
  bool is_long;
  int64_t step, bound;
};

}  // namespace fb
