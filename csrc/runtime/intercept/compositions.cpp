#include "intercept/compositions.h"

#include <ATen/MethodOperators.h>
#include <ATen/ops/empty.h>

#include <map>

#include "core/tensors.h"

namespace fb {
namespace {

using Values = c10::ArrayRef<c10::IValue>;

// `x[mask] = number`, which ATen too turns into masked_fill_, but below the recorder.
bool is_masked_fill(Values arguments) {
  const Values indices = arguments[1].toListRef();
  if (indices.size() != 1 || !indices[0].isTensor() || arguments[3].toBool()) return false;
  const at::Tensor &self = arguments[0].toTensor(), &mask = indices[0].toTensor(), &value = arguments[2].toTensor();
  return self.defined() && mask.defined() && value.defined() && self.dim() > 0 && self.is_non_overlapping_and_dense() &&
         mask.scalar_type() == c10::kBool && mask.sizes() == self.sizes() && mask.device() == self.device() &&
         value.dim() == 0 && value.is_cpu() && value.dtype() == self.dtype();
}

c10::IValue fill_masked(Values arguments) {
  return arguments[0].toTensor().masked_fill_(arguments[1].toListRef()[0].toTensor(), arguments[2].toTensor());
}

// `cat` and `stack` are a copy of each tensor into its part of the result.
template <bool kStack>
bool can_join(Values arguments) {
  const Values items = arguments[0].toListRef();
  if (items.size() < 2 || !items[0].toTensor().defined()) return false;
  const at::Tensor& first = items[0].toTensor();
  const int64_t rank = first.dim() + kStack, dim = arguments[1].toInt();
  // With four dimensions or five, ATen may choose a channels-last result.
  if (first.dim() == 0 || dim < -rank || dim >= rank ||
      (rank > 3 && !(is_canonical(strided(first)) && first.size(-1) > 1)))
    return false;
  // Parts that interleave would be taken to overlap.
  if (element_count(first.sizes().slice(0, (dim + rank) % rank)) != 1) return false;
  return std::ranges::all_of(items, [&](const c10::IValue& item) {
    const at::Tensor& own = item.toTensor();
    bool alike =
        own.defined() && own.dim() == first.dim() && own.dtype() == first.dtype() && own.device() == first.device();
    for (int64_t at = 0; alike && at < first.dim(); ++at)
      alike = own.size(at) == first.size(at) || (!kStack && at == (dim + rank) % rank);
    return alike;
  });
}

template <bool kStack>
c10::IValue join(Values arguments) {
  const Values items = arguments[0].toListRef();
  const at::Tensor& first = items[0].toTensor();
  const int64_t rank = first.dim() + kStack, dim = (arguments[1].toInt() + rank) % rank;
  const auto length = [&](const c10::IValue& item) { return kStack ? 1 : item.toTensor().size(dim); };
  DimVector sizes(first.sizes());
  if (kStack) sizes.insert(sizes.begin() + dim, 0);
  sizes[dim] = 0;
  for (const c10::IValue& item : items) sizes[dim] += length(item);
  const at::Tensor result = at::empty(sizes, first.options());
  DimVector strides(result.strides());
  if (kStack) strides.erase(strides.begin() + dim);
  int64_t offset = 0;
  for (const c10::IValue& item : items) {
    const at::Tensor& own = item.toTensor();
    tensor_on(result.storage(), result.scalar_type(), {own.sizes(), strides}, offset).copy_(own);
    offset += length(item) * result.stride(dim);
  }
  return result;
}

// A product into `out=` is the product and a copy. The matrices are the last two of the first `kTensors` arguments.
template <size_t kTensors, int64_t kRank>
bool can_multiply_into(Values arguments) {
  const at::Tensor &a = arguments[kTensors - 2].toTensor(), &b = arguments[kTensors - 1].toTensor(),
                   &out = arguments.back().toTensor();
  const auto suits = [&](const c10::IValue& value) {
    const at::Tensor& own = value.toTensor();
    return own.defined() && own.dtype() == out.dtype() && own.device() == out.device() &&
           !same_storage(own.storage(), out.storage());
  };
  if (!out.defined() || !std::ranges::all_of(arguments.slice(0, kTensors), suits) || a.dim() != kRank ||
      b.dim() != kRank)
    return false;
  DimVector sizes(a.sizes());
  sizes.back() = b.size(-1);
  return same(out.sizes(), sizes) && out.is_non_overlapping_and_dense() &&
         double(a.numel()) * b.size(-1) <= backend_of(out.device()).max_product_work;
}

template <class Op>
c10::IValue multiply_into(Values x) {
  if constexpr (c10::guts::infer_function_traits_t<typename Op::schema>::number_of_parameters == 2) {
    return x.back().toTensor().copy_(Op::call(x[0].toTensor(), x[1].toTensor()));
  } else {
    return x.back().toTensor().copy_(
        Op::call(x[0].toTensor(), x[1].toTensor(), x[2].toTensor(), x[3].toScalar(), x[4].toScalar()));
  }
}

}  // namespace

const Composition* composition_of(const c10::OperatorName& name) {
  using namespace at::_ops;
  static const std::map<std::string, Composition> kKnown = {
      {"aten::index_put_", {is_masked_fill, fill_masked}},
      {"aten::cat", {can_join<false>, join<false>}},
      {"aten::stack", {can_join<true>, join<true>}},
      {"aten::mm.out", {can_multiply_into<2, 2>, multiply_into<mm>}},
      {"aten::bmm.out", {can_multiply_into<2, 3>, multiply_into<bmm>}},
      {"aten::addmm.out", {can_multiply_into<3, 2>, multiply_into<addmm>}},
      {"aten::baddbmm.out", {can_multiply_into<3, 3>, multiply_into<baddbmm>}},
  };
  const auto found = kKnown.find(c10::toString(name));
  return found == kKnown.end() ? nullptr : &found->second;
}

}  // namespace fb
