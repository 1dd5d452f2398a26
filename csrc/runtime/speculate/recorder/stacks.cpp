// Makes stacks over the rows, and routes the calls that take one.
#include "speculate/recorder/stacks.h"

#include "speculate/recorder/recorder.h"

namespace fb {
namespace {

// These sizes give a result the dtype that the whole stack would give it.
at::Tensor as_vector(const at::Tensor& element) {
  return tensor_on(element.storage(), element.scalar_type(), contiguous({1}), element.storage_offset());
}

Geometry column_of(int64_t length, int64_t rank) {
  DimVector sizes(rank, 1);
  sizes[0] = length;
  return contiguous(sizes);
}

}  // namespace

bool Stacks::settle(const at::Tensor& tensor) const {
  const Value* const value = recorder_.find(tensor);
  if (!value || value->origin != Value::kStack) return true;
  const std::vector<at::Tensor>& elements = stacks_[value->node].elements;
  if (tensor.numel() != 1 || tensor.dtype() != elements[0].dtype()) return false;
  c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(elements[tensor.storage_offset()].storage());
  impl->set_storage_offset(0);
  return true;
}

int Stacks::find_whole(const c10::IValue& argument) const {
  if (!argument.isTensor() || !argument.toTensor().defined()) return kNone;
  const at::Tensor& tensor = argument.toTensor();
  const Value* const value = recorder_.find(tensor);
  if (!value || value->origin != Value::kStack) return kNone;
  const std::vector<at::Tensor>& elements = stacks_[value->node].elements;
  const bool is_whole = tensor.dim() > 0 && tensor.size(0) == int64_t(elements.size()) &&
                        tensor.size(0) == tensor.numel() && tensor.is_contiguous() &&
                        tensor.dtype() == elements[0].dtype();
  return is_whole ? value->node : kNone;
}

at::Tensor Stacks::add(std::vector<at::Tensor> elements, int64_t rank) {
  const at::Tensor& first = elements[0];
  at::Tensor whole = tensor_on(unallocated_storage(elements.size() * first.itemsize(), first.device()),
                               first.scalar_type(), column_of(elements.size(), rank));
  hide_memory(whole.storage());
  recorder_.add({.storage = whole.storage(), .origin = Value::kStack, .node = int(stacks_.size())});
  stacks_.push_back({std::move(elements)});
  held_.push_back(whole.storage().getWeakStorageImpl());
  return whole;
}

bool Stacks::begin(const Operator& op, BoxedCall& call) {
  if (!recorder_.takes_totals() || call.handle.schema().is_mutable() || call.arguments()[0].toListRef().empty())
    return false;
  const c10::ArrayRef<c10::IValue> items = call.arguments()[0].toListRef();
  const at::Tensor& first = items[0].toTensor();
  const int64_t rank = first.dim() + (op.role == Role::Stacks), dim = call.arguments()[1].toInt();
  Owner owner;
  bool has_several_owners = items.size() == 1 && recorder_.record.rows.sorting.has_lone_totals;
  for (const c10::IValue& item : items) {
    const at::Tensor& own = item.toTensor();
    const Value* const value = own.numel() == 1 ? recorder_.find(own) : nullptr;
    if (!value || !value->is_symbolic || !value->owner.is_cohort() || own.dim() != first.dim() ||
        own.dtype() != first.dtype() || own.device() != first.device()) {
      return false;
    }
    has_several_owners |= !owner.is_none() && owner != value->owner;
    owner = value->owner;
  }
  recorder_.has_lone_stack |= items.size() == 1;
  if (!has_several_owners || rank == 0 || (dim != 0 && dim != -rank) || call.needs_grad()) return false;
  std::vector<at::Tensor> elements;
  {
    const TraceLock lock;
    for (const c10::IValue& item : items)
      elements.push_back(as_vector(record_scalar_copy(item.toTensor(), first.scalar_type())));
  }
  call.give(add(std::move(elements), rank));
  return true;
}

at::Tensor Stacks::gather(const at::Tensor& whole) {
  Stack& stack = stacks_[recorder_.find(whole)->node];
  const auto writes = [&] {
    int count = recorder_.find(stack.gathered)->writes;
    for (const at::Tensor& element : stack.elements) count += recorder_.find(element)->writes;
    return count;
  };
  if (!stack.gathered.defined() || writes() != stack.gathered_writes) {
    const TraceLock lock;
    stack.gathered = recorder_.totals.gather(stack.elements, whole.scalar_type());
    stack.gathered_writes = writes();
  }
  return tensor_on(stack.gathered.storage(), whole.scalar_type(), column_of(stack.gathered.numel(), whole.dim()));
}

void Stacks::run_for_each_row(const Operator& op, BoxedCall& call, const at::Tensor& model) {
  const c10::ArrayRef<c10::IValue> arguments = call.arguments();
  for (size_t at = 0; at < arguments.size(); ++at) {
    if (!arguments[at].isTensor() || !arguments[at].toTensor().defined()) continue;
    const at::Tensor& own = arguments[at].toTensor();
    const bool is_written = op.destination >= 0 && op.parameters[op.destination].index == int(at);
    if (find_whole(own) != kNone ? !same(own.sizes(), model.sizes()) : own.numel() != 1 || own.dim() > 1 || is_written)
      recorder_.fail(reasons::kJoinsRows);
  }
  std::vector<at::Tensor> results;
  for (int64_t row = 0; row < model.numel(); ++row) {
    torch::jit::Stack own = arguments.vec();
    for (c10::IValue& value : own) {
      if (const int stack = find_whole(value); stack != kNone) value = stacks_[stack].elements[row];
    }
    call.handle.callBoxed(own);
    results.push_back(own[0].toTensor());
    if (!recorder_.is_symbolic(results.back())) recorder_.fail(reasons::kJoinsRows);
  }
  if (op.destination < 0) return call.give(add(std::move(results), model.dim()));
  bump_version(arguments[op.parameters[op.destination].index].toTensor());
  call.give_argument(op.parameters[op.destination].index);
}

bool Stacks::run(const Operator& op, BoxedCall& call) {
  const bool joins = op.role == Role::Stacks || op.role == Role::Concatenates;
  if (empty() || op.access == Access::View) return joins && begin(op, call);
  at::Tensor model;
  for (const c10::IValue& value : call.arguments()) {
    if (find_whole(value) != kNone) {
      model = value.toTensor();
      continue;
    }
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!settle(tensor)) recorder_.fail(reasons::kJoinsRows);
    });
  }
  if (!model.defined()) return joins && begin(op, call);
  const bool is_per_row = (op.is_elementwise && !op.foreach) || op.role == Role::AllReduces;
  if (is_per_row || (op.composite && !op.python && !op.is_opaque)) {
    is_per_row ? run_for_each_row(op, call, model) : call.pass_on();
    return true;
  }
  if (call.handle.schema().is_mutable()) recorder_.fail(reasons::kJoinsRows);
  for (c10::IValue& value : std::span(call.stack).last(call.arguments().size())) {
    if (find_whole(value) != kNone) value = gather(value.toTensor());
  }
  return false;
}

}  // namespace fb
