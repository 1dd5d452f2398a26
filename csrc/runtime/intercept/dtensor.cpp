#include "intercept/dtensor.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/PyInterpreter.h>

#include "intercept/routes.h"

namespace fb {

bool run_on_dtensors(const Operator& op, BoxedCall& call) {
  if (call.any_tensor([](const at::Tensor& tensor) { return !is_ordinary(tensor) && !is_dtensor(tensor); }))
    return false;
  const bool decomposes =
      op.composite && call.keys.has_any(c10::autograd_dispatch_keyset) && (op.python || op.access == Access::View);
  const bool is_recordable = op.python || (op.is_opaque && !call.handle.schema().is_mutable());
  if (op.role == Role::Detaches || decomposes) return call.pass_on(), true;
  if (!is_recordable || op.composite || call.is_autocast() || call.needs_grad()) return false;

  // DTensor's handler is called as the dispatcher would call it, but with the recorder still on.
  if (op.destination >= 0) for_each_tensor(call.arguments()[op.parameters[op.destination].index], bump_version);
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                          c10::autocast_dispatch_keyset);
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(in_dtensor_handler, true)] { in_dtensor_handler = outer; });
  (*getPyInterpreter())->dispatch(call.handle, &call.stack);
  return true;
}

}  // namespace fb
