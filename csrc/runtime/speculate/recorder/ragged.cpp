// Guards stand-in sizes, and says which ops and views mean the same for every shape of a ragged class.
#include "speculate/recorder/ragged.h"

#include "record/record.h"
#include "speculate/recorder/recorder.h"

namespace fb {
namespace {

// A shape such as (-1, 1) names no size.
bool names_a_size(const c10::IValue& argument) {
  const auto is_size = [](const c10::IValue& x) { return !x.isInt() || std::abs(x.toInt()) != 1; };
  return argument.isList() && std::ranges::any_of(argument.toListRef(), is_size);
}

at::Tensor ragged_view(const at::Tensor& view) {
  using namespace torch::autograd;
  const at::Tensor copy = ProxyImpl::ragged_copy(*view.getIntrusivePtr(), view.getIntrusivePtr()->version_counter());
  if (!view.is_view()) return copy;
  return make_variable_differentiable_view(copy, ViewInfo(Variable(view._base()), nullptr, nullptr), {}, true,
                                           impl::get_view_autograd_meta(view)->get_creation_meta());
}

}  // namespace

template <class Answer>
Answer ProxyImpl::guarded(Answer answer) {
  if (speculation && !speculation->may_read_sizes) speculation->fail(reasons::kReadsSize);
  return answer;
}

IntArrayRef ProxyImpl::sizes_custom() const { return guarded(sizes_default()); }
IntArrayRef ProxyImpl::strides_custom() const { return guarded(strides_default()); }
int64_t ProxyImpl::dim_custom() const {
  const Value* const value = speculation && !speculation->may_read_sizes ? recorder()->find(unsafe_storage()) : nullptr;
  if (value && value->is_ragged && recorder()->kind_of(*value).is_flat()) speculation->fail(reasons::kNeedsRank);
  return dim_default();
}
int64_t ProxyImpl::numel_custom() const { return guarded(numel_default()); }
c10::SymIntArrayRef ProxyImpl::sym_sizes_custom() const { return guarded(sym_sizes_default()); }
c10::SymIntArrayRef ProxyImpl::sym_strides_custom() const { return guarded(sym_strides_default()); }
c10::SymInt ProxyImpl::sym_numel_custom() const { return guarded(sym_numel_default()); }
bool ProxyImpl::is_strides_like_custom(at::MemoryFormat format) const {
  return guarded(is_strides_like_default(format));
}

// All rows of a class agree on plain contiguity. Whether one is also channels-last depends on its sizes of 1.
c10::SymBool ProxyImpl::sym_is_contiguous_custom(at::MemoryFormat format) const {
  const c10::SymBool answer = sym_is_contiguous_default(format);
  return format == at::MemoryFormat::Contiguous ? answer : guarded(answer);
}

at::Tensor ProxyImpl::ragged_copy(const c10::TensorImpl& model, const c10::VariableVersion& version, bool may_change) {
  auto impl = c10::make_intrusive<ProxyImpl>(c10::Storage(model.unsafe_storage()), model.key_set(), model.dtype());
  copy_tensor_metadata(&model, impl.get(), version, may_change);
  impl->refresh_numel();
  impl->refresh_contiguous();
  at::Tensor copy(std::move(impl));
  set_ragged(copy, true);
  return copy;
}

c10::intrusive_ptr<c10::TensorImpl> ProxyImpl::shallow_copy_and_detach(const c10::VariableVersion& version,
                                                                       bool may_change) const {
  if (!matches_policy(SizesStridesPolicy::CustomSizes)) return TensorImpl::shallow_copy_and_detach(version, may_change);
  return ragged_copy(*this, version, may_change).getIntrusivePtr();
}

// Gives true if the op has a ragged operand.
bool Recorder::check_sizes(const Signature& signature, c10::ArrayRef<Argument> args,
                           c10::ArrayRef<const Layout*> layouts, const Layout& result) {
  const RowClass* kind = nullptr;
  bool has_fixed_sizes = false;
  bool is_simple = signature.shape == ShapeRule::Broadcast ||
                   (signature.shape == ShapeRule::Reduce && signature.dims.empty() && !signature.keepdim);
  for (size_t at = 0; at < args.size(); ++at) {
    if (!args[at].tensor) continue;
    const Value* const value = find(*args[at].tensor);
    if (value && value->is_ragged) {
      kind = &kind_of(*value);
      // The CPU reads an integer tensor of one element like a number, which matters beside a float of 16 bits.
      is_simple &=
          !c10::isIntegralType(signature.type.args[at].dtype, true) || !c10::isReducedFloatingType(signature.dtype);
    } else {
      has_fixed_sizes |= layouts[at]->count != 1;
      is_simple &= layouts[at]->sizes.empty();
    }
  }
  if (!kind) return false;
  if (has_fixed_sizes || result.count > kMostStandInElements || signature.shape >= ShapeRule::Gather)
    fail(reasons::kReadsSize);
  if (kind->is_flat() && !is_simple) fail(reasons::kNeedsRank);
  if (signature.shape != ShapeRule::Reduce && signature.shape != ShapeRule::Slicewise) return true;
  if (result.sizes.empty() && signature.min_numel <= 1) return true;
  const bool is_short = result_shape_of(signature, args, layouts).is_short;
  for (const RowSizes* sizes : kind->shapes) {
    const ResultShape own = result_shape_of(signature, args, {trace.layouts.of(sizes->real(*layouts[0]))});
    if (own.reason || own.is_short != is_short) fail(reasons::kReadsSize);
  }
  return true;
}

// Gives true if it has ended the call.
bool Recorder::run_ragged_view(const Operator& op, BoxedCall& call) {
  const c10::ArrayRef<c10::IValue> arguments = call.arguments();
  const bool is_view = op.access == Access::View || op.role == Role::Rebinds;
  if (!is_view || op.role == Role::Detaches || !call.any_tensor([&](const at::Tensor& x) { return is_ragged(x); }))
    return false;
  // `a.data = b` copies the sizes without asking for them, so `a` must guard them too.
  if (op.role == Role::Rebinds && !is_ragged(arguments[0].toTensor())) fail(reasons::kReadsSize);
  if (op.role != Role::Reshapes && op.role != Role::Permutes) {
    // A composite op is made of other calls. Any other may set sizes without reading one, as `as_strided` does.
    if (!op.composite && op.role != Role::Rebinds) fail(reasons::kReadsSize);
    return false;
  }
  const at::Tensor base = arguments[0].toTensor();
  if (call.any_tensor([&](const at::Tensor& x) { return !is_ragged(x) || find(x)->owner != find(base)->owner; }) ||
      call.needs_grad() ||
      (op.role == Role::Reshapes && (!base.is_contiguous() || std::ranges::any_of(arguments, names_a_size)))) {
    fail(reasons::kReadsSize);
  }
  if (kind_of(*find(base)).is_flat()) fail(reasons::kNeedsRank);
  const ReadingSizes reading;
  try {
    call.run_plainly();
  } catch (const std::exception&) {
    fail(reasons::kReadsSize);  // The real sizes may fit, and the code could catch the error.
  }
  if (const at::Tensor& view = call.arguments()[0].toTensor(); !view.is_same(base)) call.give(ragged_view(view));
  return true;
}

}  // namespace fb
