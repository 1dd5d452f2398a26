// Rows of different shapes may share a class, which is then called *ragged*. Its proxies have stand-in sizes, each a
// prime. Any size, stride or count of bytes that follows from those is a product, whose factors give a row's own.
#pragma once

#include "core/geometry.h"

namespace fb {

// They are odd, so that an element's size in bytes is no multiple of one.
constexpr std::array<int64_t, 6> kStandIns = {3, 5, 7, 11, 13, 17};
// With no more than these, a proxy's bytes fit 32 bits, which divide faster.
constexpr int64_t kMostStandInElements = 1 << 25;

// The sizes that one row has in place of the stand-ins.
struct RowSizes {
  // For a row whose arrays are all contiguous and of this shape. Its proxies are vectors, whose one stand-in is the
  // number of elements, so rows of any rank can share them.
  static RowSizes flat(IntArrayRef shape) { return {{element_count(shape)}, DimVector(shape)}; }
  // Gives the geometry of an array's proxy. Unless the row is flat, it adds to the stand-ins as it needs them. Equal
  // sizes get one stand-in, and a size of 1 stays. It gives nothing for an array that is empty or has gaps, or if the
  // stand-ins are used up.
  std::optional<Geometry> stand_in_for(Strided array);

  bool operator==(const RowSizes&) const = default;

  int64_t real(int64_t product) const {
    int64_t own = 1;
    for (size_t at = 0; at < sizes.size(); ++at) {
      for (; product && uint32_t(product) % uint32_t(kStandIns[at]) == 0; own *= sizes[at])
        product = uint32_t(product) / uint32_t(kStandIns[at]);
    }
    return own * product;
  }

  Geometry real(Strided stand_in) const {
    if (!flat_shape.empty()) return contiguous(flat_shape);
    Geometry own = geometry_of(stand_in);
    for (int64_t& size : own.sizes) size = real(size);
    for (int64_t& stride : own.strides) stride = real(stride);
    return own;
  }

  c10::SmallVector<int64_t, kStandIns.size()> sizes;
  DimVector flat_shape;
};

}  // namespace fb
