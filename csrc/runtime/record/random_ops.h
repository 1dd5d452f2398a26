// Records random calls, where a back end's kernels can draw the numbers. See foreach_backend/backends/random_ops.py.
#pragma once

#include "core/backend.h"
#include "core/python.h"
#include "record/operator.h"

namespace fb {

// Gives nothing unless the operator is one of our own pure random ops.
std::optional<RandomOp> random_op_of(const Operator& op);

// A new, contiguous tensor with the numbers that begin at `state`.
at::Tensor draw_by_aten(RandomOp random_op, const at::Tensor& like, const c10::Scalar& a, const c10::Scalar& b,
                        PhiloxState state);

// None of the following may be called with the trace's lock.

// True for `rand_like` and its kin, where ATen fills a new tensor by a call that may be recorded.
bool fills_a_new_tensor(const Operator& op, c10::ArrayRef<c10::IValue> arguments);
inline thread_local bool is_filling_a_new_tensor = false;

// For `uniform_` and its kin. False, with the generator as it was, if the call is left to ATen.
bool record_random_op(const Operator& op, c10::ArrayRef<c10::IValue> arguments);

// The same in a speculation, which it fails if it must.
void record_draw(const Operator& op, c10::ArrayRef<c10::IValue> arguments);

// For the commit of such a draw: one makes it, and the other moves its generator on for a kernel to make it.
void fill_at_random(const Operator& op, torch::jit::Stack arguments);
PhiloxState reserve_for_kernel(c10::ArrayRef<c10::IValue> arguments, int64_t count, c10::Device device);

void bind_random_ops(py::module_& module);

}  // namespace fb
