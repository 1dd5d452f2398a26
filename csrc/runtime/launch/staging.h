// CPU kernels see contiguous runs only. These copy a run of a strided operand to and from a buffer.
#pragma once

#include <algorithm>

#include "core/layout.h"
#include "core/number.h"

namespace fb {

// One operand's part of a layout in Batch::extra.
struct Walk {
  Walk(const Word* layout, size_t operand)
      : ndim(layout[0]), sizes(reinterpret_cast<const int64_t*>(layout) + 1), strides(sizes + ndim * (1 + operand)) {}

  bool is_linear() const {
    int64_t expected = 1;
    for (int dim = 0; dim < ndim; expected *= sizes[dim++]) {
      if (strides[dim] != expected) return false;
    }
    return true;
  }

  // True if the `count` elements from `begin` lie side by side in memory.
  bool is_run(int64_t begin, int64_t count) const {
    return is_linear() || (strides[0] == 1 && begin % sizes[0] + count <= sizes[0]);
  }

  int64_t offset(int64_t index) const {
    int64_t result = 0;
    for (int dim = 0; dim < ndim; index /= sizes[dim++]) result += index % sizes[dim] * strides[dim];
    return result;
  }

  int ndim;
  const int64_t *sizes, *strides;
};

template <bool kGather, class T>
void copy_strided(T* __restrict__ buffer, T* __restrict__ memory, const Walk& walk, int64_t begin, int64_t count) {
  DimVector position(walk.ndim);
  int64_t offset = walk.offset(begin);
  for (int dim = 0; dim < walk.ndim; begin /= walk.sizes[dim++]) position[dim] = begin % walk.sizes[dim];
  const int64_t stride = walk.strides[0];
  while (count > 0) {
    const int64_t length = std::min(count, walk.sizes[0] - position[0]);
    T* const row = memory + offset;
    if (!kGather) {
      for (int64_t i = 0; i < length; ++i) row[i * stride] = buffer[i];
    } else if (stride == 0) {
      std::fill_n(buffer, length, *row);
    } else if (stride == 1) {
      std::copy_n(row, length, buffer);
    } else {
      for (int64_t i = 0; i < length; ++i) buffer[i] = row[i * stride];
    }
    buffer += length;
    count -= length;
    offset -= std::exchange(position[0], 0) * stride;
    for (int dim = 1; dim < walk.ndim; ++dim) {
      offset += walk.strides[dim];
      if (++position[dim] < walk.sizes[dim]) break;
      offset -= std::exchange(position[dim], 0) * walk.strides[dim];
    }
  }
}

template <bool kGather>
void copy_strided(int64_t itemsize, Word buffer, Word memory, const Walk& walk, int64_t begin, int64_t count) {
  const auto as = [&](auto item) {
    using T = decltype(item);
    copy_strided<kGather>(reinterpret_cast<T*>(buffer), reinterpret_cast<T*>(memory), walk, begin, count);
  };
  switch (itemsize) {
    case 1:
      return as(uint8_t());
    case 2:
      return as(uint16_t());
    case 4:
      return as(uint32_t());
    case 8:
      return as(uint64_t());
    default:
      return as(c10::complex<double>());
  }
}

}  // namespace fb
