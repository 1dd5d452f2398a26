// Hands out workspaces, and prints and verifies records.
#include "speculate/ir/record.h"

namespace fb {
namespace {

// Guarded by the GIL.
std::vector<Workspace*>& spare_workspaces = *new std::vector<Workspace*>;

std::string value_text(const Record& record, int index) {
  if (index == kNone || !record.values[index].is_symbolic) return "constant";
  const int node = record.values[index].node;
  return node == kNone ? c10::str("%", index) : c10::str("row.", node);
}

std::string op_text(const Record& record, const Op& op) {
  std::vector<std::string> operands, results;
  const Trace& trace = record.trace;
  const auto text_of = [&](int view) {
    return c10::str(value_text(record, record.value_at(view)), IntArrayRef(trace.views[view].layout->sizes));
  };
  trace.for_each_input(op, [&](int view) { operands.push_back(text_of(view)); });
  if (op.signature->step_signature)
    operands = {operands[0], "each of " + value_text(record, record.value_at(trace.list(op.operands[1])[0]))};
  for (int at = 0; at < kMaxArguments; ++at) {
    if (op.signature->type.args[at].kind != Kind::Number) continue;
    operands.push_back(at == op.listed ? "the group's" : c10::str(trace.number(op, at, 0).real));
  }
  std::ranges::transform(trace.outputs(op), std::back_inserter(results), text_of);
  return c10::str(c10::Join(", ", results), " = ", op.signature->op->name, "(", c10::Join(", ", operands), ")");
}

std::string instruction_text(const Record& record, const Instruction& instruction) {
  const auto name = [&](int value) { return value_text(record, value); };
  const auto text =
      c10::overloaded([&](const auto&) { return op_text(record, record.trace.ops[instruction.op]); },
                      [&](const Draw& draw) { return c10::str(name(draw.result), " = draw ", draw.op->name); },
                      [&](const Guard& guard) {
                        return c10::str("guard ", name(guard.value), guard.assumed ? " is true" : " is false");
                      },
                      [&](const Requirement& x) {
                        return c10::str("require ", x.range.low, " <= ", name(x.value), " <= ", x.range.high);
                      },
                      [&](const Solution& solution) {
                        std::string text = solution.may_raise ? "solve first" : "keep";
                        for (int value : solution.values) text += " " + name(value);
                        return text;
                      },
                      [&](const Gather& gather) {
                        std::string text = name(gather.result) + " = gather";
                        for (const Event& term : gather.terms) text += " " + name(term.subject);
                        return text;
                      });
  const Owner owner = instruction.owner;
  return (owner.is_uniform() ? "uniform   " : c10::str("cohort ", owner.cohort(), "  ")) +
         std::visit(text, instruction.what);
}

}  // namespace

std::shared_ptr<Workspace> Workspace::take() {
  if (spare_workspaces.empty()) spare_workspaces.push_back(new Workspace);
  Workspace* const taken = spare_workspaces.back();
  spare_workspaces.pop_back();
  taken->layouts.trim();
  taken->stand_ins.trim();
  const auto give_back = [](Workspace* used) {
    used->recorded.drop();
    spare_workspaces.push_back(used);
  };
  return {taken, give_back};
}

std::string to_text(const Record& record) {
  std::ostringstream text;
  for (size_t at = 0; at < record.cohorts.size(); ++at)
    text << "cohort " << at << " stands for rows " << c10::ArrayRef(record.cohorts[at].rows) << '\n';
  for (const Instruction& instruction : record.instructions) text << instruction_text(record, instruction) << '\n';
  return text.str();
}

void verify(const Record& record) {
  if (record.is_audit) return;
  std::vector<bool> is_written(record.values.size());
  int next_op = 0;
  for (const Instruction& instruction : record.instructions) {
    const Owner owner = instruction.owner;
    const auto check = [&](bool holds, const char* fault) {
      TORCH_CHECK(holds, "a record is malformed: `", instruction_text(record, instruction), "` ", fault);
    };
    const bool is_op = instruction.as<Compute>() || instruction.as<Collective>();
    check(owner.is_uniform() || (owner.is_cohort() && size_t(owner.cohort()) < record.cohorts.size()), "has no owner");
    check(instruction.op == (is_op ? next_op++ : kNone), "is out of step with the trace");
    check(is_op || owner.is_uniform() == bool(instruction.as<Gather>()), "has an owner of the wrong kind");
    check(!is_op || is_collective(record.trace.ops[instruction.op].signature->op->role) == !instruction.as<Compute>(),
          "is of the wrong kind for its op");
    record.for_each_use(instruction, [&](int index, bool writes) {
      const Value& value = record.values[index];
      check(value.origin != Value::kStack, "uses a stack");
      check(!writes || (value.is_symbolic && value.owner == owner), "writes a value that is not its owner's");
      check(!value.is_ragged || (value.owner.is_cohort() && record.cohorts[value.owner.cohort()].kind->is_ragged()),
            "has stand-in sizes outside a ragged class");
      if (writes) is_written[index] = true;
      if (!value.is_symbolic || value.owner.is_uniform()) return;
      check(value.owner == owner || instruction.as<Gather>(), "reads a value of another row");
      check(value.origin != Value::kMade || value.has_contents || is_written[index], "reads what nothing has made");
    });
  }
  TORCH_CHECK(size_t(next_op) == record.trace.ops.size(), "a record is malformed: an op has no instruction");
}

}  // namespace fb
