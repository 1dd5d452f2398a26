#include <c10/util/ScopeExit.h>

#include "intercept/routes.h"
#include "record/random_ops.h"
#include "speculate/speculation.h"

namespace fb {

bool record_random_call(const Operator& op, BoxedCall& call) {
  if (fills_a_new_tensor(op, call.arguments())) {
    const auto restore = c10::make_scope_exit(
        [outer = std::exchange(is_filling_a_new_tensor, true)] { is_filling_a_new_tensor = outer; });
    return call.pass_on(), true;
  }
  if (speculation && op.role == Role::DrawsInPlace)
    return record_draw(op, call.arguments()), call.give_argument(0), true;
  return record_random_op(op, call.arguments()) && (call.give_argument(0), true);
}

}  // namespace fb
