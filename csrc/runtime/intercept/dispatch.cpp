// Every ATen call in a block arrives here, unless it has a kernel in unboxed.cpp.
#include "intercept/dispatch.h"

#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/PyInterpreter.h>

#include "core/memory.h"
#include "intercept/compositions.h"
#include "intercept/dtensor.h"
#include "record/plain.h"
#include "record/random_ops.h"
#include "record/record.h"
#include "speculate/provenance.h"

namespace fb {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using torch::jit::Stack;

constexpr DispatchKeySet kUsualModes({DispatchKey::BackendSelect, DispatchKey::ADInplaceOrView, kRecordKey});

bool is_recording() { return wants_recording() && !TraceLock::held(); }

// Autograd's hooks on saved tensors count too: like a mode's handler, they run where the recorder cannot see.
bool under_other_mode() {
  return !kUsualModes.isSupersetOf(c10::impl::tls_local_dispatch_key_set().included_) ||
         (c10::GradMode::is_enabled() && !at::SavedTensorDefaultHooks::get_tls_state().stack.empty());
}

int64_t bytes_in(const at::Tensor& tensor) { return is_ordinary(tensor) ? tensor.nbytes() : 0; }

int64_t bytes_in(c10::ArrayRef<c10::IValue> values) {
  int64_t bytes = 0;
  for_each_tensor(values, [&](const at::Tensor& tensor) { bytes += bytes_in(tensor); });
  return bytes;
}

int64_t bytes_in(c10::ArrayRef<Argument> args) {
  int64_t bytes = 0;
  for (const Argument& arg : args) bytes += arg.tensor ? bytes_in(*arg.tensor) : 0;
  return bytes;
}

template <class Operands>
void count_unfused(const char* name, const char* reason, const Operands& operands, int64_t ops = 1) {
  if (trial) trial->fail(name, reason);
  if (!events::listening) return;
  const events::Site cause = reason == kAlone ? own_blocks->forecast.cause() : events::Site();
  events::left_unfused(name, reason, events::current_site(), ops, bytes_in(operands), cause);
}

void settle_arguments(const Operator& op, c10::ArrayRef<Argument> args) {
  for (size_t at = 0; at < args.size(); ++at) {
    if (args[at].tensor) settle_tensor(*args[at].tensor, int(at) == op.destination ? Access::ReadWrite : Access::Read);
    for (const at::Tensor* item : args[at].list) settle_tensor(*item, Access::Read);
  }
}

// `step += 1` on a counter that is read at once. It is one addition on the host, and needs no call of any kernel.
bool count_on_host(const Operator& op, c10::ArrayRef<Argument> args) {
  if (op.destination != 0 || op.foreach || std::strcmp(op.name, "add_") != 0) return false;
  const at::Tensor& counter = *args[0].tensor;
  const Number &step = args[1].number, &alpha = args[2].number;
  if (counter.dim() > 0 || !counter.is_cpu() || counter.is_inference() || !fits_storage(counter, 1) ||
      step.type != c10::kLong || step.integer != 1 || alpha.type != c10::kLong || alpha.integer != 1) {
    return false;
  }
  const c10::ScalarType dtype = counter.scalar_type();
  if (dtype != c10::kFloat && dtype != c10::kDouble) return false;
  settle_tensor(counter, Access::ReadWrite);
  void* const value = counter.mutable_data_ptr();
  dtype == c10::kFloat ? ++*static_cast<float*>(value) : ++*static_cast<double*>(value);
  bump_version(counter);
  return true;
}

class BoxedCall {
 public:
  BoxedCall(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack& stack)
      : handle_(handle), keys_(keys), stack_(stack), base_(stack.size() - handle.schema().arguments().size()) {}

  void run() {
    if (!is_recording() || (dtensor_is_rehearsing() && !any_tensor(is_real_tensor))) return run_plainly();
    if (!handle_.operator_name().name.starts_with("aten::")) return run_foreign();
    std::optional<TraceLock> lock(std::in_place);
    Operator& op = operator_of(handle_);
    if (under_other_mode() || keys_.has(DispatchKey::Python)) {
      lock.reset();
      return run_intercepted(op);
    }
    if (trial && ran_in_trial(op, lock)) return;
    // Both kinds of op dispatch again for whatever work they do.
    if ((op.access == Access::View && !keys_.has_any(kCompound)) ||
        (op.python && keys_.has_any(c10::autocast_dispatch_keyset))) {
      lock.reset();
      return pass_on();
    }
    if (op.random && ran_as_draw(op, lock)) return;
    if (is_composed(op)) {
      lock.reset();
      return give(op.composition->run(arguments()));
    }
    if (!is_in_the_table(op)) {
      settle_unknown(op);
    } else if (op.foreach ? record_items(op, lock) : record_whole(op)) {
      return;
    }
    settle_if_it_waits(op);
    const bool may_repeat = !Trace::idle() && !trial && op.access <= Access::Read;
    lock.reset();
    may_repeat ? run_despite_shortage() : run_plainly();
  }

