// What must be done for a call that PyTorch will run itself. All of this needs the trace's lock, but for counting.
#pragma once

#include "record/plain.h"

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

// In a speculation this fails it.
template <class Operands>
void count_unfused(const char* name, const Reason* reason, const Operands& operands, int64_t ops = 1) {
  if (speculation) speculation->fail(name, reason);
  if (!events::listening) return;
  const events::Site cause = reason == reasons::kAlone ? own_blocks->predictor.cause() : events::Site();
  events::left_unfused(name, reason, events::current_site(), ops, bytes_in(operands), cause);
}

inline void flush_for_arguments(const Operator& op, c10::ArrayRef<Argument> args) {
  for (size_t at = 0; at < args.size(); ++at) {
    if (args[at].tensor)
      flush_for_access(*args[at].tensor, int(at) == op.destination ? Access::ReadWrite : Access::Read);
    for (const at::Tensor* item : args[at].list) flush_for_access(*item, Access::Read);
  }
}

inline void flush_if_it_waits(const Operator& op, const BoxedCall& call) {
  if (op.waits && call.uses_streams()) Trace::get().flush_streams();
}

}  // namespace fb
