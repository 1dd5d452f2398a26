// Every ATen call in a block arrives here, unless it has a fast path or a kernel in unboxed.cpp.
#include "intercept/dispatch.h"

#include "intercept/dtensor.h"
#include "intercept/overrides.h"
#include "record/opaque.h"
#include "record/random_ops.h"
#include "record/record.h"
#include "schedule/flush.h"

namespace fb {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kUsualModes({DispatchKey::BackendSelect, DispatchKey::ADInplaceOrView, kRecordKey});

bool is_recording() { return wants_recording() && !TraceLock::held(); }

// Autograd's hooks on saved tensors count too: like a mode's handler, they run where the recorder cannot see.
bool under_other_mode() {
  return !kUsualModes.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_) ||
         (c10::GradMode::is_enabled() && !at::SavedTensorDefaultHooks::get_tls_state().stack.empty());
}

// `step += 1` on a counter that is read at once. It is one addition on the host, and needs no call of any kernel.
bool count_on_host(const Operator& op, c10::ArrayRef<Argument> args) {
  if (op.role != Role::AddsInPlace) return false;
  const at::Tensor& counter = *args[0].tensor;
  const Number &step = args[1].number, &alpha = args[2].number;
  if (counter.dim() > 0 || !counter.is_cpu() || counter.is_inference() || !fits_storage(counter, 1) ||
      step.type != c10::kLong || step.integer != 1 || alpha.type != c10::kLong || alpha.integer != 1) {
    return false;
  }
  const c10::ScalarType dtype = counter.scalar_type();
  if (dtype != c10::kFloat && dtype != c10::kDouble) return false;
  flush_for_access(counter, Access::ReadWrite);
  void* const value = counter.mutable_data_ptr();
  dtype == c10::kFloat ? ++*static_cast<float*>(value) : ++*static_cast<double*>(value);
  bump_version(counter);
  return true;
}

// A speculation batches the collectives that it can, so one that it leaves to this route is of the other kind.
const Reason* why_foreign(const std::string& name, Role role) {
  if (is_collective(role) && !speculation) return reasons::kCollective;
  const bool communicates = name.starts_with("_c10d_functional::") || name.starts_with("c10d::");
  return communicates ? reasons::kOtherCollective : reasons::kNotAten;
}

// A custom op or a collective may touch any memory.
void run_foreign(BoxedCall& call) {
  const std::string& name = call.handle.operator_name().name;
  if (!name.starts_with("profiler::") && !name.starts_with("prim::")) {
    const TraceLock lock;
    const Role role = name.starts_with("_c10d_functional::") ? operator_of(call.handle).role : Role::Other;
    // Torch follows a functional collective with two ops that only wait for it. Reports leave those out.
    if (speculation || (events::listening && role != Role::Waits))
      count_unfused(keep_text(name), why_foreign(name, role), call.arguments());
    Trace::get().flush_all();
  }
  call.run_plainly();
}

// PyTorch hides what a mode or a subclass does from the recorder, so nothing may be pending then.
void run_intercepted(const Operator& op, BoxedCall& call) {
  if (!under_other_mode() && run_on_dtensors(op, call)) return;
  lock_and_flush_all();
  if (op.counted) count_unfused(op.name, reasons::kIntercepted, call.arguments());
  call.run_plainly();
}

// Like a custom op, a user's kernel may touch any memory.
bool run_if_overridden(const Operator& op, BoxedCall& call) {
  {
    const TraceLock lock;
    const Reason* const reason = why_overridden(op);
    if (!reason) return false;
    if (op.counted || speculation) count_unfused(op.name, reason, call.arguments());
    Trace::get().flush_all();
  }
  call.run_plainly();
  return true;
}

// For an op that is not in the table.
void flush_by_access(const Operator& op, const BoxedCall& call, const Reason* reason) {
  const TraceLock lock;
  if (op.access == Access::Everything) {
    Trace::get().flush_all();
  } else if (op.access != Access::Metadata) {
    for_each_tensor(call.arguments(), [&](const at::Tensor& tensor) { flush_for_access(tensor, op.access); });
  }
  Trace::make_room();
  if (op.counted) count_unfused(op.name, reason, call.arguments());
  flush_if_it_waits(op, call);
}

// If it gives false, the tensors are ready for PyTorch.
bool record_single_call(Operator& op, BoxedCall& call) {
  at::Tensor result;
  Arguments bound;
  call.bind(op, bound);
  Returns returns;
  const auto as_opaque = [&](const Reason* why) { return record_opaque(op, call.arguments(), why, returns); };
  if (const TraceLock lock; !record_or_flush(op, bound.args, call.options(op), result, as_opaque)) {
    return flush_if_it_waits(op, call), false;
  }
  if (!returns.empty()) return call.give_all(returns), true;
  op.destination < 0 ? call.give(std::move(result)) : call.give_argument(op.parameters[op.destination].index);
  return true;
}

bool lacks_a_kernel(const Signature* signature, const Reason* reason) {
  return signature ? (signature->reason && !signature->refused) || reason == reasons::kLongSlice
                   : reason == reasons::kUnsupportedStack || reason == reasons::kUnsupportedArgument;
}