 private:
  c10::ArrayRef<c10::IValue> arguments() const { return c10::ArrayRef<c10::IValue>(stack_).slice(base_); }

  void pass_on() { handle_.redispatchBoxed(below_recorder(keys_), &stack_); }

  void run_plainly() {
    const NotRecording plain;
    pass_on();
  }

  bool ran_as_draw(const Operator& op, std::optional<TraceLock>& lock) {
    lock.reset();
    if (fills_a_new_tensor(op, arguments())) {
      const auto restore = c10::make_scope_exit(
          [outer = std::exchange(is_filling_a_new_tensor, true)] { is_filling_a_new_tensor = outer; });
      return pass_on(), true;
    }
    if (record_draw(op, arguments())) return stack_.resize(base_ + 1), true;
    lock.emplace();
    return false;
  }

  // The memory that it lacks may be held by pending work.
  void run_despite_shortage() {
    const c10::SmallVector<c10::IValue, 8> kept(arguments().begin(), arguments().end());
    try {
      return run_plainly();
    } catch (const c10::Error& error) {
      if (!is_shortage(error)) throw;
    }
    settle_everything();
    stack_.resize(base_);
    stack_.insert(stack_.end(), kept.begin(), kept.end());
    run_plainly();
  }

  // Leaves to the usual path what may be recorded, and views.
  bool ran_in_trial(const Operator& op, std::optional<TraceLock>& lock) {
    const c10::FunctionSchema& schema = handle_.schema();
    if (op.random) trial->fail("it draws random numbers");
    if (op.access == Access::Everything || keys_.has_any(kCompound)) trial->fail(op.name, "it has no fused form");
    if (op.access <= Access::Metadata && (schema.is_mutable() || op.rebinds)) {
      if (op.access == Access::Metadata) trial->fail(op.name, "it has no fused form");
      trial->allow_rebinding(arguments()[0].toTensor());
    }
    // `torch.tensor` has just waited for the device, so looking at the values costs little.
    if (std::strcmp(op.name, "lift_fresh") == 0 && arguments()[0].toTensor().is_cuda()) {
      const c10::Storage& storage = arguments()[0].toTensor().storage();
      if (!trial->find(storage))
        trial->add({.storage = storage, .origin = Trial::Memory::kMade, .history = name_of_contents(storage)});
    }
    if (op.access == Access::View) return false;
    if (op.access != Access::Metadata && any_tensor([](const at::Tensor& x) { return trial->is_symbolic(x); })) {
      if (is_in_the_table(op) || is_composed(op)) return false;
      if (!op.counted && op.waits) trial->fail("it reads a tensor's value to the host");
      if (!op.composite) trial->fail(op.name, "it has no fused form");
      lock.reset();
      return pass_on(), true;
    }
    // Nothing here differs from row to row.
    if (op.access != Access::Metadata && needs_grad()) trial->fail(kNeedsGrad);
    c10::SmallVector<const at::Tensor*, 4> written;
    for (size_t at = 0; op.access != Access::Metadata && at < arguments().size(); ++at) {
      const c10::AliasInfo* const alias = schema.arguments()[at].alias_info();
      const bool write = schema.is_mutable() ? alias && alias->isWrite() : op.access != Access::Read && !op.python;
      for_each_tensor(arguments().slice(at, 1), [&](const at::Tensor& tensor) {
        trial->touch(tensor, write);
        if (write) written.push_back(&tensor);
      });
    }
    const auto names = names_of_call(*trial, op, arguments());
    const auto name_of = [&](size_t result) {
      return names.empty() ? 0 : op.foreach ? names[result % names.size()] : mixed(names[0], result);
    };
    for (size_t at = 0; at < written.size() && !names.empty(); ++at) {
      if (Trial::Memory* const memory = trial->find(*written[at]))
        memory->history = mixed(memory->history, name_of(at));
    }
    size_t results = 0;
    lock.reset();
    run_plainly();
    for_each_tensor(arguments(),
                    [&](const at::Tensor& result) { trial->add_if_new(result, op.leaves_empty, name_of(results++)); });
    return true;
  }

  // A custom op or a collective may touch any memory.
  void run_foreign() {
    const std::string& name = handle_.operator_name().name;
    if (name.compare(0, 10, "profiler::") != 0 && name.compare(0, 6, "prim::") != 0) {
      const TraceLock lock;
      Trace::get().settle_all();
      if (events::listening) count_unfused(keep_text(name), "it is not an ATen op", arguments());
    }
    run_plainly();
  }

