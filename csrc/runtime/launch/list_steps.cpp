// The batching rule of torch's fused optimizer steps: the rows' tensors are joined into lists, for one call.
#include "core/tensors.h"
#include "launch/opaque.h"

namespace fb {
namespace {

bool is_listed(const OpaqueCall& call, const OpaqueCall::Operand& operand) {
  return call.arguments[operand.argument].isList();
}

// A tensor outside the lists, such as a rate, serves a whole call.
bool can_join(const CallRow& a, const CallRow& b) {
  for (size_t at = 0; at < a.operands.size(); ++at) {
    if (!is_listed(*a.call, a.call->operands[at]) && a.operands[at] != b.operands[at]) return false;
  }
  return true;
}

int64_t run_list_steps(std::span<const CallRow* const> rows, Delivery) {
  int64_t calls = 0;
  for (auto row = rows.begin(); row != rows.end(); ++calls) {
    const CallRow& first = **row;
    torch::jit::Stack stack = first.call->bind(first.operands, first.numbers);
    while (++row != rows.end() && can_join(first, **row)) {
      for (size_t at = 0; at < first.operands.size(); ++at) {
        const OpaqueCall::Operand& x = (*row)->call->operands[at];
        if (!is_listed(*first.call, x)) continue;
        stack[x.argument].toList().push_back(tensor_at((*row)->operands[at], x.dtype, x.device, x.geometry));
      }
    }
    first.call->handle.callBoxed(stack);
  }
  return calls;
}

}  // namespace

bool describe_list_step(OpaqueCall& call) {
  const OpaqueCall::Operand& first = call.operands[0];
  if (!is_usual_float(first.dtype) || !is_dense(first.geometry)) return false;
  OpaqueCall::Key key{word_of(&call.handle.operator_name())};
  for (const OpaqueCall::Operand& x : call.operands) {
    const std::string& name = call.handle.schema().arguments()[x.argument].name();
    const bool is_number = !is_listed(call, x) || name == "state_steps";
    const bool fits = is_number ? element_count(x.geometry.sizes) == 1 && x.dtype == c10::kFloat
                                : x.dtype == first.dtype && x.geometry.sizes == first.geometry.sizes &&
                                      (x.geometry.strides == first.geometry.strides ||
                                       (is_canonical(x.geometry) && is_canonical(first.geometry)));
    if (!fits || (x.device != call.device && name != "lr")) return false;
    key.append({Word(x.argument), Word(x.dtype), std::hash<c10::Device>()(x.device)});
  }
  // Flags, and floats that are too large to be free.
  for (const c10::IValue& value : call.arguments) {
    key.push_back(value.isBool() ? value.toBool() : value.isDouble() ? std::bit_cast<Word>(value.toDouble()) : 0);
  }
  call.rule = run_list_steps, call.batch_key = std::move(key);
  return true;
}

}  // namespace fb
