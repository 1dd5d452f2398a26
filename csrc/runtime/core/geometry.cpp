#include "core/geometry.h"

namespace fb {
namespace {

// The dimensions longer than 1, by rising stride.
DimVector by_stride(Strided view) {
  DimVector dims;
  for (size_t dim = 0; dim < view.sizes.size(); ++dim) {
    if (view.sizes[dim] > 1) dims.push_back(dim);
  }
  std::ranges::sort(dims, {}, [&](int64_t dim) { return view.strides[dim]; });
  return dims;
}

bool is_packed(Strided view, IntArrayRef innermost_first) {
  int64_t expected = 1;
  for (int64_t dim : innermost_first) {
    if (view.sizes[dim] != 1 && view.strides[dim] != expected) return false;
    expected *= view.sizes[dim];
  }
  return true;
}

Geometry packed(IntArrayRef sizes, IntArrayRef innermost_first) {
  Geometry result{DimVector(sizes), DimVector(sizes.size())};
  int64_t stride = 1;
  for (int64_t dim : innermost_first) {
    result.strides[dim] = stride;
    stride *= sizes[dim];
  }
  return result;
}

DimVector row_major(size_t ndim) {
  DimVector dims(ndim);
  std::iota(dims.rbegin(), dims.rend(), 0);
  return dims;
}

Geometry preserved(Strided view) {
  if (is_dense(view)) return geometry_of(view);
  return {DimVector(view.sizes), DimVector(IntArrayRef(at::infer_dense_strides(view.sizes, view.strides)))};
}

// Positive if `outer` should lie inside `inner`, negative if not, and 0 if no operand has a preference.
int preference(c10::ArrayRef<Geometry> inputs, IntArrayRef sizes, int64_t inner, int64_t outer) {
  for (const Geometry& input : inputs) {
    const int64_t a = broadcast_stride(input, sizes, inner), b = broadcast_stride(input, sizes, outer);
    if (a == 0 || b == 0) continue;
    if (a != b) return a > b ? 1 : -1;
    if (sizes[inner] > sizes[outer]) return 1;
  }
  return 0;
}

// What TensorIterator gives an output that it allocates.
Geometry iterated(IntArrayRef sizes, c10::ArrayRef<Geometry> inputs) {
  const auto all = [&](auto test) { return std::ranges::all_of(inputs, test); };
  if (all([&](Strided input) { return same(input.sizes, sizes); })) {
    static constexpr int64_t kChannelsLast[] = {1, 3, 2, 0};
    if (all(is_contiguous)) return contiguous(sizes);
    if (sizes.size() == 4 && all([](Strided input) { return is_packed(input, kChannelsLast); })) {
      return packed(sizes, kChannelsLast);
    }
    if (all([&](Strided input) { return is_dense(input) && same(input.strides, inputs[0].strides); })) return inputs[0];
  }
  // The preference is not transitive, so the result depends on this very insertion sort.
  DimVector order = row_major(sizes.size());
  for (int next = 1; next < int(order.size()); ++next) {
    for (int moving = next, other = next - 1; other >= 0; --other) {
      const int verdict = preference(inputs, sizes, order[other], order[moving]);
      if (verdict < 0) break;
      if (verdict > 0) std::swap(order[other], order[std::exchange(moving, other)]);
    }
  }
  return order == row_major(sizes.size()) ? contiguous(sizes) : packed(sizes, order);
}

}  // namespace

bool is_contiguous(Strided view) {
  return element_count(view.sizes) == 0 || is_packed(view, row_major(view.sizes.size()));
}

bool is_dense(Strided view) { return element_count(view.sizes) == 0 || is_packed(view, by_stride(view)); }

std::optional<int64_t> stray_index(const void* data, int64_t itemsize, Strided view, int64_t least, int64_t bound) {
  if (element_count(view.sizes) == 0) return {};
  while (!view.sizes.empty() && (view.sizes.back() == 1 || view.strides.back() == 0)) {
    view = {view.sizes.slice(0, view.sizes.size() - 1), view.strides.slice(0, view.sizes.size() - 1)};
  }
  const int64_t count = view.sizes.empty() || view.strides[0] == 0 ? 1 : view.sizes[0];
  const int64_t step = count > 1 ? view.strides[0] * itemsize : 0;
  for (int64_t at = 0; at < count; ++at) {
    const void* const item = static_cast<const char*>(data) + at * step;
    if (view.sizes.size() > 1) {
      if (const auto stray = stray_index(item, itemsize, {view.sizes.slice(1), view.strides.slice(1)}, least, bound))
        return stray;
      continue;
    }
    const int64_t index = itemsize == 8 ? *static_cast<const int64_t*>(item) : *static_cast<const int32_t*>(item);
    if (index < least || index >= bound) return index;
  }
  return {};
}

bool has_distinct_elements(Strided view) {
  if (element_count(view.sizes) == 0) return true;
  int64_t last = 0;
  for (int64_t dim : by_stride(view)) {
    if (view.strides[dim] <= last) return false;
    last += (view.sizes[dim] - 1) * view.strides[dim];
  }
  return true;
}

bool broadcast_into(DimVector& sizes, IntArrayRef other) {
  if (other.size() > sizes.size()) sizes.insert(sizes.begin(), other.size() - sizes.size(), 1);
  int64_t* size = sizes.end() - other.size();
  for (int64_t wanted : other) {
    if (*size == 1) *size = wanted;
    if (*size++ != wanted && wanted != 1) return false;
  }
  return true;
}

Geometry contiguous(IntArrayRef sizes) {
  Geometry result{DimVector(sizes), DimVector(sizes.size())};
  int64_t stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0; stride *= std::max<int64_t>(sizes[dim], 1)) result.strides[dim] = stride;
  return result;
}

Geometry result_geometry(StrideRule stride_rule, IntArrayRef sizes, c10::ArrayRef<Strided> operands,
                         c10::ArrayRef<StrideInput> inputs) {
  if (stride_rule == StrideRule::Contiguous) return contiguous(sizes);
  if (stride_rule == StrideRule::Preserve) return preserved(operands[0]);
  c10::SmallVector<Geometry, 4> seen;
  for (const StrideInput& input : inputs) {
    const Strided view = operands[input.position];
    seen.push_back(input.converted ? preserved(view) : geometry_of(view));
  }
  return iterated(sizes, seen);
}

}  // namespace fb
