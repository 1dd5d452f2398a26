// What the boxed kernel, the unboxed ones and the fast paths share.
#pragma once

#include "intercept/block.h"
#include "record/plain.h"

namespace fb {

// True if this thread records, and nothing but autograd and ATen's own kernels stand between the recorder and the
// device.
bool is_direct(c10::DispatchKeySet keys);

// Records the call, or else readies its tensors for PyTorch and returns false. Needs the trace's lock. A call that may
// be opaque, and has no kernel, goes to `as_opaque`, which gives a reason unless it has taken care of it.
bool record_or_flush(Operator& op, c10::ArrayRef<Argument> args, c10::ArrayRef<c10::IValue> options, at::Tensor& result,
                     c10::function_ref<const Reason*(const Reason*)> as_opaque);

// These are routes of a boxed call, and take the trace's lock as they need it. The first gives the reason if it leaves
// the call as it was. The others give true if they have ended it; if not, its tensors are ready for PyTorch.
const Reason* record_opaque_call(Operator& op, BoxedCall& call);
bool record_random_call(const Operator& op, BoxedCall& call);
bool record_foreach_call(Operator& op, BoxedCall& call);

// The fast path of a foreach call in a speculation, where each item is an op of its own row. It needs the trace's lock,
// and gives false, having recorded nothing, if any item needs the boxed route.
bool record_items(Operator& op, c10::ArrayRef<Argument> args, c10::ArrayRef<c10::IValue> options, size_t count,
                  std::vector<at::Tensor>& results);

void boxed_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// The rest is for a call that PyTorch will run itself. It needs the trace's lock, but for counting.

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
