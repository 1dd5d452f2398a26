// Sizes and strides, and ATen's rules for those of a result.
#pragma once

#include "shared.h"

namespace fb {

using c10::DimVector;
using c10::IntArrayRef;

struct Strided {
  IntArrayRef sizes, strides;
};

struct Geometry {
  DimVector sizes, strides;
  operator Strided() const { return {sizes, strides}; }
};

inline Geometry geometry_of(Strided view) { return {DimVector(view.sizes), DimVector(view.strides)}; }

struct ByteRange {
  int64_t begin, end;

  bool overlaps(ByteRange other) const { return begin < other.end && other.begin < end; }
  bool operator==(const ByteRange&) const = default;
};

// It overlaps empty views too.
constexpr ByteRange kWholeStorage{-1, INT64_MAX};

struct StrideInput {
  int position;
  bool converted;
};

inline bool same(IntArrayRef a, IntArrayRef b) {
  if (a.size() != b.size()) return false;
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] != b[i]) return false;
  }
  return true;
}

inline int64_t element_count(IntArrayRef sizes) { return c10::multiply_integers(sizes); }

// Elements from the first to just past the last.
inline int64_t span(Strided view) {
  int64_t last = 0;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    if (view.sizes[dim] == 0) return 0;
    last += (view.sizes[dim] - 1) * view.strides[dim];
  }
  return last + 1;
}

// Not empty, and with the strides of `torch.empty`, also where a size is 1.
inline bool is_canonical(Strided view) {
  int64_t expected = 1;
  for (size_t dim = view.sizes.size(); dim-- > 0; expected *= view.sizes[dim]) {
    if (view.strides[dim] != expected) return false;
  }
  return expected != 0;
}

bool is_contiguous(Strided view);
bool is_dense(Strided view);

// An element of this int64 or int32 tensor on the CPU that lies outside 0 to `bound`, if there is one.
std::optional<int64_t> stray_index(const void* data, int64_t itemsize, Strided view, int64_t least, int64_t bound);

// False if two elements might share an address.
bool has_distinct_elements(Strided view);

// Widens `sizes` to hold `other`. False if they do not broadcast.
bool broadcast_into(DimVector& sizes, IntArrayRef other);

// The stride of `view` along dimension `dim` of the sizes it is broadcast to.
inline int64_t broadcast_stride(Strided view, IntArrayRef sizes, size_t dim) {
  const size_t missing = sizes.size() - view.sizes.size();
  return dim < missing || view.sizes[dim - missing] != sizes[dim] ? 0 : view.strides[dim - missing];
}

Geometry contiguous(IntArrayRef sizes);

// `operands` are by position, with a number as a 0-dim tensor.
Geometry result_geometry(StrideRule stride_rule, IntArrayRef sizes, c10::ArrayRef<Strided> operands,
                         c10::ArrayRef<StrideInput> inputs);

}  // namespace fb
