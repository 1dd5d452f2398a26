#include "record/shapes.h"

#include "core/backend.h"

namespace fb {
namespace {

Outline of_reduction(const Signature& signature, const Form& form) {
  const int64_t ndim = form.sizes.size(), bound = std::max<int64_t>(ndim, 1);
  uint32_t reduced = signature.dims.empty() ? ~0u : 0;
  for (int64_t dim : signature.dims) {
    if (dim < -bound || dim >= bound || (reduced >> (dim + bound) % bound & 1)) return {reasons::kBadDimension};
    reduced |= 1u << (dim + bound) % bound;
  }
  Outline outline;
  int64_t extent = 1;
  for (int64_t dim = 0; dim < ndim; ++dim) {
    const bool goes = reduced >> dim & 1;
    if (goes) extent *= form.sizes[dim];
    if (!goes || signature.keepdim) outline.sizes.push_back(goes ? 1 : form.sizes[dim]);
  }
  if (std::min(extent, form.count) < signature.min_numel) return {reasons::kTooFewElements};
  outline.is_short = !outline.sizes.empty() && extent <= policy::kMaxShortSlice;
  return outline;
}

Outline of_product(const Signature& signature, c10::ArrayRef<const Form*> forms) {
  const bool adds = forms[2] != nullptr;
  const DimVector &a = forms[adds]->sizes, &b = forms[adds + 1]->sizes;
  const size_t rank = signature.rank;
  if (a.size() != rank || b.size() != rank || a[rank - 1] != b[rank - 2] || (rank == 3 && a[0] != b[0]))
    return {reasons::kBadSizes};
  Outline outline{nullptr, a};
  outline.sizes.back() = b.back();
  if (DimVector sizes = outline.sizes; adds && !(broadcast_into(sizes, forms[0]->sizes) && sizes == outline.sizes)) {
    return {reasons::kBadSizes};
  }
  const double work = double(forms[adds]->count) * b.back();
  if (work == 0 || work > backend_of(signature.device).max_product_work) return {reasons::kLargeProduct};
  return outline;
}

Outline of_indexing(ShapeRule rule, int64_t dim, c10::ArrayRef<const Form*> forms) {
  const DimVector &own = forms[0]->sizes, &index = forms[2]->sizes;
  const int64_t ndim = own.size();
  if (dim < -ndim || dim >= ndim) return {reasons::kBadDimension};
  dim = (dim + ndim) % ndim;
  const bool by_vector = rule == ShapeRule::Select || rule == ShapeRule::Place;
  if (int64_t(index.size()) != (by_vector ? 1 : ndim)) return {reasons::kBadSizes};
  DimVector visited = by_vector ? own : index;
  if (by_vector) visited[dim] = index[0];
  for (int64_t other = 0; other < ndim; ++other) {
    if (other != dim && visited[other] > own[other]) return {reasons::kBadSizes};
  }
  if (forms[3] && forms[3]->sizes != visited) return {reasons::kSourceOfOtherSize};
  if (forms[0]->count == 0 && forms[2]->count > 0) return {reasons::kEmptyIndexed};
  return {nullptr, rule >= ShapeRule::Scatter ? own : visited};
}

}  // namespace

Outline outline_of(const Signature& signature, c10::ArrayRef<Argument> args, c10::ArrayRef<const Form*> forms) {
  switch (signature.shape) {
    case ShapeRule::Stack:
      return {nullptr, {int64_t(args[0].list.size())}};
    case ShapeRule::Dot:
      return {forms[0]->sizes.size() == 1 && forms[0]->shape == forms[1]->shape ? nullptr : reasons::kBadSizes};
    case ShapeRule::Reduce:
      return of_reduction(signature, *forms[0]);
    case ShapeRule::Product:
      return of_product(signature, forms);
    default:
      // ATen lays out the result of a subscript like its operands.
      if (signature.op->subscript && signature.destination < 0 && !(forms[0]->canonical && forms[2]->canonical))
        return {reasons::kStridedSubscript};
      return of_indexing(signature.shape, args[1].number.integer, forms);
  }
}

}  // namespace fb
