// One call of an operator whose arguments lie on the dispatcher's stack.
#pragma once

#include "core/blocks.h"
#include "core/tensors.h"
#include "ops/operator.h"

namespace fb {

template <class Visit>
void for_each_tensor(c10::ArrayRef<c10::IValue> values, Visit visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      if (value.toTensor().defined()) visit(value.toTensor());
    } else if (value.isList()) {
      for_each_tensor(value.toListRef(), visit);
    }
  }
}

inline c10::DispatchKeySet below_recorder(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kRecordKey);
}

// Tensors made of several others. Their views are built by code that writes raw memory.
constexpr c10::DispatchKeySet kCompound({c10::DispatchKey::NestedTensor, c10::DispatchKey::Sparse,
                                         c10::DispatchKey::SparseCsr, c10::DispatchKey::Quantized});

// Whatever runs the call or gives its result must not have the trace's lock.
class BoxedCall {
 public:
  BoxedCall(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack& stack)
      : handle(handle), keys(keys), stack(stack), base_(stack.size() - handle.schema().arguments().size()) {}

  // Once the call has run, these are its results.
  c10::ArrayRef<c10::IValue> arguments() const { return c10::ArrayRef<c10::IValue>(stack).slice(base_); }

  template <class Test>
  bool any_tensor(Test test) const {
    bool found = false;
    for_each_tensor(arguments(), [&](const at::Tensor& tensor) { found = found || test(tensor); });
    return found;
  }

  bool needs_grad() const {
    return any_tensor([](const at::Tensor& tensor) {
      return (tensor.requires_grad() && c10::GradMode::is_enabled()) || has_tangent(tensor);
    });
  }

  bool is_autocast() const { return keys.has_any(c10::autocast_dispatch_keyset); }

  bool is_in_the_table(const Operator& op) const {
    if (!op.subscript) return op.python;
    const c10::ArrayRef<c10::IValue> indices = arguments()[1].toListRef();
    return indices.size() == 1 && indices[0].isTensor() && indices[0].toTensor().defined() &&
           indices[0].toTensor().itemsize() > 1;  // a mask is no index
  }

  bool is_composed(const Operator& op) const {
    return op.composition && !is_autocast() &&
           !any_tensor([](const at::Tensor& tensor) { return !is_ordinary(tensor); }) && !needs_grad() &&
           op.composition->applies(arguments());
  }

  bool uses_streams() const {
    const auto names_such_a_device = [](const c10::IValue& value) {
      return value.isDevice() && has_streams(value.toDevice());
    };
    return any_tensor([](const at::Tensor& tensor) { return has_streams(tensor.device()); }) ||
           std::ranges::any_of(arguments(), names_such_a_device);
  }

  // As the op table orders them.
  void bind(const Operator& op, Arguments& bound) const {
    for (const Operator::Parameter& parameter : op.parameters) {
      if (parameter.index < 0) {
        bound.args.emplace_back(parameter.fallback);
        continue;
      }
      const c10::IValue& value = stack[base_ + parameter.index];
      bound.add(parameter.in_list ? value.toListRef()[0] : value);
    }
  }

  c10::SmallVector<c10::IValue, 6> options(const Operator& op) const {
    c10::SmallVector<c10::IValue, 6> values;
    for (int index : op.options) values.push_back(stack[base_ + index]);
    return values;
  }

  // Each of these ends the call.
  void pass_on() { handle.redispatchBoxed(below_recorder(keys), &stack); }  // the calls that it makes are recorded

  void run_plainly() {
    const NotRecording plain;
    pass_on();
  }

  void give(c10::IValue result) {
    stack.resize(base_);
    if (!handle.schema().returns().empty()) stack.push_back(std::move(result));
  }

  void give_all(c10::ArrayRef<c10::IValue> results) {
    stack.resize(base_);
    stack.insert(stack.end(), results.begin(), results.end());
  }

  void give_argument(int index) { give(std::move(stack[base_ + index])); }

  const c10::OperatorHandle& handle;
  const c10::DispatchKeySet keys;
  torch::jit::Stack& stack;

 private:
  const size_t base_;
};

}  // namespace fb
