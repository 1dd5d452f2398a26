// Notes the steps of running totals, and turns each total into a gather and one op when it is first used.
#include "speculate/recorder/totals.h"

#include "ops/own_ops.h"
#include "record/record.h"
#include "speculate/recorder/recorder.h"

namespace fb {
namespace {

ArgType scalar_type_of(const at::Tensor& tensor) { return {Kind::Scalar, tensor.scalar_type(), tensor.device()}; }

at::Tensor as_scalar(const at::Tensor& element) {
  return tensor_on(element.storage(), element.scalar_type(), {}, element.storage_offset());
}

// Gives the start that changes no total of this op. It is undefined where the op has none that suits every such dtype.
Number neutral_start(std::string_view op, c10::ScalarType dtype) {
  if (!c10::isFloatingType(dtype)) return op == "add" ? Number::of_integer(0) : Number();
  return op == "add"       ? Number::of_real(-0.0)
         : op == "maximum" ? Number::of_real(-INFINITY)
         : op == "minimum" ? Number::of_real(INFINITY)
                           : Number();
}

}  // namespace

at::Tensor record_own(const Signature* signature, c10::ArrayRef<Argument> args) {
  at::Tensor result;
  if (const Reason* reason = signature ? record(*signature, args, result) : reasons::kReadsToHost)
    speculation->fail(reason);
  return result;
}

at::Tensor record_scalar_copy(const at::Tensor& element, c10::ScalarType dtype) {
  return record_own(cast_signature(scalar_type_of(element), dtype), {as_scalar(element)});
}

Totals::Running Totals::running(const Value* value) const {
  const size_t index = value ? recorder_.index_of(*value) : running_.size();
  return index < running_.size() ? running_[index] : Running();
}

void Totals::set_running(const c10::Storage& storage, Running running) {
  running_.resize(std::max(running_.size(), recorder_.record.values.size()));
  running_[recorder_.record.find(storage)] = running;
}

Totals::Operand Totals::operand_for(const Argument& arg) const {
  if (!arg.tensor) return {arg.number};
  const Value* const value = recorder_.find(*arg.tensor);
  return {
      {}, arg.tensor->storage(), arg.tensor->storage_offset(), arg.tensor->scalar_type(), value ? value->writes : 0};
}

at::Tensor Totals::tensor_for(const Operand& operand) const {
  const Value* const value = recorder_.find(operand.storage);
  if (value && (value->writes != operand.writes || running(value).is_open)) recorder_.fail(reasons::kChangesTerm);
  return tensor_on(operand.storage, operand.dtype, {}, operand.offset);
}

int Totals::add_step(int previous, const Signature& signature, Operand operand, Number alpha) {
  steps_.push_back({previous, signature.op->accumulates, signature.dtype, std::move(operand), alpha});
  return steps_.size() - 1;
}

// A constant that is added to in place is about to become a value of the first row's. So the total starts from a copy.
int Totals::first_step(const Signature& signature, const Argument& total) {
  Operand start = operand_for(total);
  const Value* const value = total.tensor ? recorder_.find(*total.tensor) : nullptr;
  if (signature.destination == 0 && value->origin == Value::kMade && !value->is_symbolic) {
    const Word history = recorder_.names[recorder_.index_of(*value)].history;
    start.storage = copy_of(start.storage);
    start.writes = 0;
    recorder_.names[recorder_.add({.storage = start.storage, .origin = Value::kMade, .has_contents = true})].history =
        history;
  }
  return add_step(kNone, signature, std::move(start));
}

const Reason* Totals::record_step(const Signature& signature, c10::ArrayRef<Argument> args, at::Tensor& result,
                                  c10::function_ref<const Reason*()> as_it_is) {
  const auto is_single = [](const Argument& arg) { return !arg.tensor || arg.tensor->numel() == 1; };
  if (!is_single(args[0]) || !is_single(args[1]) || signature.destination > 0 || (args.size() > 2 && args[2].tensor))
    return as_it_is();
  const bool in_place = signature.destination == 0;
  const Number alpha = args.size() > 2 && args[2].number.real != 1 ? args[2].number : Number();
  const auto value_at = [&](int at) { return args[at].tensor ? recorder_.find(*args[at].tensor) : nullptr; };
  const auto owner_at = [&](int at) {
    return value_at(at) && value_at(at)->is_symbolic ? value_at(at)->owner : Owner();
  };
  const Owner owners[] = {owner_at(0), owner_at(1)};

  // One operand is the total so far, and the other is the new term, which must be a row's. Where both are rows', the
  // total is the operand of the earlier row, or within one row the operand that is a total already.
  const bool first_is_term = !in_place && !alpha.defined() && owners[0].is_cohort() &&
                             (!owners[1].is_cohort() || owners[1] < owners[0] ||
                              (owners[1] == owners[0] && running(value_at(0)).last_step == kNone));
  const int total = first_is_term, term = !first_is_term;
  const Value* own = value_at(total);
  if (!owners[term].is_cohort() || owners[total].is_undecided() || alpha.imag != 0 ||
      (own && own->origin == Value::kStack) ||
      (in_place &&
       (!own || own->origin == Value::kRow || own->storage.nbytes() != size_t(args[0].tensor->itemsize())))) {
    return as_it_is();
  }
  // A term is rounded to the total's dtype before it is added. In half precision that could lose it.
  const bool is_exact = args[term].tensor->scalar_type() == signature.dtype && (!alpha.defined() || alpha.real == -1);
  if (c10::isReducedFloatingType(signature.dtype) && !is_exact) return as_it_is();

  int previous = running(own).last_step;
  if (previous != kNone &&
      (steps_[previous].op != signature.op->accumulates || steps_[previous].dtype != signature.dtype)) {
    // This step is of another kind than the earlier ones, so it begins a new total.
    if (close_if_open(recorder_.index_of(*own))) own = value_at(total);
    previous = kNone;
  }
  const bool joins_two_rows = owners[total].is_cohort() && owners[total] != owners[term];
  const bool spans_rows = joins_two_rows || running(own).is_open ||
                          (in_place && (own->origin == Value::kCounter || owners[0].is_uniform()));
  if (previous == kNone && owners[total].is_cohort()) {
    // The loop has started from its first term, as `functools.reduce` does.
    const Number start = neutral_start(signature.op->accumulates, signature.dtype);
    if (!joins_two_rows || in_place || !start.defined()) return as_it_is();
    previous = add_step(add_step(kNone, signature, {start}), signature, operand_for(args[total]));
  } else if (previous == kNone) {
    previous = first_step(signature, args[total]);
  }
  const int step = add_step(previous, signature, operand_for(args[term]), alpha);

  if (!spans_rows) {
    if (const Reason* reason = as_it_is()) return reason;
    recorder_.record.instructions.back().what = Compute{.may_repeat = true};
    set_running((in_place ? *args[0].tensor : result).storage(), {step});
    return nullptr;
  }
  if (!std::ranges::all_of(signature.slots, [&](const Slot& slot) { return args[slot.position].number.fits(slot); }))
    return reasons::kNumberOutOfRange;
  const int64_t rank = std::max(args[0].tensor ? args[0].tensor->dim() : 0, args[1].tensor ? args[1].tensor->dim() : 0);
  if (in_place) {
    if (rank > args[0].tensor->dim()) return reasons::kDestinationOfOtherSize;
    open_in_place(*args[0].tensor, step);
    return nullptr;
  }
  result = tensor_on(allocated_storage(c10::elementSize(signature.dtype), signature.device), signature.dtype,
                     contiguous(DimVector(rank, 1)));
  recorder_.add({result.storage(), Value::kMade, Owner::uniform(), /*is_symbolic=*/true});
  set_running(result.storage(), {step, /*is_open=*/true});
  return nullptr;
}

// The first row has recorded ordinary ops on this tensor. Those are moved to a value of their own, and the commit
// leaves them out unless that row has used their result.
void Totals::open_in_place(const at::Tensor& total, int step) {
  const c10::Storage& storage = total.storage();
  const int index = recorder_.record.find(storage);
  if (Value old = recorder_.record.values[index]; old.owner.is_cohort()) {
    const Names::Entry name = recorder_.names[index];
    old.storage = old.has_contents ? copy_of(storage) : unallocated_storage(storage.nbytes(), storage.device());
    recorder_.trace.replace(storage, old.storage);
    if (!old.has_contents) show_memory(storage, allocate(storage.nbytes(), storage.device()));
    recorder_.names[recorder_.add(std::move(old))] = name;
    recorder_.names[index].symbolic = 0;
    recorder_.record.values[index].has_contents = false;
  }
  Value& value = recorder_.record.values[index];
  if (!std::exchange(value.is_symbolic, true)) recorder_.freeze(value);
  value.owner = Owner::uniform();
  value.is_used = true;
  set_running(storage, {step, /*is_open=*/true});
  bump_version(total);
}

at::Tensor Totals::gather(c10::ArrayRef<at::Tensor> terms, c10::ScalarType dtype) {
  const Word name = mixed(1, gathers_++);
  const c10::Device device = terms[0].device();
  Gather gather;
  int64_t length = 0;
  for (const at::Tensor& term : terms) {
    const Value& copy = *recorder_.find(record_scalar_copy(term, dtype));
    if (!copy.owner.is_cohort() || term.device() != device) recorder_.fail(reasons::kJoinsRows);
    recorder_.names[recorder_.index_of(copy)].symbolic = name;
    gather.terms.push_back({copy.owner.cohort(), recorder_.index_of(copy)});
    length += recorder_.record.width(copy.owner);
  }
  const at::Tensor vector =
      tensor_on(allocated_storage(length * c10::elementSize(dtype), device), dtype, contiguous({length}));
  gather.result = recorder_.add({vector.storage(), Value::kMade, Owner::uniform(), /*is_symbolic=*/true});
  recorder_.names[gather.result].symbolic = mixed(name, length);
  recorder_.append({Owner::uniform(), kNone, std::move(gather)});
  return vector;
}

bool Totals::close_if_open(int value) {
  if (size_t(value) >= running_.size() || !running_[value].is_open) return false;
  static Operator& multiply = operator_named("aten::mul", "Tensor");
  const Step last = steps_[std::exchange(running_[value], {}).last_step];
  const at::Tensor total = tensor_on(recorder_.record.values[value].storage, last.dtype, {});
  const ArgType type = scalar_type_of(total);
  std::vector<Step> steps{last};
  while (steps.back().previous != kNone) steps.push_back(steps_[steps.back().previous]);
  std::vector<at::Tensor> terms;
  for (auto step = steps.rbegin() + 1; step != steps.rend(); ++step) {
    at::Tensor& term = terms.emplace_back(tensor_for(step->operand));
    if (!step->alpha.defined()) continue;
    if (term.scalar_type() != last.dtype) term = record_scalar_copy(term, last.dtype);
    term = record_own(signature_for(multiply, {scalar_type_of(term), {Kind::Number, step->alpha.type}}),
                      {term, step->alpha});
  }
  const at::Tensor vector = gather(terms, last.dtype);
  if (vector.device() != total.device()) recorder_.fail(reasons::kMovesData);

  // What the total starts from is written into it, which gives that the total's dtype and device.
  const Operand& first = steps.back().operand;
  if (!first.storage || !same_storage(first.storage, total.storage())) {
    static Operator &fill = operator_named("aten::fill_", "Scalar"), &copy = operator_named("aten::copy_", "");
    const at::Tensor start = first.storage ? tensor_for(first) : at::Tensor();
    record_own(first.storage ? signature_for(copy, {type, scalar_type_of(start)}, {false})
                             : signature_for(fill, {type, {Kind::Number, first.number.type}}),
               {total, first.storage ? Argument(start) : Argument(first.number)});
  }
  const std::string name = c10::str("aten::", last.op);
  Operator& op =
      operator_named(name.c_str(), c10::Dispatcher::singleton().findSchema({name, "Tensor"}) ? "Tensor" : "");
  const Signature* const step =
      op.unit < 0 ? signature_for(op, {type, type}) : signature_for(op, {type, type, {Kind::One, c10::kLong}});
  if (!step || !step->accumulation) recorder_.fail(reasons::kJoinsRows);
  Trace& trace = recorder_.trace;
  recorder_.admit({total}, {});
  at::Tensor sum = tensor_on(unallocated_storage(total.itemsize(), type.device), last.dtype, {});
  recorder_.add_result(sum);
  const Layout* const scalar = trace.layouts.of({});
  std::vector<int> items;
  for (int64_t at = 0; at < vector.numel(); ++at)
    items.push_back(trace.view_at(vector.storage(), at * vector.itemsize(), scalar, last.dtype, false));
  trace.append({.signature = step->accumulation.get(),
                .operands = {trace.view_of(total, scalar), trace.add_list(items)},
                .output = trace.view_of(sum, scalar, /*unallocated=*/true),
                .site = events::current_site()});
  record_own(copy_signature(type), {total, sum});
  return true;
}

void Totals::close_all() {
  for (size_t at = 0; at < running_.size(); ++at) {
    if (running_[at].is_open && !recorder_.record.values[at].storage.unique()) close_if_open(at);
  }
}

}  // namespace fb
