// Records calls on DTensors, and torch's functional collectives. A speculation issues no collective itself.

#include "intercept/dtensor.h"
#include "ops/own_ops.h"
#include "record/opaque.h"
#include "record/record.h"
#include "speculate/ir/ranks.h"
#include "speculate/recorder/recorder.h"

namespace fb {
namespace {

// Some ranks pad an operand, which copies it. So all ranks send a copy. Otherwise a later write to the operand would
// depend on the collective on some ranks only, and their plans would differ.
at::Tensor copy_to_send(const at::Tensor& operand) {
  const at::Tensor dense = operand.contiguous();
  const TraceLock lock;
  ArgType type;
  if (const Reason* reason = type_of(dense, c10::GradMode::is_enabled(), type)) speculation->fail(reason);
  return record_own(cast_signature(type, type.dtype), {dense});
}

// Autograd, which the handler is called past, would have given a view the version counter of its base.
void call_handler_and_link_views(const Operator& op, BoxedCall& call) {
  const std::vector<c10::Argument>& returns = call.handle.schema().returns();
  const bool is_view = op.access == Access::View && !returns.empty() && returns[0].alias_info();
  const at::Tensor base = is_view && call.arguments()[0].isTensor() ? call.arguments()[0].toTensor() : at::Tensor();
  call_dtensor_handler(op, call);
  if (!base.defined() || base.is_inference()) return;
  for_each_tensor(call.arguments(), [&](const at::Tensor& view) {
    if (!view.is_inference()) view.getIntrusivePtr()->set_version_counter(base.getIntrusivePtr()->version_counter());
  });
}

}  // namespace

bool Recorder::run_collective(Operator& op, BoxedCall& call) {
  if ((op.role != Role::Waits && !is_collective(op.role)) || !is_ordinary(call.arguments()[0].toTensor())) return false;
  if (op.role == Role::Waits) {
    const Value* const value = find(call.arguments()[0].toTensor());
    if (!value || (value->origin != Value::kMade && value->origin != Value::kStack)) return false;
    call.give_argument(0);
    return true;
  }
  if (op.role == Role::AllReduces && stacks.run(op, call)) return true;
  const at::Tensor& operand = call.arguments()[0].toTensor();
  if (!stacks.settle(operand)) fail(reasons::kJoinsRows);
  if (!is_symbolic(operand)) fail(op.name, reasons::kSendsShared);
  torch::jit::Stack arguments = call.arguments().vec();
  if (op.role != Role::AllToAlls) return call.give(record_collective(op, std::move(arguments))), true;
  // An all-to-all that moves a shard to another dimension is recorded as one on a matrix with a row for each rank.
  if (!arguments[3].isString()) fail(op.name, reasons::kUnsupportedSpelling);
  const int64_t joined = c10::maybe_wrap_dim(arguments[1].toInt(), operand.dim()),
                cut = c10::maybe_wrap_dim(arguments[2].toInt(), operand.dim()),
                ranks = place_in_group(arguments[3].toStringRef()).second;
  const at::Tensor parts = operand.unflatten(cut, {ranks, operand.size(cut) / ranks}).movedim(cut, 0);
  const at::Tensor arrived = record_collective(op, {parts.reshape({ranks, parts.numel() / ranks}), 0, 0, arguments[3]});
  call.give(
      arrived.view(parts.sizes()).movedim(0, joined).clone(c10::MemoryFormat::Contiguous).flatten(joined, joined + 1));
  return true;
}

at::Tensor Recorder::record_collective(Operator& op, torch::jit::Stack arguments) {
  arguments[0] = copy_to_send(arguments[0].toTensor());
  Returns returns;
  if (const TraceLock lock; const Reason* why = record_opaque(op, arguments, reasons::kUnsupportedSpelling, returns))
    fail(op.name, why);
  record.instructions.back().what = Collective{
      note_process_group(arguments.back().toStringRef(), arguments[0].toTensor().device()), makes_optional_collectives};
  return std::move(returns[0]).toTensor();
}

int Recorder::note_process_group(const std::string& name, c10::Device device) {
  if (has_draws_) fail(reasons::kDrawsAndCommunicates);
  std::vector<ProcessGroup>& groups = record.process_groups;
  const size_t group = std::ranges::find(groups, name, &ProcessGroup::first) - groups.begin();
  if (group == groups.size()) groups.emplace_back(name, device);
  return group;
}

// Even a view of a DTensor may communicate, so nothing that could compute reaches DTensor's handler unrecorded.
bool Recorder::run_on_dtensors(const Operator& op, BoxedCall& call) {
  if (!dtensor_type) return false;
  if (op.role == Role::Rebinds) fail(reasons::kRebindsDtensor);
  const bool reshapes_in_place = op.access == Access::View && call.handle.schema().is_mutable();
  if (reshapes_in_place) {
    const py::gil_scoped_acquire gil;
    allow_rebinding(local_tensor(to_python(at::Tensor(call.arguments()[0].toTensor())).ptr()));
  }
  if (reshapes_in_place || op.role == Role::Detaches || call.is_autocast() || decomposes(op, call)) {
    call.pass_on();
    return true;
  }
  if (op.random) fail(op.name, reasons::kRandomShards);
  if (op.access != Access::Metadata && call.needs_grad()) fail(reasons::kNeedsGrad);
  // DTensor would keep a lazy number in its cache.
  if (has_lazy_numbers() && std::ranges::any_of(call.arguments(), has_symbol)) fail(op.name, reasons::kNeedsRealNumber);
  run_in_a_chain(op, call, [&] { call_handler_and_link_views(op, call); });
  return true;
}

}  // namespace fb
