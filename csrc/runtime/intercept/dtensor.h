// DTensor's handler runs with the recorder on, so that its ops on local shards are recorded.
#pragma once

#include "ops/call.h"

namespace fb {

inline bool is_dtensor(const at::Tensor& tensor) {
  const PyObject* const object = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  return object && std::strcmp(object->ob_type->tp_name, "DTensor") == 0;
}

inline thread_local bool in_dtensor_handler = false;

// The handler learns the shape of a result by making the call on fake tensors, for which no work need run.
inline bool dtensor_is_rehearsing() {
  using Modes = c10::impl::TorchDispatchModeTLS;
  return in_dtensor_handler && Modes::stack_len() == 1 && Modes::get_mode(c10::impl::TorchDispatchModeKey::FAKE);
}

inline bool is_rehearsal_tensor(const at::Tensor& tensor) {
  return in_dtensor_handler && tensor.has_storage() && tensor.storage().device_type() == c10::kMeta;
}

inline bool is_real_tensor(const at::Tensor& tensor) {
  return !is_rehearsal_tensor(tensor) && !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

// Hands the call to DTensor, so that its ops on the local shards are recorded. True if that has ended the call.
bool run_on_dtensors(const Operator& op, BoxedCall& call);

// Calls the handler as the dispatcher would, but with the recorder still on. The handler's Python is trusted.
void call_dtensor_handler(const Operator& op, BoxedCall& call);

// True if autograd makes the call as several others, which the recorder then sees.
bool decomposes(const Operator& op, const BoxedCall& call);

}  // namespace fb
