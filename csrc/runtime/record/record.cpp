#include "record/record.h"

#include "core/blocks.h"
#include "core/tensors.h"
#include "record/sharing.h"
#include "trace/results.h"
#include "trace/speculation.h"

namespace fb {
namespace {

const Reason* list_type(c10::ArrayRef<const at::Tensor*> list, bool grad_mode, ArgType& type) {
  for (const at::Tensor* const& item : list) {
    const ArgType previous = type;
    if (const Reason* reason = type_of(*item, grad_mode, type)) return reason;
    const bool alike = &item == list.begin() || (previous.dtype == type.dtype && previous.device == type.device);
    if (type.kind != Kind::Scalar || !alike) return reasons::kUnsupportedStack;
  }
  type.kind = Kind::List;
  return nullptr;
}

class OpRecorder {
 public:
  OpRecorder(const Signature& signature, c10::ArrayRef<Argument> args)
      : trace_(Trace::get()),
        signature_(signature),
        args_(args),
        destination_(signature.destination < 0 ? nullptr : args[signature.destination].tensor) {}

  const Reason* record(at::Tensor& result) {
    if (!speculation_ && own_blocks && is_expected_alone()) return reasons::kAlone;
    if (Trace::idle()) trace_.layouts.trim();
    const Reason* reason = nullptr;
    if ((reason = check_memory()) || (reason = check_numbers()) || (reason = find_result_layout()) ||
        (reason = check_destination()) || (reason = check_divisor()) || (reason = check_indices())) {
      return reason;
    }
    const bool running_total =
        signature_.type.args[0].kind == Kind::Scalar && signature_.type.args[1].kind == Kind::Scalar;
    for (size_t at = 0; at < args_.size(); ++at) {
      if (args_[at].tensor) trace_.prepare(*args_[at].tensor, layouts_[at], false);
      for (const at::Tensor* item : args_[at].list) trace_.prepare(*item, trace_.layouts.of({}), true);
    }
    trace_.prepare_to_append(running_total ? nullptr : destination_, signature_.device);
    const bool is_ragged = speculation_ && speculation_->check_all_rows(signature_, args_, layouts_, *result_);
    if (speculation_) speculation_->admit(args_, {&destination_, destination_ ? 1u : 0u});
    for (const Slot& slot : signature_.lazy_slots) {
      const Argument& lazy = args_[slot.position];
      // The bounds of a lazy float say nothing of infinities and NaN, which no integer can hold.
      const bool must_be_finite = !slot.floating && lazy.tensor->is_floating_point();
      if (must_be_finite || lazy.number.real < slot.low || lazy.number.imag > slot.high) {
        speculation_->require(
            *lazy.tensor,
            {.low = slot.low, .high = slot.high, .may_be_infinite = slot.floating, .may_be_nan = slot.floating});
      }
    }
    if (!destination_) result = unallocated_tensor(*result_, signature_.dtype, signature_.device);
    if (!destination_ && speculation_) speculation_->add_result(result, is_ragged);
    append(result);
    if (destination_) bump_version(*destination_);
    return nullptr;
  }

 private:
  bool is_expected_alone() {
    context_ = own_blocks->predictor.advance(signature_.id);
    return !signature_.op->foreach && args_[0].tensor && own_blocks->predictor.expects_alone(args_[0].tensor->numel());
  }

  const Reason* check_memory() {
    for (size_t at = 0; at < args_.size(); ++at) {
      if (const at::Tensor* tensor = args_[at].tensor) {
        layouts_[at] = trace_.layouts.of(strided(*tensor));
        if (const Reason* reason = check_storage(*tensor, layouts_[at]->span)) return reason;
      }
      for (const at::Tensor* item : args_[at].list) {
        if (const Reason* reason = check_storage(*item, 1)) return reason;
      }
    }
    return nullptr;
  }

  const Reason* check_numbers() const {
    for (const Slot& slot : signature_.slots) {
      if (!args_[slot.position].number.fits(slot)) return reasons::kNumberOutOfRange;
    }
    return nullptr;
  }

