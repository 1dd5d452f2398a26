#include "speculate/totals.h"

#include "core/memory.h"
#include "core/tensors.h"
#include "record/own_ops.h"
#include "record/record.h"
#include "trace/results.h"

namespace fb {
namespace {

ArgType scalar_type_of(const at::Tensor& tensor) { return {Kind::Scalar, tensor.scalar_type(), tensor.device()}; }

at::Tensor as_scalar(const at::Tensor& element) {
  return tensor_on(element.storage(), element.scalar_type(), {}, element.storage_offset());
}

// The start that changes no total. Undefined if there is none for any dtype.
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

int Totals::owner_of(const Argument& arg) const {
  const Speculation::Memory* const memory = arg.tensor ? speculation_.find(*arg.tensor) : nullptr;
  return memory && memory->symbolic ? speculation_.resolve(memory->owner) : kNone;
}

Totals::Operand Totals::operand_for(const Argument& arg) const {
  if (!arg.tensor) return {arg.number};
  const Speculation::Memory* const memory = speculation_.find(*arg.tensor);
  return {
      {}, arg.tensor->storage(), arg.tensor->storage_offset(), arg.tensor->scalar_type(), memory ? memory->writes : 0};
}

at::Tensor Totals::tensor_for(const Operand& operand) const {
  const Speculation::Memory* const memory = speculation_.find(operand.storage);
  if (memory && (memory->writes != operand.writes || memory->is_open)) speculation_.fail(reasons::kChangesTerm);
  return tensor_on(operand.storage, operand.dtype, {}, operand.offset);
}

int Totals::add_step(int previous, const Signature& signature, Operand operand, Number alpha) {
  steps_.push_back({previous, signature.op->accumulates, signature.dtype, std::move(operand), alpha});
  return steps_.size() - 1;
}

// A row's op is about to take over a new tensor that it writes, so the start is a copy of that.
int Totals::first_step(const Signature& signature, const Argument& total) {
  Operand start = operand_for(total);
  const Speculation::Memory* const memory = total.tensor ? speculation_.find(*total.tensor) : nullptr;
  if (signature.destination == 0 && memory->origin == Speculation::Memory::kMade && !memory->symbolic) {
    start.storage = copy_of(start.storage), start.writes = 0;
    speculation_.add({.storage = start.storage, .origin = Speculation::Memory::kMade, .history = memory->history});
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
  const auto memory_at = [&](int at) { return args[at].tensor ? speculation_.find(*args[at].tensor) : nullptr; };
  const int owners[] = {owner_of(args[0]), owner_of(args[1])};
  const auto is_row = [&](int at) { return speculation_.is_row(owners[at]); };
  // Of two rows, the total is the earlier one's.
  const int total = !in_place && !alpha.defined() && is_row(0) &&
                    (!is_row(1) || owners[1] < owners[0] || (owners[1] == owners[0] && memory_at(0)->steps == kNone));
  const int term = 1 - total;
  const Speculation::Memory* own = memory_at(total);
  if (!is_row(term) || owners[total] < kNone || alpha.imag != 0 || (own && own->bundle != kNone) ||
      (in_place && (!own || own->origin == Speculation::Memory::kRow ||
                    own->storage.nbytes() != size_t(args[0].tensor->itemsize())))) {
    return as_it_is();
  }
  // A term is rounded to the total's dtype before it is added. In half precision that could lose it.
  const bool is_exact = args[term].tensor->scalar_type() == signature.dtype && (!alpha.defined() || alpha.real == -1);
  if (c10::isReducedFloatingType(signature.dtype) && !is_exact) return as_it_is();
  const bool is_others = is_row(total) && owners[total] != owners[term];
  int previous = own ? own->steps : kNone;
  if (previous != kNone &&
      (steps_[previous].op != signature.op->accumulates || steps_[previous].dtype != signature.dtype)) {
    if (own->is_open) close(*memory_at(total)), own = memory_at(total);
    previous = kNone;
  }
  const bool spans_rows =
      is_others || (own && own->is_open) ||
      (in_place && (own->origin == Speculation::Memory::kKept || owners[0] == speculation_.everyone));
  if (previous == kNone && is_row(total)) {
    const Number start = neutral_start(signature.op->accumulates, signature.dtype);
    if (!is_others || in_place || !start.defined()) return as_it_is();
    previous = add_step(add_step(kNone, signature, {start}), signature, operand_for(args[total]));
  } else if (previous == kNone) {
    previous = first_step(signature, args[total]);
  }
  const int step = add_step(previous, signature, operand_for(args[term]), alpha);
  if (!spans_rows) {
    if (const Reason* reason = as_it_is()) return reason;
    speculation_.may_repeat.back() = true;
    speculation_.find(in_place ? *args[0].tensor : result)->steps = step;
    return nullptr;
  }
  if (!std::ranges::all_of(signature.slots, [&](const Slot& slot) { return args[slot.position].number.fits(slot); }))
    return reasons::kNumberOutOfRange;
  const int64_t rank = std::max(args[0].tensor ? args[0].tensor->dim() : 0, args[1].tensor ? args[1].tensor->dim() : 0);
  if (in_place) {
    if (rank > args[0].tensor->dim()) return reasons::kDestinationOfOtherSize;
    return open_in_place(*args[0].tensor, step), nullptr;
  }
  result = tensor_on(allocated_storage(c10::elementSize(signature.dtype), signature.device), signature.dtype,
                     contiguous(DimVector(rank, 1)));
  speculation_.add({.storage = result.storage(),
                    .origin = Speculation::Memory::kMade,
                    .owner = speculation_.everyone,
                    .symbolic = true,
                    .has_value = false,
                    .steps = step,
                    .is_open = true});
  return nullptr;
}

// The ops that its first row has recorded keep a memory of their own, and are dropped unless that row has used them.
void Totals::open_in_place(const at::Tensor& total, int steps) {
  const c10::Storage& storage = total.storage();
  if (Speculation::Memory old = *speculation_.find(total); speculation_.is_row(old.owner)) {
    old.storage = old.has_value ? copy_of(storage) : unallocated_storage(storage.nbytes(), storage.device());
    speculation_.trace.replace(storage, old.storage);
    if (!old.has_value) {
      show_memory(storage, allocate(storage.nbytes(), storage.device()));
    }
    speculation_.add(std::move(old));
    speculation_.find(total)->has_value = false, speculation_.find(total)->name = 0;
  }
  Speculation::Memory& memory = *speculation_.find(total);
  if (!std::exchange(memory.symbolic, true)) speculation_.freeze(memory);
  memory.owner = speculation_.everyone, memory.steps = steps, memory.is_open = memory.used = true;
  bump_version(total);
}

at::Tensor Totals::gather(c10::ArrayRef<at::Tensor> terms, c10::ScalarType dtype) {
  const Word name = mixed(1, speculation_.gathers.size());
  const c10::Device device = terms[0].device();
  Speculation::Gather gather;
  int64_t length = 0;
  for (const at::Tensor& term : terms) {
    const at::Tensor copy = record_scalar_copy(term, dtype);
    const int owner = speculation_.resolve(speculation_.find(copy)->owner);
    if (!speculation_.is_row(owner) || term.device() != device) speculation_.fail(reasons::kJoinsRows);
    speculation_.find(copy)->name = name;
    gather.terms.push_back({owner, speculation_.index_of(copy)});
    length += cohorts_[owner].rows.size();
  }
  const at::Tensor vector =
      tensor_on(allocated_storage(length * c10::elementSize(dtype), device), dtype, contiguous({length}));
  speculation_.add({.storage = vector.storage(),
                    .origin = Speculation::Memory::kMade,
                    .owner = speculation_.everyone,
                    .symbolic = true,
                    .has_value = false,
                    .name = mixed(name, length)});
  gather.memory = speculation_.index_of(vector), gather.first_reader = speculation_.trace.ops.size();
  speculation_.gathers.push_back(std::move(gather));
  return vector;
}

void Totals::close(Speculation::Memory& open) {
  static Operator& multiply = operator_named("aten::mul", "Tensor");
  open.is_open = false;
  const Step last = steps_[std::exchange(open.steps, kNone)];
  const at::Tensor total = tensor_on(open.storage, last.dtype, {});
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
  if (vector.device() != total.device()) speculation_.fail(reasons::kMovesData);

  // The start is made everyone's, in the total's dtype and on its device.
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
  if (!step || !step->accumulation) speculation_.fail(reasons::kJoinsRows);
  Trace& trace = speculation_.trace;
  speculation_.admit({total}, nullptr);
  const at::Tensor sum = tensor_on(unallocated_storage(total.itemsize(), type.device), last.dtype, {});
  speculation_.add_result(sum);
  const Layout* const scalar = trace.layouts.of({});
  std::vector<int> items;
  for (int64_t at = 0; at < vector.numel(); ++at)
    items.push_back(trace.view_at(vector.storage(), at * vector.itemsize(), scalar, last.dtype, false));
  trace.append({.signature = step->accumulation.get(),
                .operands = {trace.view_of(total, scalar), trace.add_list(items)},
                .output = trace.view_of(sum, scalar, /*unallocated=*/true),
                .site = events::current_site()});
  record_own(copy_signature(type), {total, sum});
}

void Totals::close_all() {
  for (size_t at = 0; at < speculation_.memories.size(); ++at) {
    Speculation::Memory& memory = speculation_.memories[at];
    if (memory.is_open && !memory.storage.unique()) close(memory);
  }
}

}  // namespace fb
