// The runtime's own random ops. They are pure, since they take a seed and an offset in place of a generator.
#pragma once

#include "core/backend.h"
#include "ops/operator.h"

namespace fb {

// By RandomOp.
constexpr const char* kRandomOpNames[] = {"foreach_backend::random_uniform", "foreach_backend::random_normal",
                                          "foreach_backend::random_bernoulli", "foreach_backend::random_integers"};

inline std::optional<RandomOp> random_op_of(const Operator& op) {
  const auto found = std::ranges::find(kRandomOpNames, op.handle.operator_name().name);
  return found == std::end(kRandomOpNames) ? std::nullopt : std::optional(RandomOp(found - kRandomOpNames));
}

// Gives a new, contiguous tensor with the numbers that begin at `state`.
inline at::Tensor draw_by_aten(RandomOp random_op, const at::Tensor& like, const c10::Scalar& a, const c10::Scalar& b,
                               PhiloxState state) {
  at::Generator generator =
      at::globalContext().getAcceleratorHooksInterface(like.device().type()).getNewGenerator(like.get_device());
  generator.set_current_seed(state.seed);
  generator.set_offset(state.offset);
  const at::Tensor values = like.new_empty(like.sizes());
  switch (random_op) {
    case RandomOp::Uniform:
      return values.uniform_(a.toDouble(), b.toDouble(), generator);
    case RandomOp::Normal:
      return values.normal_(a.toDouble(), b.toDouble(), generator);
    case RandomOp::Bernoulli:
      return values.bernoulli_(a.toDouble(), generator);
    default:
      return values.random_(a.toLong(), b.toLong(), generator);
  }
}

}  // namespace fb