  const Reason* find_result_layout() {
    if (signature_.shape == ShapeRule::Broadcast) return broadcast();
    const ResultShape result = result_shape_of(signature_, args_, layouts_);
    is_short_ = result.is_short;
    return result.reason ? result.reason : give(result.sizes);
  }

  const Reason* give(IntArrayRef sizes) {
    result_ = trace_.layouts.of(contiguous(sizes));
    return nullptr;
  }

  const Reason* broadcast() {
    // A tensor given as `out=` has no say. It is the last argument, and never the first.
    const size_t count = args_.size() - (signature_.destination > 0);
    bool simple = true;
    for (size_t at = 0; at < count; ++at) {
      const Layout* const layout = layouts_[at];
      if (!layout) continue;
      if (!result_ || result_->sizes.empty()) result_ = layout;
      simple = simple && layout->canonical && (layout == result_ || layout->sizes.empty());
    }
    if (simple && result_) return nullptr;
    DimVector sizes;
    std::array<Strided, kMaxArguments> operands;
    for (size_t at = 0; at < count; ++at) {
      if (layouts_[at]) operands[at] = *layouts_[at];
      if (!broadcast_into(sizes, operands[at].sizes)) return reasons::kBadBroadcast;
    }
    if (destination_) return give(sizes);
    result_ = trace_.layouts.of(result_geometry(signature_.stride_rule, sizes, operands, signature_.stride_inputs));
    return nullptr;
  }

  const Reason* check_destination() const {
    if (!destination_) return nullptr;
    const Layout* const layout = layouts_[signature_.destination];
    if (layout->shape != result_->shape) return reasons::kDestinationOfOtherSize;
    if (!layout->distinct) return reasons::kOverlapsItself;
    if (refuses_writes(*destination_)) return reasons::kInferenceTensor;
    for (size_t at = 0; at < args_.size(); ++at) {
      const at::Tensor* const other = args_[at].tensor;
      if (!other || int(at) == signature_.destination || !same_storage(other->storage(), destination_->storage()))
        continue;
      const ByteRange a = byte_range(*other, layouts_[at]->span), b = byte_range(*destination_, layout->span);
      const bool identical = signature_.shape == ShapeRule::Broadcast && a == b && layouts_[at] == layout &&
                             other->dtype() == destination_->dtype();
      if (!identical && a.overlaps(b)) return reasons::kOverlapsOperand;
    }
    return nullptr;
  }

  const Reason* check_divisor() const {
    if (signature_.divisor < 0) return nullptr;
    const Argument& divisor = args_[signature_.divisor];
    if (!divisor.tensor) return divisor.number.integer == 0 ? reasons::kZeroDivisor : nullptr;
    trace_.flush_dependencies(divisor.tensor->storage(), kWholeStorage, false);
    const BareDispatch bare;
    // Promotion may narrow a 0-dim divisor to the other operand's dtype.
    const bool narrows = divisor.tensor->dim() == 0 && args_[0].tensor;
    const at::Tensor seen = narrows ? divisor.tensor->to(args_[0].tensor->scalar_type()) : *divisor.tensor;
    return seen.all().item<bool>() ? nullptr : reasons::kZeroDivisor;
  }

  const Reason* check_indices() const {
    if (signature_.shape < ShapeRule::Gather) return nullptr;
    if (!backend_of(signature_.device).reads_indices_on_host) {
      return destination_ && at::globalContext().deterministicAlgorithms() ? reasons::kDeterministic : nullptr;
    }
    const at::Tensor& index = *args_[2].tensor;
    const int64_t bound = args_[0].tensor->size(args_[1].number.integer), least = signature_.op->subscript ? -bound : 0;
    if (speculation_ && speculation_->is_symbolic(index)) {
      speculation_->require_index(index, least, bound - 1);
      return nullptr;
    }
    if (!speculation_) trace_.flush_dependencies(index.storage(), kWholeStorage, false);
    return stray_index(index.const_data_ptr(), index.itemsize(), *layouts_[2], least, bound) ? reasons::kBadIndex
                                                                                             : nullptr;
  }

