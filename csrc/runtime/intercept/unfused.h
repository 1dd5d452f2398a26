// What must be done for a call that PyTorch will run itself. All of this needs the trace's lock, but for counting.
#pragma once

#include "intercept/call.h"

namespace fb {

inline int64_t bytes_in(const at::Tensor& tensor) { return is_ordinary(tensor) ? tensor.nbytes() : 0; }

inline int64_t bytes_in(c10::ArrayRef<c10::IValue> values) {
  int64_t bytes = 0;
  for_each_tensor(values, [&](const at::Tensor& tensor) { bytes += bytes_in(tensor); });
  return bytes;
}

inline int64_t bytes_in(c10::ArrayRef<Argument> args) {
  int64_t bytes = 0;
  for (const Argument& arg : args) bytes += arg.tensor ? bytes_in(*arg.tensor) : 0;
  return bytes;
}

// In a trial this fails it.
template <class Operands>
void count_unfused(const char* name, const Reason* reason, const Operands& operands, int64_t ops = 1) {
  if (trial) trial->fail(name, reason);
  if (!events::listening) return;
  const events::Site cause = reason == reasons::kAlone ? own_blocks->forecast.cause() : events::Site();
  events::left_unfused(name, reason, events::current_site(), ops, bytes_in(operands), cause);
}

inline void settle_arguments(const Operator& op, c10::ArrayRef<Argument> args) {
  for (size_t at = 0; at < args.size(); ++at) {
    if (args[at].tensor) settle_tensor(*args[at].tensor, int(at) == op.destination ? Access::ReadWrite : Access::Read);
    for (const at::Tensor* item : args[at].list) settle_tensor(*item, Access::Read);
  }
}

inline void settle_if_it_waits(const Operator& op, const BoxedCall& call) {
  if (op.waits && call.uses_streams()) Trace::get().settle_streams();
}

}  // namespace fb
