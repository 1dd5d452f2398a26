#include "ops/call.h"

#include "ops/compositions.h"

namespace fb {

bool BoxedCall::needs_grad() const {
  return any_tensor([](const at::Tensor& tensor) {
    return (tensor.requires_grad() && c10::GradMode::is_enabled()) || has_tangent(tensor);
  });
}

bool BoxedCall::is_in_the_table(const Operator& op) const {
  if (!op.subscript) return op.python;
  const c10::ArrayRef<c10::IValue> indices = arguments()[1].toListRef();
  return indices.size() == 1 && indices[0].isTensor() && indices[0].toTensor().defined() &&
         indices[0].toTensor().itemsize() > 1;  // a mask is no index
}

bool BoxedCall::is_composed(const Operator& op) const {
  return op.composition && !is_autocast() &&
         !any_tensor([](const at::Tensor& tensor) { return !is_ordinary(tensor); }) && !needs_grad() &&
         op.composition->applies(arguments());
}

bool BoxedCall::uses_streams() const {
  const auto names_such_a_device = [](const c10::IValue& value) {
    return value.isDevice() && has_streams(value.toDevice());
  };
  return any_tensor([](const at::Tensor& tensor) { return has_streams(tensor.device()); }) ||
         std::ranges::any_of(arguments(), names_such_a_device);
}

void BoxedCall::bind(const Operator& op, Arguments& bound) const {
  for (const Operator::Parameter& parameter : op.parameters) {
    if (parameter.index < 0) {
      bound.args.emplace_back(parameter.fallback);
      continue;
    }
    const c10::IValue& value = stack[base_ + parameter.index];
    bound.add(parameter.in_list ? value.toListRef()[0] : value);
  }
}

c10::SmallVector<c10::IValue, 6> BoxedCall::options(const Operator& op) const {
  c10::SmallVector<c10::IValue, 6> values;
  for (int index : op.options) values.push_back(stack[base_ + index]);
  return values;
}

void BoxedCall::give(c10::IValue result) {
  stack.resize(base_);
  if (!handle.schema().returns().empty()) stack.push_back(std::move(result));
}

void BoxedCall::give_all(c10::ArrayRef<c10::IValue> results) {
  stack.resize(base_);
  stack.insert(stack.end(), results.begin(), results.end());
}

void BoxedCall::run_plainly() {
  const NotRecording plain;
  pass_on();
}

}  // namespace fb