  // PyTorch hides what a mode or a subclass does from the recorder, so nothing may be pending then.
  void run_intercepted(const Operator& op) {
    if (!under_other_mode() && holds_only_dtensors()) {
      if (std::strcmp(op.name, "detach") == 0) return pass_on();
      if (op.composite && keys_.has_any(c10::autograd_dispatch_keyset) && (op.python || op.access == Access::View))
        return pass_on();
      if (op.python && !op.composite && !keys_.has_any(c10::autocast_dispatch_keyset) && !needs_grad())
        return run_on_shards(op);
    }
    settle_everything();
    if (op.counted) count_unfused(op.name, "a dispatch mode, a transform or a tensor subclass handles it", arguments());
    run_plainly();
  }

  template <class Test>
  bool any_tensor(Test test) const {
    bool found = false;
    for_each_tensor(arguments(), [&](const at::Tensor& tensor) { found = found || test(tensor); });
    return found;
  }

  bool holds_only_dtensors() const {
    return !any_tensor([](const at::Tensor& tensor) { return !is_ordinary(tensor) && !is_dtensor(tensor); });
  }

  bool needs_grad() const {
    return any_tensor([](const at::Tensor& tensor) {
      return (tensor.requires_grad() && c10::GradMode::is_enabled()) || has_tangent(tensor);
    });
  }

  // Calls DTensor's handler as the dispatcher would, but with the recorder still on, so its local ops are recorded.
  void run_on_shards(const Operator& op) {
    if (op.destination >= 0) for_each_tensor(arguments()[op.parameters[op.destination].index], bump_version);
    const c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                            c10::autocast_dispatch_keyset);
    const auto restore =
        c10::make_scope_exit([outer = std::exchange(in_dtensor_handler, true)] { in_dtensor_handler = outer; });
    (*getPyInterpreter())->dispatch(handle_, &stack_);
  }

  bool is_in_the_table(const Operator& op) const {
    if (!op.subscript) return op.python;
    const c10::ArrayRef<c10::IValue> indices = arguments()[1].toListRef();
    return indices.size() == 1 && indices[0].isTensor() && indices[0].toTensor().defined() &&
           indices[0].toTensor().itemsize() > 1;  // a mask is no index
  }

  bool is_composed(const Operator& op) const {
    return op.composition && !keys_.has_any(c10::autocast_dispatch_keyset) &&
           !any_tensor([](const at::Tensor& tensor) { return !is_ordinary(tensor); }) && !needs_grad() &&
           op.composition->applies(arguments());
  }

  void settle_if_it_waits(const Operator& op) const {
    if (!op.waits) return;
    const auto names_cuda = [](const c10::IValue& value) { return value.isDevice() && value.toDevice().is_cuda(); };
    if (any_tensor([](const at::Tensor& x) { return x.is_cuda(); }) || std::ranges::any_of(arguments(), names_cuda)) {
      Trace::get().settle_streams();
    }
  }

  void settle_unknown(const Operator& op) {
    if (op.access == Access::Everything) {
      Trace::get().settle_all();
    } else if (op.access != Access::Metadata) {
      for_each_tensor(arguments(), [&](const at::Tensor& tensor) { settle_tensor(tensor, op.access); });
    }
    if (!Trace::idle()) Trace::get().make_room();
    if (op.counted) count_unfused(op.name, "it has no fused form", arguments());
  }

  void bind(const Operator& op, Arguments& bound) const {
    for (const Operator::Parameter& parameter : op.parameters) {
      if (parameter.index < 0) {
        bound.args.emplace_back(parameter.fallback);
        continue;
      }
      const c10::IValue& value = stack_[base_ + parameter.index];
      bound.add(parameter.in_list ? value.toListRef()[0] : value);
    }
  }

  c10::SmallVector<c10::IValue, 6> options(const Operator& op) const {
    c10::SmallVector<c10::IValue, 6> values;
    for (int index : op.options) values.push_back(stack_[base_ + index]);
    return values;
  }

  void give(c10::IValue result) {
    stack_.resize(base_);
    if (!handle_.schema().returns().empty()) stack_.push_back(std::move(result));
  }

  bool record_whole(Operator& op) {
    at::Tensor result;
    Arguments bound;
    bind(op, bound);
    if (!record_or_settle(op, bound.args, options(op), result)) return false;
    give(op.destination < 0 ? c10::IValue(std::move(result))
                            : std::move(stack_[base_ + op.parameters[op.destination].index]));
    return true;
  }

  // 0 if the lists are empty or differ in length, which PyTorch refuses.
  size_t item_count(const Operator& op) const {
    std::optional<size_t> count;
    for (const Operator::Parameter& parameter : op.parameters) {
      if (!parameter.per_item) continue;
      const size_t length = stack_[base_ + parameter.index].toListRef().size();
      if (count.value_or(length) != length) return 0;
      count = length;
    }
    return count.value_or(0);
  }

