// The sizes of the result of an op that is not elementwise.
#include "core/backend.h"
#include "record/record.h"

namespace fb {
namespace {

ResultShape of_reduction(const Signature& signature, const Layout& layout) {
  const int64_t ndim = layout.sizes.size(), bound = std::max<int64_t>(ndim, 1);
  uint32_t reduced = signature.dims.empty() ? ~0u : 0;
  for (int64_t dim : signature.dims) {
    if (dim < -bound || dim >= bound || (reduced >> (dim + bound) % bound & 1)) return {reasons::kBadDimension};
    reduced |= 1u << (dim + bound) % bound;
  }
  ResultShape result;
  int64_t extent = 1;
  for (int64_t dim = 0; dim < ndim; ++dim) {
    const bool goes = reduced >> dim & 1;
    if (goes) extent *= layout.sizes[dim];
    if (!goes || signature.keepdim) result.sizes.push_back(goes ? 1 : layout.sizes[dim]);
  }
  if (std::min(extent, layout.count) < signature.min_numel) return {reasons::kTooFewElements};
  result.is_short = !result.sizes.empty() && extent <= policy::kMaxShortSlice;
  return result;
}

// All passes over a slice are one kernel's, so a long one is left to PyTorch.
ResultShape of_slicewise(const Signature& signature, const Layout& layout) {
  if (const Reason* reason = of_reduction(signature, layout).reason) return {reason};
  if (layout.sizes[(signature.dims[0] + layout.sizes.size()) % layout.sizes.size()] > policy::kMaxShortSlice)
    return {reasons::kLongSlice};
  return {nullptr, layout.sizes, true};
}

ResultShape of_indexing(ShapeRule rule, int64_t dim, c10::ArrayRef<const Layout*> layouts) {
  const DimVector &own = layouts[0]->sizes, &index = layouts[2]->sizes;
  const int64_t ndim = own.size();
  if (dim < -ndim || dim >= ndim) return {reasons::kBadDimension};
  dim = (dim + ndim) % ndim;
  const bool by_vector = rule == ShapeRule::Select || rule == ShapeRule::IndexCopy;
  if (int64_t(index.size()) != (by_vector ? 1 : ndim)) return {reasons::kBadSizes};
  DimVector visited = by_vector ? own : index;
  if (by_vector) visited[dim] = index[0];
  for (int64_t other = 0; other < ndim; ++other) {
    if (other != dim && visited[other] > own[other]) return {reasons::kBadSizes};
  }
  if (layouts[3] && layouts[3]->sizes != visited) return {reasons::kSourceOfOtherSize};
  if (layouts[0]->count == 0 && layouts[2]->count > 0) return {reasons::kEmptyIndexed};
  return {nullptr, rule >= ShapeRule::Scatter ? own : visited};
}

}  // namespace

ResultShape result_shape_of(const Signature& signature, c10::ArrayRef<Argument> args,
                            c10::ArrayRef<const Layout*> layouts) {
  switch (signature.shape) {
    case ShapeRule::Stack:
      return {nullptr, {int64_t(args[0].list.size())}};
    case ShapeRule::Dot:
      return {layouts[0]->sizes.size() == 1 && layouts[0]->shape == layouts[1]->shape ? nullptr : reasons::kBadSizes};
    case ShapeRule::Reduce:
      return of_reduction(signature, *layouts[0]);
    case ShapeRule::Slicewise:
      return of_slicewise(signature, *layouts[0]);
    default:
      // ATen lays out the result of a subscript like its operands.
      if (signature.op->subscript && signature.destination < 0 && !(layouts[0]->canonical && layouts[2]->canonical))
        return {reasons::kStridedSubscript};
      return of_indexing(signature.shape, args[1].number.integer, layouts);
  }
}

}  // namespace fb
