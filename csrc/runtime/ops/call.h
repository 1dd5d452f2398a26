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

  bool needs_grad() const;
  bool is_autocast() const { return keys.has_any(c10::autocast_dispatch_keyset); }
  bool is_in_the_table(const Operator& op) const;
  bool is_composed(const Operator& op) const;
  bool uses_streams() const;

  // As the op table orders them.
  void bind(const Operator& op, Arguments& bound) const;
  c10::SmallVector<c10::IValue, 6> options(const Operator& op) const;

  // Each of these ends the call.
  void pass_on() { handle.redispatchBoxed(below_recorder(keys), &stack); }  // the calls that it makes are recorded
  void run_plainly();
  void give(c10::IValue result);
  void give_all(c10::ArrayRef<c10::IValue> results);
  void give_argument(int index) { give(std::move(stack[base_ + index])); }

  const c10::OperatorHandle& handle;
  const c10::DispatchKeySet keys;
  torch::jit::Stack& stack;

 private:
  const size_t base_;
};

}  // namespace fb
