// Records random calls, where a back end's kernels can draw the numbers. See foreach_backend/backends/random_ops.py.
#pragma once

#include "core/python.h"
#include "ops/random.h"

namespace fb {

// None of the following may be called with the trace's lock.

// True for `rand_like` and its kin, where ATen fills a new tensor by a call that may be recorded.
bool fills_a_new_tensor(const Operator& op, c10::ArrayRef<c10::IValue> arguments);
inline thread_local bool is_filling_a_new_tensor = false;

// For `uniform_` and its kin. False, with the generator as it was, if the call is left to ATen.
bool record_random_op(const Operator& op, c10::ArrayRef<c10::IValue> arguments);

// For the commit of a speculation's draw: one makes it, and the other moves its generator on for a kernel to make it.
void fill_at_random(const Operator& op, torch::jit::Stack arguments);
PhiloxState reserve_for_kernel(c10::ArrayRef<c10::IValue> arguments, int64_t count, c10::Device device);

void bind_random_ops(py::module_& module);

}  // namespace fb
