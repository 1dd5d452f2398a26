#include "launch/cpu/scatters.h"

#include "launch/cpu/walk.h"

namespace fb {
namespace {

// With fewer elements for each position, sorting the positions costs more than gathering ahead.
constexpr int64_t kLeastSlice = 64;

bool same_strides(const Walk& a, const Walk& b) { return std::equal(a.strides, a.strides + a.ndim, b.strides); }

// Only an index that picks whole slices is looked at.
bool is_distinct(const Walk& written, const Positions& positions, int64_t elements) {
  int64_t count = 1, stride = 0;
  for (int dim = 0; dim < written.ndim; ++dim) {
    if (written.strides[dim] != 0 && positions.walk.strides[dim] == 0) continue;
    if (written.strides[dim] != 0 || count > 1) return false;
    count = written.sizes[dim], stride = positions.walk.strides[dim];
  }
  if (elements < std::max<int64_t>(count, 1) * kLeastSlice) return false;
  c10::SmallVector<int64_t, 512> sorted;
  for (int64_t at = 0; at < count; ++at) sorted.push_back(positions[at * stride]);
  if (!std::ranges::is_sorted(sorted)) std::ranges::sort(sorted);
  return std::ranges::adjacent_find(sorted) == sorted.end();
}

}  // namespace

bool scatters_apart(const Batch& batch, size_t member) {
  const Kernel& kernel = batch.kernel;
  const Word *const data = batch.data(member), *const layout = batch.extra.data() + batch.members[member].layout;
  for (size_t at = 0; at < kernel.operands.size(); ++at) {
    if (!kernel.operands[at].stored || kernel.operands[at].map != Map::Indexed) continue;
    const Walk written(layout, at);
    const Positions to(kernel, data, layout, at);
    if (!is_distinct(written, to, batch.members[member].count)) return false;
    for (size_t other = 0; other < kernel.operands.size(); ++other) {
      if (kernel.operands[other].map != Map::Indexed || data[other] != data[at]) continue;
      const Positions from(kernel, data, layout, other);
      const bool alike =
          from.base == to.base && from.is_long == to.is_long && from.step == to.step && from.bound == to.bound;
      if (!alike || !same_strides(from.walk, to.walk) || !same_strides(Walk(layout, other), written)) return false;
    }
  }
  return true;
}

}  // namespace fb