  bool is_even_list() const {
    const at::Tensor* first = nullptr;
    return !any_tensor([&](const at::Tensor& tensor) {
      if (!first) first = &tensor;
      return !is_ordinary(tensor) || tensor.dtype() != first->dtype() || tensor.device() != first->device() ||
             !tensor.is_non_overlapping_and_dense();
    });
  }

  // A foreach op whose items differ is recorded as one op per item. An odd item runs alone.
  bool record_items(Operator& op, std::optional<TraceLock>& lock) {
    const size_t count = item_count(op);
    const auto chosen = options(op);
    Arguments bound;
    bind(op, bound);
    if (std::vector<at::Tensor> made; record_list(op, bound.args, chosen, count, made))
      return give(std::move(made)), true;
    const auto item_of = [&](size_t item) {
      c10::SmallVector<Argument, kMaxArguments> args;
      for (const Argument& arg : bound.args) args.push_back(arg.strange ? arg : arg.item(item));
      return args;
    };
    std::vector<std::pair<const Signature*, const char*>> verdicts(count);
    bool any = false;
    const char* reason = "PyTorch refuses it";
    std::optional<bool> even;
    for (size_t item = 0; item < count; ++item) {
      const Signature* const signature = identify(op, item_of(item), chosen, reason);
      verdicts[item] = {signature, reason};
      any = any || !reason;
      if (signature && signature->even_list && !even) even = is_even_list();
      if (even == false) reason = "its list mixes dtypes or devices, or has a tensor with gaps";
      if (reason == kNeedsGrad || (signature && signature->refused) || even == false) {
        any = false;
        break;
      }
    }
    if (!any) {
      if (count) count_unfused(op.name, reason, arguments(), count);
      for_each_tensor(arguments(), [](const at::Tensor& tensor) { settle_tensor(tensor, Access::ReadWrite); });
      return false;
    }
    c10::List<at::Tensor> results;
    for (size_t item = 0; item < count; ++item) {
      const auto args = item_of(item);
      at::Tensor result;
      reason = verdicts[item].second ? verdicts[item].second : record(*verdicts[item].first, args, result);
      if (reason) {
        count_unfused(op.name, reason, c10::ArrayRef<Argument>(args));
        settle_arguments(op, args);
        settle_if_it_waits(op);
        lock.reset();
        result = run_item(op, item);
        lock.emplace();
      }
      if (op.destination < 0) results.push_back(std::move(result));
    }
    give(std::move(results));
    return true;
  }

  at::Tensor run_item(const Operator& op, size_t item) const {
    Stack single = arguments().vec();
    for (const Operator::Parameter& parameter : op.parameters) {
      if (!parameter.per_item) continue;
      c10::impl::GenericList list(single[parameter.index].toList().elementType());
      list.push_back(single[parameter.index].toListRef()[item]);
      single[parameter.index] = std::move(list);
    }
    const NotRecording plain;
    handle_.callBoxed(single);
    return op.destination < 0 ? single[0].toListRef()[0].toTensor() : at::Tensor();
  }

  const c10::OperatorHandle& handle_;
  const DispatchKeySet keys_;
  Stack& stack_;
  const size_t base_;
};

}  // namespace

bool is_direct(DispatchKeySet keys) {
  return is_recording() && !keys.has_any(c10::autocast_dispatch_keyset) && !keys.has(DispatchKey::Python) &&
         !under_other_mode();
}

bool record_or_settle(Operator& op, c10::ArrayRef<Argument> args, c10::ArrayRef<c10::IValue> options,
                      at::Tensor& result) {
  if (trial && !trial->any_symbolic(args)) {
    const auto tracked = [](const Argument& arg) { return arg.tensor && arg.tensor->requires_grad(); };
    if (c10::GradMode::is_enabled() && std::ranges::any_of(args, tracked)) trial->fail(kNeedsGrad);
    return settle_arguments(op, args), false;
  }
  const char* reason = nullptr;
  if (const Signature* signature = identify(op, args, options, reason)) reason = record(*signature, args, result);
  if (!reason || (reason == kAlone && count_on_host(op, args))) return true;
  count_unfused(op.name, reason, args);
  Trace& trace = Trace::get();
  if (reason == kAlone) trace.blamed = own_blocks->forecast.cause();
  const auto forgive = c10::make_scope_exit([&] { trace.blamed = {}; });
  settle_arguments(op, args);
  if (!Trace::idle() && op.destination < 0) trace.make_room();
  return false;
}

void boxed_kernel(const c10::OperatorHandle& handle, DispatchKeySet keys, Stack* stack) {
  BoxedCall(handle, keys, *stack).run();
}

}  // namespace fb
