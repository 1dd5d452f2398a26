// The decisions that the boxed and the unboxed kernels share.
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

void boxed_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack);

}  // namespace fb
