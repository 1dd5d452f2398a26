#include "intercept/dtensor.h"

#include "trace/speculation.h"
#include "watch/frames.h"

namespace fb {
namespace {

void bump_written(const Operator& op, const BoxedCall& call) {
  const c10::FunctionSchema& schema = call.handle.schema();
  for (size_t at = 0; op.role != Role::StepsLists && at < call.arguments().size(); ++at) {
    if (is_destination(schema.arguments()[at])) for_each_tensor(call.arguments()[at], bump_version);
  }
}

}  // namespace

void call_dtensor_handler(const Operator& op, BoxedCall& call) {
  bump_written(op, call);
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                          c10::autocast_dispatch_keyset);
  const auto restore = c10::make_scope_exit(
      [outer = std::exchange(in_dtensor_handler, true), watcher = std::exchange(frame_watcher, nullptr)] {
        in_dtensor_handler = outer, frame_watcher = watcher;
      });
  (*getPyInterpreter())->dispatch(call.handle, &call.stack);
}

bool decomposes(const Operator& op, const BoxedCall& call) {
  return op.composite && call.keys.has_any(c10::autograd_dispatch_keyset) &&
         !call.handle.hasKernelForAnyDispatchKey(keys_of_all_devices(&DeviceType::dense)) &&
         !call.handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
}

bool run_on_dtensors(const Operator& op, BoxedCall& call) {
  if (call.any_tensor([](const at::Tensor& tensor) { return !is_ordinary(tensor) && !is_dtensor(tensor); }))
    return false;
  if (speculation) return speculation->run_on_dtensors(op, call);
  const bool is_recordable = op.python || (op.is_opaque && !call.handle.schema().is_mutable());
  if (op.role == Role::Detaches || (decomposes(op, call) && (op.python || op.access == Access::View)))
    return call.pass_on(), true;
  if (!is_recordable || op.composite || call.is_autocast() || call.needs_grad()) return false;
  return call_dtensor_handler(op, call), true;
}

}  // namespace fb
