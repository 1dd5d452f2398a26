// Ops that are recorded as several others, or as another one.

#include "core/tensors.h"
#include "ops/operator.h"

namespace fb {
namespace {

using Values = c10::ArrayRef<c10::IValue>;
using Results = c10::SmallVector<c10::IValue, 2>;

// `x[mask] = number`, which ATen too turns into masked_fill_, but below the recorder.
bool is_masked_fill(Values arguments) {
  const Values indices = arguments[1].toListRef();
  if (indices.size() != 1 || !indices[0].isTensor() || arguments[3].toBool()) return false;
  const at::Tensor &self = arguments[0].toTensor(), &mask = indices[0].toTensor(), &value = arguments[2].toTensor();
  return self.defined() && mask.defined() && value.defined() && self.dim() > 0 && self.is_non_overlapping_and_dense() &&
         mask.scalar_type() == c10::kBool && mask.sizes() == self.sizes() && mask.device() == self.device() &&
         value.dim() == 0 && value.is_cpu() && value.dtype() == self.dtype();
}

Results fill_masked(Values arguments) {
  return {arguments[0].toTensor().masked_fill_(arguments[1].toListRef()[0].toTensor(), arguments[2].toTensor())};
}

// `cat` is a copy of each tensor into its part of the result.
bool can_concatenate(Values arguments) {
  const Values items = arguments[0].toListRef();
  if (items.size() < 2 || !items[0].toTensor().defined()) return false;
  const at::Tensor& first = items[0].toTensor();
  const int64_t rank = first.dim(), dim = arguments[1].toInt();
  // With four dimensions or five, ATen may choose a channels-last result.
  if (dim < -rank || dim >= rank || (rank > 3 && !(is_canonical(strided(first)) && first.size(-1) > 1))) return false;
  // Parts that interleave would be taken to overlap.
  if (element_count(first.sizes().slice(0, (dim + rank) % rank)) != 1) return false;
  return std::ranges::all_of(items, [&](const c10::IValue& item) {
    const at::Tensor& own = item.toTensor();
    bool alike = own.defined() && own.dim() == rank && own.dtype() == first.dtype() && own.device() == first.device();
    for (int64_t at = 0; alike && at < rank; ++at) alike = own.size(at) == first.size(at) || at == (dim + rank) % rank;
    return alike;
  });
}

Results concatenate(Values arguments) {
  const Values items = arguments[0].toListRef();
  const at::Tensor& first = items[0].toTensor();
  const int64_t dim = (arguments[1].toInt() + first.dim()) % first.dim();
  DimVector sizes(first.sizes());
  sizes[dim] = 0;
  for (const c10::IValue& item : items) sizes[dim] += item.toTensor().size(dim);
  const at::Tensor result = at::empty(sizes, first.options());
  int64_t offset = 0;
  for (const c10::IValue& item : items) {
    const at::Tensor& own = item.toTensor();
    tensor_on(result.storage(), result.scalar_type(), {own.sizes(), result.strides()}, offset).copy_(own);
    offset += own.size(dim) * result.stride(dim);
  }
  return {result};
}

// A reduction with two results is two reductions, which then share a kernel.
struct Reduction {
  Reduction(const c10::IValue& tensor, const c10::IValue& dim, const c10::IValue& keep)
      : self(tensor.toTensor()),
        dims(dim.isInt()    ? DimVector{dim.toInt()}
             : dim.isNone() ? DimVector()
                            : dim.toDimVector()),
        keepdim(keep.toBool()) {}

  // 0 if PyTorch might refuse the call, or a kernel its tensor.
  int64_t slice_length() const {
    const c10::ScalarType dtype = self.scalar_type();
    const bool is_real = c10::isIntegralType(dtype, false) || is_usual_float(dtype);
    if (!is_real || c10::isBarebonesUnsignedType(dtype) || self.numel() == 0 || self.dim() > kMaxDims) return 0;
    int64_t length = dims.empty() ? self.numel() : 1, seen = 0;
    for (int64_t dim : dims) {
      if (dim < -self.dim() || dim >= self.dim()) return 0;
      const int64_t bit = 1 << (dim + self.dim()) % self.dim();
      if (std::exchange(seen, seen | bit) & bit) return 0;
      length *= self.size(dim);
    }
    return length;
  }