  void append(const at::Tensor& result) {
    Op op{.signature = &signature_, .site = events::current_site(), .context = context_, .is_short = is_short_};
    for (size_t at = 0; at < args_.size(); ++at) {
      const Argument& arg = args_[at];
      if (arg.tensor) {
        op.operands[at] = trace_.view_of(*arg.tensor, layouts_[at]);
      } else if (!arg.list.empty()) {
        op.operands[at] = trace_.lists.size();
        trace_.lists.push_back(arg.list.size());
        const Layout* const scalar = trace_.layouts.of({});
        for (const at::Tensor* item : arg.list) trace_.lists.push_back(trace_.view_of(*item, scalar));
      } else if (arg.number.defined()) {
        op.operands[at] = trace_.numbers.size();
        trace_.numbers.push_back(arg.by_group == kNone ? arg.number : Number::of_integer(arg.by_group));
        if (arg.by_group != kNone) op.listed = at;
      }
    }
    op.output =
        destination_ ? op.operands[signature_.destination] : trace_.view_of(result, result_, /*unallocated=*/true);
    trace_.append(op);
  }

  Trace& trace_;
  Speculation* const speculation_ = speculation;
  const Signature& signature_;
  const c10::ArrayRef<Argument> args_;
  const at::Tensor* const destination_;
  std::array<const Layout*, kMaxArguments> layouts_ = {};
  const Layout* result_ = nullptr;
  Predictor::Context context_ = 0;
  bool is_short_ = false;
};

}  // namespace

const Reason* type_of(const at::Tensor& tensor, bool grad_mode, ArgType& type) {
  if (!is_ordinary(tensor)) return reasons::kUnsupportedTensor;
  if (tensor.unsafeGetTensorImpl()->autograd_meta() && ((grad_mode && tensor.requires_grad()) || has_tangent(tensor))) {
    return reasons::kNeedsGrad;
  }
  if (tensor.dim() > kMaxDims) return reasons::kTooManyDimensions;
  type = {tensor.dim() == 0 ? Kind::Scalar : Kind::Array, tensor.scalar_type(), tensor.device()};
  if (type.kind == Kind::Array && c10::isIntegralType(type.dtype, true) && span(strided(tensor)) == 1)
    type.kind = Kind::Single;
  return nullptr;
}

const Signature* identify(Operator& op, c10::ArrayRef<Argument> args, c10::ArrayRef<c10::IValue> options,
                          const Reason*& reason) {
  CallType type{{}, c10::get_default_dtype_as_scalartype()};
  const bool grad_mode = c10::GradMode::is_enabled();
  const ReadingSizes reading;
  for (size_t at = 0; at < args.size(); ++at) {
    const Argument& arg = args[at];
    reason = arg.strange ? reasons::kUnsupportedArgument : nullptr;
    if (arg.tensor) {
      reason = type_of(*arg.tensor, grad_mode, type.args[at]);
      if (arg.is_lazy) type.args[at].kind = Kind::Lazy;
    } else if (!arg.list.empty()) {
      reason = list_type(arg.list, grad_mode, type.args[at]);
    } else if (arg.number.defined()) {
      const bool scalars = type.args[0].kind == Kind::Scalar && type.args[1].kind == Kind::Scalar;
      const bool one = int(at) == op.unit && scalars && arg.number.type == c10::kLong && arg.number.integer == 1;
      const bool selects = int(at) == op.selector && arg.number.imag == 0;
      type.args[at] = {selects ? kind_of_value(arg.number.real) : one ? Kind::One : Kind::Number, arg.number.type};
    }
    if (reason) return nullptr;
  }
  const Signature& signature = signature_of(op, type, options);
  reason = signature.reason;
  return &signature;
}

const Reason* record(const Signature& signature, c10::ArrayRef<Argument> args, at::Tensor& result) {
  const events::Stopwatch recording;
  if (signature.reason) return signature.reason;
  const ReadingSizes reading;
  const auto as_it_is = [&] { return OpRecorder(signature, args).record(result); };
  const bool may_be_a_total = signature.op->accumulates && speculation;
  return may_be_a_total ? speculation->accumulate(signature, args, result, as_it_is) : as_it_is();
}

}  // namespace fb
