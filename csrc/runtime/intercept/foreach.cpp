// A foreach call is recorded as one op if its items are alike, and otherwise as an op for each. An odd item runs alone.
#include "intercept/dispatch.h"
#include "record/record.h"

namespace fb {
namespace {

c10::SmallVector<Argument, kMaxArguments> arguments_of(c10::ArrayRef<Argument> all, size_t item) {
  c10::SmallVector<Argument, kMaxArguments> args;
  for (const Argument& arg : all) args.push_back(arg.strange ? arg : arg.item(item));
  return args;
}

class ForeachCall {
 public:
  ForeachCall(Operator& op, BoxedCall& call) : op_(op), call_(call), options_(call.options(op)) {
    call.bind(op, bound_);
  }

  bool record() {
    std::vector<at::Tensor> results;
    {
      const TraceLock lock;
      if (!record_list(op_, bound_.args, options_, count_, results)) {
        if (const Reason* const reason = identify_items()) return leave_to_pytorch(reason), false;
      }
    }
    for (size_t item = 0; item < verdicts_.size(); ++item) {
      at::Tensor result;
      if (!record_item(item, result)) result = run_item(item);
      if (op_.destination < 0) results.push_back(std::move(result));
    }
    return call_.give(std::move(results)), true;
  }

 private:
  struct Verdict {
    const Signature* signature;
    const Reason* reason;
  };

  // 0 if the lists are empty or differ in length, which PyTorch refuses.
  size_t item_count() const {
    std::optional<size_t> count;
    for (const Operator::Parameter& parameter : op_.parameters) {
      if (!parameter.per_item) continue;
      const size_t length = call_.arguments()[parameter.index].toListRef().size();
      if (count.value_or(length) != length) return 0;
      count = length;
    }
    return count.value_or(0);
  }

  bool is_even_list() const {
    const at::Tensor* first = nullptr;
    return !call_.any_tensor([&](const at::Tensor& tensor) {
      if (!first) first = &tensor;
      return !is_ordinary(tensor) || tensor.dtype() != first->dtype() || tensor.device() != first->device() ||
             !tensor.is_non_overlapping_and_dense();
    });
  }

  // Gives a reason if PyTorch must have the whole call.
  const Reason* identify_items() {
    bool any = false;
    const Reason* reason = reasons::kRefused;
    std::optional<bool> is_even;
    for (size_t item = 0; item < count_; ++item) {
      const Signature* const signature = identify(op_, arguments_of(bound_.args, item), options_, reason);
      if (signature && signature->even_list && !is_even) is_even = is_even_list();
      if (is_even == false) return reasons::kUnevenList;
      if (reason == reasons::kNeedsGrad || (signature && signature->refused)) return reason;
      verdicts_.push_back({signature, reason});
      any |= !reason;
    }
    return any ? nullptr : reason;
  }

  void leave_to_pytorch(const Reason* reason) const {
    if (count_) count_unfused(op_.name, reason, call_.arguments(), count_);
    for_each_tensor(call_.arguments(), [](const at::Tensor& tensor) { flush_for_access(tensor, Access::ReadWrite); });
    flush_if_it_waits(op_, call_);
  }

  // If it gives false, the item's tensors are ready for PyTorch.
  bool record_item(size_t item, at::Tensor& result) const {
    const TraceLock lock;
    const auto args = arguments_of(bound_.args, item);
    const Verdict& verdict = verdicts_[item];
    const Reason* const reason = verdict.reason ? verdict.reason : fb::record(*verdict.signature, args, result);
    if (!reason) return true;
    count_unfused(op_.name, reason, c10::ArrayRef<Argument>(args));
    flush_for_arguments(op_, args);
    flush_if_it_waits(op_, call_);
    return false;
  }

  at::Tensor run_item(size_t item) const {
    torch::jit::Stack single = call_.arguments().vec();
    for (const Operator::Parameter& parameter : op_.parameters) {
      if (!parameter.per_item) continue;
      c10::impl::GenericList list(single[parameter.index].toList().elementType());
      list.push_back(single[parameter.index].toListRef()[item]);
      single[parameter.index] = std::move(list);
    }
    const NotRecording plain;
    call_.handle.callBoxed(single);
    return op_.destination < 0 ? single[0].toListRef()[0].toTensor() : at::Tensor();
  }

  Operator& op_;
  BoxedCall& call_;
  const c10::SmallVector<c10::IValue, 6> options_;
  const size_t count_ = item_count();
  Arguments bound_;
  std::vector<Verdict> verdicts_;  // none if the call is one op
};

}  // namespace

bool record_items(Operator& op, c10::ArrayRef<Argument> args, c10::ArrayRef<c10::IValue> options, size_t count,
                  std::vector<at::Tensor>& results) {
  c10::SmallVector<const Signature*, 32> signatures;
  for (size_t item = 0; item < count; ++item) {
    const auto own = arguments_of(args, item);
    const Reason* reason = nullptr;
    signatures.push_back(identify(op, own, options, reason));
    if (reason || signatures.back()->even_list || !speculation->any_symbolic(own) ||
        speculation->must_see(own, op.destination < 0 ? nullptr : own[op.destination].tensor)) {
      return false;
    }
  }
  results.resize(count);
  for (size_t item = 0; item < count; ++item) {
    if (const Reason* reason = record(*signatures[item], arguments_of(args, item), results[item]))
      speculation->fail(op.name, reason);
  }
  return true;
}

bool record_foreach_call(Operator& op, BoxedCall& call) { return ForeachCall(op, call).record(); }

}  // namespace fb
