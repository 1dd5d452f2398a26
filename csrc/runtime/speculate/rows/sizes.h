// Rows of different shapes may share a class, which is then called *ragged*. Its proxies have stand-in sizes, each a
// prime. Any size, stride or count of bytes that follows from those is a product, whose factors give a row's own.
#pragma once

#include "core/geometry.h"

namespace fb {

// They are odd, so that an element's size in bytes is no multiple of one.
constexpr std::array<int64_t, 6> kStandIns = {3, 5, 7, 11, 13, 17};

// The sizes that one row has in place of the stand-ins.
struct RowSizes {
  // For a row whose arrays are all contiguous and of this shape. Each dimension gets a stand-in of its own, even one of
  // size 1. It gives the geometry of the proxies, or nothing if there are too many dimensions.
  std::optional<Geometry> stand_in_by_position(IntArrayRef shape);
  // For any row, array by array. Equal sizes get one stand-in, and a size of 1 stays. It gives nothing for an array
  // that is empty or has gaps, or if the stand-ins are used up.
  std::optional<Geometry> stand_in_by_size(Strided array);

  int64_t real(int64_t product) const {
    int64_t own = 1;
    for (size_t at = 0; at < sizes.size(); ++at) {
      for (; product && uint32_t(product) % uint32_t(kStandIns[at]) == 0; own *= sizes[at])
        product = uint32_t(product) / uint32_t(kStandIns[at]);
    }
    return own * product;
  }

  Geometry real(Strided stand_in) const {
    Geometry own = geometry_of(stand_in);
    for (int64_t& size : own.sizes) size = real(size);
    for (int64_t& stride : own.strides) stride = real(stride);
    return own;
  }

  c10::SmallVector<int64_t, kStandIns.size()> sizes;
};

}  // namespace fb
