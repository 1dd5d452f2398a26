// The planner and the runtime each have their own view of a component. A launch trusts the plan's indices, so they are
// checked first: a disagreement must end in plain PyTorch, and never in a stray access.

#include "schedule/schedule.h"

namespace fb {
namespace {

class PlanVerifier {
 public:
  PlanVerifier(const Trace& trace, const Component& component, const Scratch& scratch)
      : trace_(trace), component_(component), scratch_(scratch) {}

  bool admits(const Task& task, const Kernel* kernel) const {
    if (!std::ranges::all_of(task.ops, [&](int op) { return has_op(op); })) return false;
    if (!std::ranges::all_of(task.frees, [&](int slot) { return has_slot(slot); })) return false;
    return kernel ? admits_launch(task, *kernel) : admits_call(task);
  }

  bool admits_scratch() const {
    const auto are_tensors = [&](const std::vector<int>& views) {
      return std::ranges::all_of(views, [&](int view) { return is_tensor(view); });
    };
    return are_tensors(scratch_.views) && are_tensors(scratch_.cached) &&
           (!scratch_.sorted_by || is_tensor(*scratch_.sorted_by));
  }

 private:
  bool has_op(int op) const { return size_t(op) < component_.ops.size(); }
  bool has_view(int view) const { return size_t(view) < component_.views.size(); }
  bool has_slot(int slot) const { return size_t(slot) < scratch_.views.size(); }
  bool is_tensor(int view) const { return has_view(view) && component_.views[view] >= 0; }
  bool is_tensor_or_absent(int view) const { return view == Task::kNoView || is_tensor(view); }
  const Op& op_at(int op) const { return trace_.ops[component_.ops[op]]; }

  bool admits_operand(const Task::Operand& given, const Kernel::Operand& wanted) const {
    if (wanted.map == Map::Listed) return given.views.size() == 1 && has_view(given.first) && !is_tensor(given.first);
    if (!is_tensor_or_absent(given.first) || !is_tensor_or_absent(given.like)) return false;
    if (given.scratch != Task::kNoView && !has_slot(given.scratch)) return false;
    if (given.first == Task::kNoView) return !wanted.loaded || wanted.map == Map::Position;
    return int64_t(c10::elementSize(trace_.views[component_.views[given.first]].dtype)) == wanted.itemsize;
  }

  bool admits_number(const Task::NumberRef& number) const {
    if (!has_op(number.op) || size_t(number.position) >= kMaxArguments) return false;
    const Kind kind = op_at(number.op).signature->type.args[number.position].kind;
    return kind != Kind::Absent && kind < Kind::Scalar;
  }

  bool admits_launch(const Task& task, const Kernel& kernel) const {
    return std::ranges::equal(task.operands, kernel.operands,
                              [&](const auto& given, const auto& wanted) { return admits_operand(given, wanted); }) &&
           int(task.numbers.size()) == kernel.numbers &&
           std::ranges::all_of(task.numbers, [&](const auto& number) { return admits_number(number); }) &&
           is_tensor_or_absent(task.slices_like) &&
           std::ranges::none_of(task.ops, [&](int op) { return op_at(op).is_opaque(); });
  }

  bool admits_call(const Task& task) const {
    if (task.ops.size() != 1 || !op_at(task.ops[0]).is_opaque()) return false;
    const Op& op = op_at(task.ops[0]);
    const size_t reads = op.takes_list() ? 0 : trace_.list(op.operands[Op::kReads]).size();
    const auto is_bound = [&](const Task::Operand& given) {
      return is_tensor(given.first) && (given.scratch == Task::kNoView || has_slot(given.scratch));
    };
    return task.operands.size() == reads + trace_.outputs(op).size() && std::ranges::all_of(task.operands, is_bound);
  }

  const Trace& trace_;
  const Component& component_;
  const Scratch& scratch_;
};

}  // namespace

bool plan_fits(const Trace& trace, const Component& component, const Schedule& schedule, int plan) {
  const PlanVerifier verifier(trace, component, schedule.scratch[plan]);
  std::vector<int> times_done(component.ops.size());
  for (const Step& step : schedule.executable.steps()) {
    for (const Task& task : step.tasks) {
      if (task.plan != plan) continue;
      if (!verifier.admits(task, step.kernel.get())) return false;
      for (int op : task.ops) ++times_done[op];
    }
  }
  for (size_t op = 0; op < times_done.size(); ++op) {
    const bool is_needed = component.structure.views[component.structure.ops[op].output].is_live;
    if (times_done[op] > 1 || (is_needed && times_done[op] == 0)) return false;
  }
  return verifier.admits_scratch();
}

}  // namespace fb
