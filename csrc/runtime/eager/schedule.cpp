#include "eager/schedule.h"

#include <string_view>

#include "eager/planner.h"

namespace fb {
namespace {

// Programs whose structure never settles must not fill the memory.
constexpr size_t kMaxKeyWords = 1 << 20, kMaxSchedules = 1 << 10;

struct Plan {
  int id;
  std::vector<int> key;
  py::object python;
};

struct Cache {
  ska::flat_hash_map<std::string_view, std::unique_ptr<Plan>> plans;
  std::map<std::vector<int>, Schedule> schedules;
  size_t key_words = 0;
};

Cache& cache = *new Cache;

std::string_view as_bytes(c10::ArrayRef<int> key) {
  return {reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int)};
}

py::object ask_for_plan(const Trace& trace, const Component& component) {
  py::list places, ops;
  for (size_t at = 0; at < component.places.size(); ++at) {
    const PlaceFacts facts = component.facts(at);
    places.append(py::make_tuple(to_python(c10::ScalarType(facts.dtype)), py::make_tuple(facts.shape, facts.device),
                                 bool(facts.flags & PlaceFacts::kScalar), facts.first_segment, facts.end_segment,
                                 bool(facts.flags & PlaceFacts::kTemporary), bool(facts.flags & PlaceFacts::kLive)));
  }
  const int* word = component.key.begin();
  for (int index : component.ops) {
    const Signature& signature = *trace.ops[index].signature;
    std::vector<std::vector<int>> operands;
    ++word;
    for (size_t at = 0; at < signature.op->parameters.size(); ++at) {
      const Kind kind = signature.type.args[at].kind;
      const int count = kind == Kind::List ? *word++ : kind >= Kind::Scalar;
      operands.emplace_back(word, word + count);
      word += count;
    }
    ops.append(py::make_tuple(py::handle(static_cast<PyObject*>(signature.python)), operands, *word++));
  }
  return planner.attr("plan_component")(places, ops);
}

const Plan& plan_for(const Trace& trace, const Component& component) {
  if (const auto found = cache.plans.find(as_bytes(component.key)); found != cache.plans.end()) return *found->second;
  auto plan = ask_python([&] {
    return std::make_unique<Plan>(Plan{int(cache.plans.size()), component.key.vec(), ask_for_plan(trace, component)});
  });
  cache.key_words += plan->key.size();
  const std::string_view key = as_bytes(plan->key);
  return *(cache.plans[key] = std::move(plan));
}

Task to_task(py::handle task) {
  const auto to_operand = [](py::handle operand) {
    const auto [places, stored] = operand.cast<std::pair<std::vector<int>, bool>>();
    return Task::Operand{places, stored};
  };
  const auto to_ref = [](py::handle number) {
    const auto [op, position, part] = number.cast<std::tuple<int, int, int>>();
    return Task::NumberRef{op, position, Part(part)};
  };
  return {to_int(task.attr("plan")), to_vector(task.attr("ops"), to_int), to_vector(task.attr("operands"), to_operand),
          to_vector(task.attr("numbers"), to_ref), to_vector(task.attr("frees"), to_int)};
}

Schedule to_schedule(py::handle schedule) {
  const auto to_reason = [](py::handle reason) { return reason.is_none() ? nullptr : keep_text(py::str(reason)); };
  const auto to_step = [](py::handle step) {
    return Step{step.attr("kernel").cast<std::shared_ptr<Kernel>>(), to_vector(step.attr("tasks"), to_task)};
  };
  return {to_vector(schedule.attr("reasons"), to_reason), to_vector(schedule.attr("steps"), to_step)};
}

}  // namespace

void forget_schedules() {
  ask_python([] { cache = {}; });
}

Assignment schedule_for(const Trace& trace, const std::vector<Component>& components) {
  if (cache.key_words > kMaxKeyWords || cache.schedules.size() > kMaxSchedules) forget_schedules();
  std::map<int, std::pair<const Plan*, std::vector<const Component*>>> by_plan;
  const Plan* plan = nullptr;
  for (const Component& component : components) {
    if (!plan || as_bytes(plan->key) != as_bytes(component.key)) plan = &plan_for(trace, component);
    auto& entry = by_plan[plan->id];
    entry.first = plan;
    entry.second.push_back(&component);
  }
  std::vector<int> key;
  for (const auto& [id, entry] : by_plan) key.push_back(2 * id + (entry.second.size() > 1));
  auto found = cache.schedules.find(key);
  if (found == cache.schedules.end()) {
    const auto ask = [&] {
      py::list plans;
      for (const auto& [id, entry] : by_plan)
        plans.append(py::make_tuple(entry.first->python, entry.second.size() > 1));
      return to_schedule(planner.attr("schedule")(plans));
    };
    found = cache.schedules.emplace(key, ask_python(ask)).first;
  }
  Assignment assignment{&found->second};
  for (auto& [id, entry] : by_plan) assignment.followers.push_back(std::move(entry.second));
  return assignment;
}

}  // namespace fb