// The memory that the call lacks may be held by pending work.
void run_despite_shortage(BoxedCall& call) {
  const c10::SmallVector<c10::IValue, 8> arguments(call.arguments().begin(), call.arguments().end());
  try {
    return call.run_plainly();
  } catch (const c10::Error& error) {
    if (!is_shortage(error)) throw;
  }
  lock_and_flush_all();
  call.give_all(arguments);  // This puts them back on the stack.
  call.run_plainly();
}

void note_fresh(const at::Tensor& tensor) {
  constexpr size_t kMostFresh = 8;  // one iteration's buffers
  if (!own_blocks || !is_ordinary(tensor) || !tensor.storage().unique()) return;
  if (own_blocks->fresh.size() == kMostFresh) own_blocks->fresh.pop_front();
  own_blocks->fresh.push_back(tensor.storage().getWeakStorageImpl());
}

Operator& find_operator(const BoxedCall& call) {
  const TraceLock lock;
  return operator_of(call.handle);
}

}  // namespace

void boxed_kernel(const c10::OperatorHandle& handle, DispatchKeySet keys, torch::jit::Stack* stack) {
  BoxedCall call(handle, keys, *stack);
  if (!is_recording() || (dtensor_is_rehearsing() && !call.any_tensor(is_real_tensor))) return call.run_plainly();
  if (const std::string& name = handle.operator_name().name; !name.starts_with("aten::")) {
    const bool may_communicate = speculation &&
                                 (name.starts_with("_c10d_functional::") || name == "_dtensor::shard_dim_alltoall") &&
                                 !under_other_mode();
    return may_communicate && speculation->run_collective(find_operator(call), call) ? void() : run_foreign(call);
  }
  Operator& op = find_operator(call);
  if (may_have_overrides.load(std::memory_order_relaxed) && run_if_overridden(op, call)) return;
  if (under_other_mode() || keys.has(DispatchKey::Python)) return run_intercepted(op, call);
  if (speculation && speculation->run(op, call)) return;
  // Both kinds of op dispatch again for whatever work they do.
  if ((op.access == Access::View && !keys.has_any(kCompound)) || ((op.python || op.is_opaque) && call.is_autocast()))
    return call.pass_on();
  if (op.random && record_random_call(op, call)) return;
  if (call.is_composed(op)) return call.give_all(op.composition->run(call.arguments()));
  if (!call.is_in_the_table(op)) {
    const Reason* const reason = record_opaque_call(op, call);
    if (!reason) return;
    flush_by_access(op, call, reason);
  } else if (op.foreach ? record_foreach_call(op, call) : record_single_call(op, call)) {
    return;
  }
  const bool may_repeat = !Trace::idle() && !speculation && op.access <= Access::Read;
  may_repeat ? run_despite_shortage(call) : call.run_plainly();
  if (op.role == Role::LeavesEmpty && !call.handle.schema().is_mutable()) note_fresh(call.arguments()[0].toTensor());
}

const Reason* record_opaque_call(Operator& op, BoxedCall& call) {
  if (!op.is_opaque) return reasons::kNoFusedForm;
  Returns returns;
  if (const TraceLock lock; const Reason* reason = record_opaque(op, call.arguments(), reasons::kNoFusedForm, returns))
    return reason == reasons::kAlone && op.role != Role::Multiplies ? reasons::kNoFusedForm : reason;
  return call.give_all(returns), nullptr;
}

bool record_random_call(const Operator& op, BoxedCall& call) {
  if (fills_a_new_tensor(op, call.arguments())) {
    const auto restore = c10::make_scope_exit(
        [outer = std::exchange(is_filling_a_new_tensor, true)] { is_filling_a_new_tensor = outer; });
    call.pass_on();
    return true;
  }
  if (op.role != Role::DrawsInPlace || !record_random_op(op, call.arguments())) return false;
  call.give_argument(0);
  return true;
}

bool is_direct(DispatchKeySet keys) {
  return is_recording() && !keys.has_any(c10::autocast_dispatch_keyset) && !keys.has(DispatchKey::Python) &&
         !under_other_mode() && !may_have_overrides.load(std::memory_order_relaxed);
}

bool record_or_flush(Operator& op, c10::ArrayRef<Argument> args, c10::ArrayRef<c10::IValue> options, at::Tensor& result,
                     c10::function_ref<const Reason*(const Reason*)> as_opaque) {
  if (speculation && !speculation->any_symbolic(args)) {
    const auto tracked = [](const Argument& arg) { return arg.tensor && arg.tensor->requires_grad(); };
    if (c10::GradMode::is_enabled() && std::ranges::any_of(args, tracked)) speculation->fail(reasons::kNeedsGrad);
    return count_on_host(op, args) || (flush_for_arguments(op, args), false);
  }
  const Reason* reason = nullptr;
  const Signature* const signature = identify(op, args, options, reason);
  if (signature) reason = record(*signature, args, result);
  if (reason && op.is_opaque && lacks_a_kernel(signature, reason)) reason = as_opaque(reason);
  if (!reason || (reason == reasons::kAlone && count_on_host(op, args))) return true;
  count_unfused(op.name, reason, args);
  std::optional<ScopedCause> cause;
  if (reason == reasons::kAlone && own_blocks->predictor.cause().code) cause.emplace(own_blocks->predictor.cause());
  flush_for_arguments(op, args);
  if (op.destination < 0) Trace::make_room();
  return false;
}

}  // namespace fb
