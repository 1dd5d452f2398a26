// Runs selected ops: as kernels where a chain repeats, and otherwise as the PyTorch calls that they were.
#include <ATen/ScalarOps.h>
#include <c10/core/StreamGuard.h>

#include "core/tensors.h"
#include "eager/results.h"
#include "eager/schedule.h"
#include "launch/batch.h"

namespace fb {
namespace {

c10::IValue as_argument(const Number& number, bool takes_tensor) {
  if (!takes_tensor) return number.scalar();
  at::Tensor wrapped = c10::scalar_to_tensor(number.scalar());
  wrapped.unsafeGetTensorImpl()->set_wrapped_number(true);
  return wrapped;
}

c10::IValue as_argument(Trace& trace, const Op& op, int position) {
  const ArgType& type = op.signature->type.args[position];
  const Operator::Parameter& parameter = op.signature->op->parameters[position];
  const int operand = op.operands[position];
  const auto tensor = [&](int at) {
    const Place& place = trace.places[at];
    return tensor_on(trace.buffer_of(at).storage, type.dtype, *place.form, place.begin / c10::elementSize(type.dtype));
  };
  if (type.kind == Kind::Absent) return {};
  if (type.kind < Kind::Scalar) {
    const c10::IValue number = as_argument(trace.numbers[operand], parameter.takes_tensor);
    return parameter.per_item ? c10::IValue(c10::List<c10::Scalar>({number.toScalar()})) : number;
  }
  if (type.kind != Kind::List && !parameter.per_item) return tensor(operand);
  c10::List<at::Tensor> list;
  for (int at : type.kind == Kind::List ? trace.list(operand) : c10::ArrayRef<int>(operand)) list.push_back(tensor(at));
  return list;
}

void replay(Trace& trace, int index, const char* reason) {
  const Op& op = trace.ops[index];
  const Signature& signature = *op.signature;
  const Operator& callee = *signature.op;
  torch::jit::Stack stack(callee.handle.schema().arguments().size());
  for (size_t at = 0; at < callee.options.size(); ++at) stack[callee.options[at]] = signature.options[at];
  for (size_t at = 0; at < callee.parameters.size(); ++at) {
    if (callee.parameters[at].index >= 0) stack[callee.parameters[at].index] = as_argument(trace, op, at);
  }
  callee.handle.callBoxed(stack);
  if (signature.destination < 0) {
    const c10::IValue& result = callee.foreach ? stack[0].toListRef()[0] : stack[0];
    adopt(trace.buffer_of(op.output), trace.places[op.output], result.toTensor());
  }
  events::left_unfused(callee.name, reason, op.site);
}

// Retiring as it goes frees each temporary when the plain loop would have.
void replay_all(Trace& trace, c10::ArrayRef<int> ops, const char* reason) {
  for (int op : ops) {
    replay(trace, op, reason);
    if (reason == kAlone) trace.forecast.ran_alone(trace.ops[op].context);
    trace.retire(op);
  }
}

class Launcher {
 public:
  Launcher(Trace& trace, const Assignment& assignment) : trace_(trace), assignment_(assignment) {}

  void run(const Step& step) {
    if (step.kernel) {
      size_t members = 0, ops = 0;
      for_each(step, [&](const Task& task, const Component&) { ++members, ops += task.ops.size(); });
      Batch batch(*step.kernel, members);
      for_each(step, [&](const Task& task, const Component& component) { add(batch, task, component); });
      batch.launch(ops);
    }
    for_each(step, [&](const Task& task, const Component& component) {
      if (!step.kernel) replay(trace_, component.ops[task.ops[0]], "reductions over some dimensions are not fused");
      for (int place : task.frees) {
        const c10::Storage& storage = trace_.buffer_of(component.places[place]).storage;
        storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
      }
    });
  }

 private:
  template <class Visit>
  void for_each(const Step& step, Visit visit) const {
    for (const Task& task : step.tasks) {
      for (const Component* component : assignment_.followers[task.plan]) visit(task, *component);
    }
  }

  View view(int at, bool stored) {
    const Place& place = trace_.places[at];
    Buffer& buffer = trace_.buffers[place.buffer];
    give_memory(buffer);
    const void* const base = stored ? buffer.storage.mutable_data() : buffer.storage.data();
    return {static_cast<const char*>(base) + place.begin, *place.form, place.form->canonical};
  }

  void add(Batch& batch, const Task& task, const Component& component) {
    std::vector<std::vector<Word>> lists;
    views_.clear();
    numbers_.clear();
    for (const Task::Operand& operand : task.operands) {
      const Role role = batch.kernel.operands[views_.size()].role;
      View& added = views_.emplace_back();
      if (role == Role::Stack || role == Role::List) {
        auto& items = lists.emplace_back();
        for (int at : operand.places) items.push_back(reinterpret_cast<Word>(view(component.places[at], false).data));
        added.items = items;
      } else if (operand.places.empty()) {
        added.unwanted = true;
      } else {
        added = view(component.places[operand.places[0]], operand.stored);
      }
    }
    for (const Task::NumberRef& ref : task.numbers) {
      numbers_.push_back(trace_.numbers[trace_.ops[component.ops[ref.op]].operands[ref.position]].word(ref.part));
    }
    batch.add(views_, numbers_);
  }

  Trace& trace_;
  const Assignment& assignment_;
  c10::SmallVector<View, 16> views_;
  c10::SmallVector<Word, 16> numbers_;
};

bool repeats_a_step(const Trace& trace, const std::vector<int>& selected) {
  c10::SmallVector<uint32_t, 64> lineages;
  for (size_t wanted = 64;; wanted *= 8) {  // a loop shows itself early
    while (lineages.size() < std::min(wanted, selected.size()))
      lineages.push_back(trace.ops[selected[lineages.size()]].lineage);
    std::sort(lineages.begin(), lineages.end());
    if (std::adjacent_find(lineages.begin(), lineages.end()) != lineages.end()) return true;
    if (lineages.size() == selected.size()) return false;
  }
}

void execute(Trace& trace, const std::vector<int>& selected) {
  if (!repeats_a_step(trace, selected)) return replay_all(trace, selected, kAlone);
  Assignment assignment;
  std::exception_ptr interrupted;
  try {
    assignment = schedule_for(trace, find_components(trace, selected));
  } catch (...) {
    interrupted = std::current_exception();
  }
  if (interrupted) {
    replay_all(trace, selected, "planning was interrupted");
    std::rethrow_exception(interrupted);
  }
  Launcher launcher(trace, assignment);
  for (const Step& step : assignment.schedule->steps) launcher.run(step);
  for (size_t plan = 0; plan < assignment.followers.size(); ++plan) {
    const char* const reason = assignment.schedule->reasons[plan];
    if (!reason) continue;
    for (const Component* component : assignment.followers[plan])
      replay_all(trace, component->ops, *reason ? reason : kAlone);
  }
}

}  // namespace

void flush(Trace& trace, const std::vector<int>& selected) {
  const BareDispatch bare;
  try {
    const c10::MultiStreamGuard streams(trace.streams);
    execute(trace, selected);
  } catch (...) {
    // Memory ran out, or a device failed: the ops that have not run are lost.
    for (int op : selected) {
      if (trace.ops[op].pending) spoil(trace.buffer_of(trace.ops[op].output));
      trace.retire(op);
    }
    throw;
  }
  for (int op : selected) trace.retire(op);
}

}  // namespace fb
