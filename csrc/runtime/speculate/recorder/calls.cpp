// Decides what becomes of each call in a speculation. A call on constants runs at once, for all rows. A call on a
// symbolic tensor is recorded, or else fails the speculation.

#include "intercept/dispatch.h"
#include "record/opaque.h"
#include "record/random_ops.h"
#include "speculate/passes/replicas.h"
#include "speculate/recorder/numbers.h"
#include "speculate/rows/shards.h"

namespace fb {
namespace {

void check_rebinding(const Operator& op, const BoxedCall& call) {
  if (op.access > Access::Metadata || !(call.handle.schema().is_mutable() || op.role == Role::Rebinds)) return;
  if (op.access == Access::Metadata) speculation->fail(op.name, reasons::kNoFusedForm);
  recorder()->allow_rebinding(call.arguments()[0].toTensor());
}

int add_constant(const c10::Storage& storage) {
  return recorder()->add({.storage = storage, .origin = Value::kMade, .has_contents = true});
}

// `torch.tensor` has just waited for the device, so looking at the values costs little.
void adopt_literal(const at::Tensor& tensor) {
  if (!has_streams(tensor.device()) || recorder()->find(tensor.storage())) return;
  const int value = add_constant(tensor.storage());
  recorder()->record.values[value].recipe = recorder()->names[value].history = Names::of_contents(tensor.storage());
}

// A step may keep a total in a small tensor on the device. Putting back what that held would need a wait, so the ops
// that write it are recorded, as uniform ones.
void adopt_shared_destination(const Operator& op, const BoxedCall& call) {
  if (!recorder()->takes_totals() || op.destination < 0 || !call.is_in_the_table(op)) return;
  for_each_tensor(call.arguments()[op.parameters[op.destination].index], [](const at::Tensor& tensor) {
    if (!is_ordinary(tensor) || !has_streams(tensor.device()) || recorder()->find(tensor) ||
        tensor.storage().nbytes() > policy::kMaxCounterBytes) {
      return;
    }
    const int value = recorder()->add(
        {tensor.storage(), Value::kCounter, Owner::uniform(), /*is_symbolic=*/true, /*has_contents=*/true});
    recorder()->names[value].history = word_of(tensor.storage().unsafeGetStorageImpl());
  });
}

// Gives the result of `equal` or `allclose`, which becomes a guard.
bool are_all_alike(c10::ArrayRef<c10::IValue> x) {
  const at::Tensor &a = x[0].toTensor(), &b = x[1].toTensor();
  if (x.size() > 2) return read_truth(a.isclose(b, x[2].toDouble(), x[3].toDouble(), x[4].toBool()).all());
  if (a.device() != b.device()) speculation->fail(reasons::kMovesData);
  return same(a.sizes(), b.sizes()) && read_truth(a.eq(b).all());
}

// This is how ATen computes `torch.normal(means, deviation)`.
at::Tensor add_noise(c10::ArrayRef<c10::IValue> x) {
  const at::Tensor& means = x[0].toTensor();
  at::Tensor noise;
  {
    const auto restore = c10::make_scope_exit(
        [outer = std::exchange(is_filling_a_new_tensor, true)] { is_filling_a_new_tensor = outer; });
    noise = means.new_empty(means.sizes()).normal_(0, x[1].toDouble(), x[2].toOptional<at::Generator>());
  }
  return noise.add_(means);
}

// The step of a `fused=True` optimizer takes lists. Each position of those is recorded as an op of its own row, and the
// batching rule joins them again when they run.
void record_list_step(Operator& op, BoxedCall& call) {
  const c10::ArrayRef<c10::IValue> lists = call.arguments();
  const c10::ArrayRef<c10::IValue> parameters = lists[0].toListRef();
  const auto is_uneven = [&](const c10::IValue& x) {
    return x.isList() && !x.toListRef().empty() && x.toListRef().size() != parameters.size();
  };
  if (parameters.empty() || std::ranges::any_of(lists, is_uneven)) speculation->fail(op.name, reasons::kBadSizes);
  for (size_t at = 0; at < parameters.size(); ++at) {
    const at::Tensor &own = parameters[at].toTensor(), &first = parameters[0].toTensor();
    if (own.dtype() != first.dtype() || own.device() != first.device())
      speculation->fail(op.name, reasons::kUnevenList);
    torch::jit::Stack arguments = lists.vec();
    for (c10::IValue& value : arguments) {
      if (value.isList() && !value.toListRef().empty())
        value = c10::List<at::Tensor>({value.toListRef()[at].toTensor()});
    }
    Returns returns;
    if (const TraceLock lock; const Reason* reason = record_opaque(op, arguments, reasons::kUnevenList, returns))
      speculation->fail(op.name, reason);
  }
  call.give_all({});
}

// Where other ranks take a part of a tensor, a rank with an empty shard calls `new_zeros` on it. That is recorded as a
// copy of none of its elements, so that it depends on the same collectives as on the other ranks.
bool record_empty_shard(const Operator& op, BoxedCall& call) {
  const c10::ArrayRef<c10::IValue> x = call.arguments();
  if (recorder()->record.process_groups.empty() || op.role != Role::MakesNewZeros ||
      !speculation->is_symbolic(x[0].toTensor()) || !x[2].isNone() || !x[4].isNone()) {
    return false;
  }
  const at::Tensor& model = x[0].toTensor();
  const DimVector sizes = x[1].toDimVector();
  if (sizes.empty() || std::ranges::min(sizes) != 0) return false;
  const at::Tensor none = tensor_on(model.storage(), model.scalar_type(), contiguous(sizes));
  call.give(none.clone());
  return true;
}

// Nothing in this call differs from row to row. The speculation learns what it reads, writes and makes.
void run_once_for_all_rows(const Operator& op, BoxedCall& call) {
  const c10::FunctionSchema& schema = call.handle.schema();
  if (op.access != Access::Metadata && call.needs_grad()) speculation->fail(reasons::kNeedsGrad);
  c10::SmallVector<const at::Tensor*, 4> written;
  for (size_t at = 0; op.access != Access::Metadata && at < call.arguments().size(); ++at) {
    const c10::AliasInfo* const alias = schema.arguments()[at].alias_info();
    const bool write = schema.is_mutable() ? alias && alias->isWrite() : op.access != Access::Read && !op.python;
    for_each_tensor(call.arguments().slice(at, 1), [&](const at::Tensor& tensor) {
      speculation->touch(tensor, write);
      if (write) written.push_back(&tensor);
    });
  }
  const auto names = recorder()->names.of_call(op, call.arguments());
  const auto name_of = [&](size_t result) {
    return names.empty() ? 0 : op.foreach ? names[result % names.size()] : mixed(names[0], result);
  };
  // Only DTensors make that worth knowing, and constants on the CPU are named by their contents.
  const Word recipe = dtensor_type && !names.empty() ? recipe_of(recorder()->record, op, call.arguments()) : 0;
  for (size_t at = 0; at < written.size() && !names.empty(); ++at) {
    const int value = recorder()->record.find(written[at]->storage());
    if (value == kNone) continue;
    recorder()->names[value].history = mixed(recorder()->names[value].history, name_of(at));
    Word& own = recorder()->record.values[value].recipe;
    own = own && recipe ? mixed(own, recipe + at) : 0;
  }
  size_t results = 0;
  call.run_plainly();
  for_each_tensor(call.arguments(), [&](const at::Tensor& result) {
    const Word history = name_of(results++);
    if (!is_ordinary(result) || result.use_count() > 1 || !result.storage().unique() || !result.storage().resizable())
      return;
    // An audit compares what new tensors hold, which must not be whatever happened to lie in their memory.
    if (op.role == Role::LeavesEmpty && result.is_cpu() && result.storage().nbytes())
      std::memset(result.storage().mutable_data(), 0, result.storage().nbytes());
    const int value = add_constant(result.storage());
    if (history) recorder()->names[value].history = history;
    if (recipe) recorder()->record.values[value].recipe = mixed(recipe, results);
  });
}

// A composite op is made of other calls, which may yet be recorded.
void decompose_or_fail(const Operator& op, BoxedCall& call, const Reason* reason) {
  op.composite ? call.pass_on() : speculation->fail(op.name, reason);
}

// For a call on a symbolic tensor that has no kernel of ours.
void record_without_a_kernel(Operator& op, BoxedCall& call) {
  const at::Tensor sorted = op.role == Role::Sorts ? call.arguments()[0].toTensor() : at::Tensor();
  const Reason* const reason = record_opaque_call(op, call);
  if (!reason && sorted.defined() && sorted.dim() > 0)
    recorder()->find(call.arguments().back().toTensor())->index_bound = std::ranges::max(sorted.sizes());
  if (!reason) return;
  if (op.role == Role::ComparesAll) return call.give(are_all_alike(call.arguments()));
  if (!op.counted && op.waits) speculation->fail(reasons::kReadsToHost);
  decompose_or_fail(op, call, reason);
}

// Ends a call that does not compute on tensors in the usual way, and gives false for any other.
bool run_if_special(Operator& op, BoxedCall& call, bool takes_lazy_number) {
  const bool reads_one = op.role == Role::ReadsNumber || op.role == Role::ReadsTruth;
  if (takes_lazy_number && !call.is_in_the_table(op)) {
    decompose_or_fail(op, call, reasons::kNeedsRealNumber);
  } else if (reads_one && can_read_lazily(call.arguments()[0].toTensor())) {
    const at::Tensor& tensor = call.arguments()[0].toTensor();
    call.give(op.role == Role::ReadsTruth ? c10::IValue(read_truth(tensor)) : read_as_scalar(tensor));
  } else if (op.role == Role::AddsNoise && !call.needs_grad()) {
    call.give(add_noise(call.arguments()));
  } else if (op.random) {
    if (!record_random_call(op, call)) decompose_or_fail(op, call, reasons::kRandomFromValues);
  } else if (is_filling_a_new_tensor && op.role == Role::LeavesEmpty) {
    call.run_plainly();  // A draw is about to take the place of this memory.
  } else {
    return false;
  }
  return true;
}

}  // namespace

bool Recorder::run(Operator& op, BoxedCall& call) {
  if (stacks.run(op, call)) return true;
  const bool takes_lazy_number = has_lazy_numbers() && std::ranges::any_of(call.arguments(), has_symbol);
  if (run_if_special(op, call, takes_lazy_number)) return true;
  if (op.access == Access::Everything || call.keys.has_any(kCompound)) fail(op.name, reasons::kNoFusedForm);
  check_rebinding(op, call);
  if (has_stand_in_sizes && run_ragged_view(op, call)) return true;
  if (op.role == Role::Lifts) adopt_literal(call.arguments()[0].toTensor());
  if (op.access == Access::View) return false;
  if (record_empty_shard(op, call)) return true;
  adopt_shared_destination(op, call);
  if (op.access == Access::Metadata ||
      !(takes_lazy_number || call.any_tensor([&](const at::Tensor& x) { return is_symbolic(x); }))) {
    run_once_for_all_rows(op, call);
  } else if (is_solver(op.role) && !call.is_autocast()) {
    record_solver(op, call);
  } else if (op.role == Role::StepsLists) {
    record_list_step(op, call);
  } else if (call.is_in_the_table(op) || call.is_composed(op) || (op.is_opaque && call.is_autocast())) {
    return false;  // It is recorded as it would be in a block.
  } else {
    record_without_a_kernel(op, call);
  }
  return true;
}

// Of the calls on constants, only one that writes a known value on the CPU needs nothing that `run` does.
bool Recorder::must_see(c10::ArrayRef<Argument> args, const at::Tensor* written) {
  if (!stacks.empty() || (written && !find(*written))) return true;
  return !(written && written->is_cpu()) && !any_symbolic(args);
}

}  // namespace fb