  const at::Tensor& self;
  const DimVector dims;
  const bool keepdim;
};

bool has_extremes(Values x) { return Reduction(x[0], x[1], x[2]).slice_length() > 0; }

Results both_extremes(Values x) {
  const auto [self, dims, keepdim] = Reduction(x[0], x[1], x[2]);
  return {self.amin(dims, keepdim), self.amax(dims, keepdim)};
}

// The indices are an opaque op, which is dropped if nobody uses them.
template <bool kLargest>
Results extreme_and_index(Values x) {
  const auto [self, dims, keepdim] = Reduction(x[0], x[1], x[2]);
  if (kLargest) return {self.amax(dims, keepdim), self.argmax(dims[0], keepdim)};
  return {self.amin(dims, keepdim), self.argmin(dims[0], keepdim)};
}

// The arguments are (self, unbiased), (self, dim, unbiased, keepdim) or (self, dim, correction, keepdim).
std::pair<Reduction, c10::Scalar> read_spread(Values x) {
  const c10::IValue& given = x[x.size() / 2];
  const c10::Scalar correction = given.isNone() ? 1 : given.isBool() ? int(given.toBool()) : given.toScalar();
  return {x.size() == 2 ? Reduction(x[0], {}, false) : Reduction(x[0], x[1], x[3]), correction};
}

bool has_spread(Values x) {
  const auto [reduction, correction] = read_spread(x);
  return reduction.self.is_floating_point() && !correction.isComplex() &&
         reduction.slice_length() > std::max(correction.toDouble(), 0.0);
}

template <bool kRoot>
Results spread_and_mean(Values x) {
  const auto [reduction, correction] = read_spread(x);
  const auto& [self, dims, keepdim] = reduction;
  const IntArrayRef along = dims;
  return {kRoot ? at::std(self, along, correction, keepdim) : at::var(self, along, correction, keepdim),
          self.mean(along, keepdim)};
}

// ATen turns `einsum` into views and `bmm`. Where one factor is a vector, that is a product and a sum.
thread_local bool is_in_einsum = false;

Results einsum(Values x) {
  const auto restore = c10::make_scope_exit([outer = std::exchange(is_in_einsum, true)] { is_in_einsum = outer; });
  const std::vector<int64_t> path = x[2].isNone() ? std::vector<int64_t>() : x[2].toIntVector();
  return {at::compositeimplicitautograd::einsum(x[0].toStringRef(), x[1].toTensorVector(),
                                                x[2].isNone() ? at::OptionalIntArrayRef() : IntArrayRef(path))};
}

bool are_like_floats(const at::Tensor& a, const at::Tensor& b) {
  return is_usual_float(a.scalar_type()) && a.dtype() == b.dtype() && a.device() == b.device();
}

bool is_product_and_sum(Values x) {
  const at::Tensor &a = x[0].toTensor(), &b = x[1].toTensor();
  return is_in_einsum && are_like_floats(a, b) && a.numel() && b.numel() && (a.size(1) == 1 || b.size(2) == 1);
}

Results multiply_and_sum(Values x) {
  const at::Tensor &a = x[0].toTensor(), &b = x[1].toTensor();
  const bool is_row = a.size(1) == 1;
  const at::Tensor vector = (is_row ? a : b).transpose(1, 2).to(c10::promoteTypes(a.scalar_type(), c10::kFloat));
  return {(is_row ? b : a).mul(vector).sum(is_row ? 1 : 2, /*keepdim=*/true).to(a.scalar_type())};
}

// A product with an inner size of 1 adds nothing up, so it is a broadcast multiplication, whose result needs no memory.
// With other sizes of 1, or a batch in another order, the multiplication would give its result other strides.
template <int64_t kRank>
bool is_outer_product(Values x) {
  const at::Tensor &a = x[0].toTensor(), &b = x[1].toTensor();
  if (a.dim() != kRank || b.dim() != kRank || a.size(-1) != 1 || b.size(-2) != 1) return false;
  const bool is_in_order =
      kRank == 2 || (a.size(0) == b.size(0) && is_canonical(strided(a)) && is_canonical(strided(b)));
  return is_in_order && a.size(-2) > 1 && b.size(-1) > 1 && are_like_floats(a, b);
}

Results multiply(Values x) { return {x[0].toTensor().mul(x[1].toTensor())}; }

bool is_elementwise_bmm(Values x) { return is_outer_product<3>(x) || is_product_and_sum(x); }
Results elementwise_bmm(Values x) { return is_outer_product<3>(x) ? multiply(x) : multiply_and_sum(x); }

}  // namespace

const Composition* composition_of(const c10::OperatorName& name) {
  constexpr Composition kStdMean{has_spread, spread_and_mean<true>}, kVarMean{has_spread, spread_and_mean<false>};
  static const std::map<std::string, Composition> kKnown = {
      {"aten::index_put_", {is_masked_fill, fill_masked}},
      {"aten::cat", {can_concatenate, concatenate}},
      {"aten::aminmax", {has_extremes, both_extremes}},
      {"aten::max.dim", {has_extremes, extreme_and_index<true>}},
      {"aten::min.dim", {has_extremes, extreme_and_index<false>}},
      {"aten::std_mean", kStdMean},
      {"aten::std_mean.dim", kStdMean},
      {"aten::std_mean.correction", kStdMean},
      {"aten::var_mean", kVarMean},
      {"aten::var_mean.dim", kVarMean},
      {"aten::var_mean.correction", kVarMean},
      {"aten::einsum", {[](Values) { return true; }, einsum}},
      {"aten::mm", {is_outer_product<2>, multiply}},
      {"aten::bmm", {is_elementwise_bmm, elementwise_bmm}},
  };
  const auto found = kKnown.find(c10::toString(name));
  return found == kKnown.end() ? nullptr : &found->second;
}

}  // namespace fb
