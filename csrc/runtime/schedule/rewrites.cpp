// What a flush does with opaque ops once it knows who uses their results.

#include "ops/own_ops.h"
#include "schedule/flush.h"

namespace fb {
namespace {

class StackExpander {
 public:
  StackExpander(Trace& trace, std::vector<int>& selected) : trace_(trace), selected_(selected) {}

  void run() {
    if (std::ranges::none_of(selected_, [&](int op) { return is_stack(trace_.ops[op]); })) return;
    std::vector<int> readers(trace_.views.size(), kNone);
    for (int op : selected_) trace_.for_each_input(trace_.ops[op], [&](int view) { readers[view] = op; });
    for (int index : selected_) {
      if (!trace_.ops[index].pending) continue;
      stack_ = trace_.ops[index];
      const int reader = is_stack(stack_) ? readers[stack_.output] : kNone;
      if (is_stack(stack_) && ((reader != kNone && sum_instead(reader)) || copy_items(reader != kNone))) {
        trace_.retire(index);
      } else {
        expanded_.push_back(index);
      }
    }
    selected_ = std::move(expanded_);
  }

 private:
  bool is_stack(const Op& op) const {
    return op.is_opaque() && trace_.call_of(op).stack_dim != kNone &&
           trace_.call_of(op).operands.size() <= policy::kMaxExpandedStack;
  }

  ArgType array(c10::ScalarType dtype) const { return {Kind::Array, dtype, stack_.signature->device}; }

  int number(int64_t value) {
    trace_.numbers.push_back(Number::of_integer(value));
    return trace_.numbers.size() - 1;
  }

  void add(const Signature* signature, std::array<int, kMaxArguments> operands, int output) {
    expanded_.push_back(trace_.ops.size());
    trace_.append({.signature = signature,
                   .operands = operands,
                   .output = output,
                   .width = stack_.width,
                   .thread = stack_.thread,
                   .site = stack_.site,
                   .joined = stack_.joined});
  }

  // The total is kept in a wider dtype, as a reduction's is.
  bool sum_instead(int index) {
    static Operator &add_op = operator_named("aten::add_", "Tensor"), &div_op = operator_named("aten::div_", "Tensor");
    const Op reduction = trace_.ops[index];
    const Signature& own = *reduction.signature;
    const View whole = trace_.views[stack_.output];
    const int64_t rank = whole.layout->sizes.size();
    if (own.is_opaque || (own.op->role != Role::Sums && own.op->role != Role::Averages) || own.keepdim ||
        own.dims.size() != 1 || (own.dims[0] + rank) % rank != trace_.call_of(stack_).stack_dim ||
        !c10::isFloatingType(whole.dtype) || own.dtype != whole.dtype || own.type.args[0].dtype != whole.dtype ||
        trace_.buffers[whole.buffer].uses != 2 || !trace_.is_unseen(trace_.buffers[whole.buffer])) {
      return false;
    }
    const c10::ScalarType wide = c10::elementSize(whole.dtype) < 4 ? c10::kFloat : c10::kDouble;
    const ArgType integer{Kind::Number, c10::kLong};
    const Signature *const first = cast_signature(array(whole.dtype), wide),
                           *const last = cast_signature(array(wide), whole.dtype),
                           *const step = signature_for(add_op, {array(wide), array(whole.dtype), integer}),
                           *const divide = signature_for(div_op, {array(wide), integer});
    if (!(first && last && step && divide)) return false;
    const c10::ArrayRef<int> items = trace_.list(stack_.operands[Op::kReads]);
    const int total = trace_.add_temporary(trace_.views[reduction.output].layout, wide, own.device, stack_.width);
    const int one = number(1);
    add(first, {items[0]}, total);
    for (int item : items.slice(1)) add(step, {total, item, one}, total);
    if (own.op->role == Role::Averages) add(divide, {total, number(items.size())}, total);
    add(last, {total}, reduction.output);
    trace_.retire(index);
    return true;
  }

  // Copies tie the items' chains to the stack's reader. They make a temporary of it only together with that reader.
  bool copy_items(bool is_read) {
    const View whole = trace_.views[stack_.output];
    const Buffer& buffer = trace_.buffers[whole.buffer];
    const c10::ArrayRef<int> items = trace_.list(stack_.operands[Op::kReads]);
    const bool interleave =
        element_count(IntArrayRef(whole.layout->sizes).slice(0, trace_.call_of(stack_).stack_dim)) > 1;
    if (interleave || (stack_.has_many_operands && buffer.uses > 1) || (!is_read && trace_.is_unseen(buffer)))
      return false;
    const Signature* const copy = copy_signature(array(whole.dtype));
    if (!copy) return false;
    const Layout* const layout = trace_.views[items[0]].layout->shape;
    const int64_t bytes = layout->count * c10::elementSize(whole.dtype);
    for (size_t at = 0; at < items.size(); ++at) {
      const int part = trace_.add_part(stack_.output, at * bytes, layout);
      add(copy, {part, items[at]}, part);
    }
    return true;
  }

  Trace& trace_;
  std::vector<int>& selected_;
  std::vector<int> expanded_;
  Op stack_;
};

}  // namespace

void drop_dead_calls(Trace& trace, std::vector<int>& selected) {
  if (trace.calls.empty()) return;
  const auto is_dead = [&](int view) {
    return trace.buffer_of(view).uses == 1 && trace.is_unseen(trace.buffer_of(view));
  };
  for (int index : selected | std::views::reverse) {
    const Op& op = trace.ops[index];
    if (op.is_opaque() && op.signature->destination < 0 && std::ranges::all_of(trace.outputs(op), is_dead))
      trace.retire(index);
  }
  std::erase_if(selected, [&](int index) { return !trace.ops[index].pending; });
}

void expand_stacks(Trace& trace, std::vector<int>& selected) {
  if (!trace.calls.empty()) StackExpander(trace, selected).run();
}

}  // namespace fb
