// Runs a recorded op as the PyTorch call that it was.

#include "core/tensors.h"
#include "ops/random.h"
#include "schedule/flush.h"
#include "trace/results.h"

namespace fb {
namespace {

c10::IValue as_argument(const Number& number, bool takes_tensor) {
  if (!takes_tensor) return number.scalar();
  at::Tensor wrapped = c10::scalar_to_tensor(number.scalar());
  wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
  return wrapped;
}

struct Replay {
  Trace& trace;
  const Op& op;
  size_t row;

  at::Tensor tensor(int view, c10::ScalarType dtype) const {
    give_memory(trace, trace.buffer_of(view));  // an expanded stack has no op that makes it
    const Cell cell = trace.cell(trace.views[view], row);
    return tensor_on(cell.storage, dtype, cell.layout, cell.begin / c10::elementSize(dtype));
  }

  c10::IValue argument(int position) const {
    const ArgType& type = op.signature->type.args[position];
    if (type.kind == Kind::Absent) return {};
    if (type.kind < Kind::Scalar) {
      return as_argument(trace.number(op, position, row), op.signature->op->parameters[position].takes_tensor);
    }
    if (type.kind == Kind::Lazy) {
      const Number number = Number::of(tensor(op.operands[position], type.dtype).item());
      return as_argument(number, op.signature->op->parameters[position].takes_tensor);
    }
    if (position == 0 && random_op_of(*op.signature->op)) {  // only its size counts, and it may have no storage
      return unallocated_tensor(*trace.views[op.output].layout, type.dtype, type.device);
    }
    if (type.kind != Kind::List) return tensor(op.operands[position], type.dtype);
    c10::List<at::Tensor> list;
    for (int item : trace.list(op.operands[position])) list.push_back(tensor(item, type.dtype));
    return list;
  }

  // Gives nothing for an op in place.
  template <class Arguments>
  static at::Tensor call(const Signature& signature, Arguments argument) {
    const Operator& callee = *signature.op;
    torch::jit::Stack stack(callee.handle.schema().arguments().size());
    for (size_t at = 0; at < callee.options.size(); ++at) stack[callee.options[at]] = signature.options[at];
    for (size_t at = 0; at < callee.parameters.size(); ++at) {
      if (callee.parameters[at].index < 0) continue;
      c10::IValue& value = stack[callee.parameters[at].index] = argument(at);
      if (callee.parameters[at].in_list) value = c10::List<std::optional<at::Tensor>>({value.toTensor()});
      if (!callee.parameters[at].per_item) continue;
      value = value.isTensor() ? c10::IValue(c10::List<at::Tensor>({value.toTensor()}))
                               : c10::IValue(c10::List<c10::Scalar>({value.toScalar()}));
    }
    if (const std::optional<RandomOp> random_op = random_op_of(callee)) {
      return draw_by_aten(*random_op, stack[0].toTensor(), stack[1].toScalar(), stack[2].toScalar(),
                          {stack[3].toInt(), stack[4].toInt()});
    }
    callee.handle.callBoxed(stack);
    if (signature.destination >= 0) return {};
    return callee.foreach ? stack[0].toListRef()[0].toTensor() : std::move(stack[0]).toTensor();
  }

  at::Tensor accumulation() const {
    const Signature& step = *op.signature->step_signature;
    at::Tensor total = tensor(op.operands[0], step.dtype);
    for (int item : trace.list(op.operands[1])) {
      const c10::IValue arguments[] = {total, tensor(item, step.dtype), 1};
      if (at::Tensor next = call(step, [&](int at) { return arguments[at]; }); next.defined()) total = std::move(next);
    }
    return total;
  }

  void opaque() const {
    CallRow call{&trace.call_of(op), trace.numbers.data() + op.operands[Op::kFloats]};
    for (int view : trace.list(op.operands[Op::kReads])) {
      const Cell cell = trace.cell(trace.views[view], row);
      const bool is_written = call.call->operands[call.operands.size()].is_written;
      const void* const base = is_written ? cell.storage.mutable_data() : cell.storage.data();
      call.operands.push_back(static_cast<char*>(const_cast<void*>(base)) + cell.begin);
    }
    run_alone(call, [&](const CallRow&, size_t result, const c10::Storage& storage, char*) {
      adopt_storage(trace, trace.buffer_of(trace.outputs(op)[result]), row, storage);
    });
  }

  void run() const {
    if (op.is_opaque()) return opaque();
    const at::Tensor result =
        op.signature->step_signature ? accumulation() : call(*op.signature, [&](int at) { return argument(at); });
    if (op.signature->destination < 0) adopt(trace, op.output, row, result);
  }
};

}  // namespace

void replay(Trace& trace, int index, const Reason* reason, events::Site cause) {
  const Op& op = trace.ops[index];
  for (size_t row = 0; row < op.rows(); ++row) Replay{trace, op, row}.run();
  if (!events::listening) return;
  if (op.is_opaque() && !trace.call_of(op).rule && trace.call_of(op).stack_dim == kNone)
    reason = trace.call_of(op).reason, cause = {};
  events::left_unfused(op.signature->op->name, reason, op.site, trace.calls_in(op), trace.bytes_in(op), cause);
}

}  // namespace fb
