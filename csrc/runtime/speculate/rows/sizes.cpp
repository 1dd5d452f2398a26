// Chooses the stand-in sizes and strides of a row's arrays.
#include "speculate/rows/sizes.h"

namespace fb {

std::optional<Geometry> RowSizes::stand_in_for(Strided array) {
  if (!flat_shape.empty() && !array.sizes.empty()) return contiguous({kStandIns[0]});
  if (array.sizes.size() > kStandIns.size()) return {};
  Geometry stand_in = geometry_of(array);
  for (int64_t& size : stand_in.sizes) {
    if (size == 1) continue;
    const size_t at = std::ranges::find(sizes, size) - sizes.begin();
    if (size == 0 || at == kStandIns.size()) return {};
    if (at == sizes.size()) sizes.push_back(size);
    size = kStandIns[at];
  }
  DimVector outward(array.sizes.size());
  std::iota(outward.begin(), outward.end(), 0);
  std::ranges::sort(outward, {}, [&](int64_t dim) { return std::pair(array.strides[dim], -dim); });
  int64_t stride = 1;
  for (int64_t dim : outward) {
    if (real(stride) != array.strides[dim]) return {};
    stand_in.strides[dim] = std::exchange(stride, stride * stand_in.sizes[dim]);
  }
  return stand_in;
}

}  // namespace fb
