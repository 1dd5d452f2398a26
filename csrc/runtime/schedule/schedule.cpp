#include "schedule/schedule.h"

#include "core/planner.h"

namespace fb {
namespace {

// A program whose structure keeps changing must not fill the memory.
constexpr size_t kMaxPlannedOps = 1 << 17, kMaxSchedules = 1 << 10;

struct Plan {
  int id;
  std::vector<OpFacts> ops;
  std::vector<ViewFacts> views;
  std::vector<ViewDetails> details;
  std::vector<int> operands;
  py::object python;

  Structure structure() const { return {ops, views, details, operands}; }
};

struct StructureHash {
  size_t operator()(const Structure& structure) const {
    Word hash = 0;
    for (std::string_view part : structure.bytes()) hash = mixed(hash, std::hash<std::string_view>()(part));
    return hash;
  }
};

// A plan's id, and whether it is worth kernels of its own.
using PlanUse = std::pair<int, bool>;

struct Cache {
  ska::flat_hash_map<Structure, std::unique_ptr<Plan>, StructureHash> plans;
  std::map<std::vector<PlanUse>, Schedule> schedules;
  size_t planned_ops = 0;
};

Cache& cache = *new Cache;

py::object ask_for_plan(const Trace& trace, const Component& component) {
  py::list views, details, ops;
  const int* listed = component.structure.operands.data();
  for (size_t op = 0; op < component.ops.size(); ++op) {
    const Signature& signature = *trace.ops[component.ops[op]].signature;
    const OpFacts& facts = component.structure.ops[op];
    if (signature.is_opaque) {
      const auto take = [&](int count) { return listed += count, std::vector(listed - count, listed); };
      const std::vector<std::vector<int>> operands{take(facts.inputs[0]), take(facts.inputs[1])};
      ops.append(py::make_tuple(signature.op->name, operands, facts.output, false));
      continue;
    }
    std::vector<std::vector<int>> operands(signature.op->parameters.size());
    for (size_t at = 0; at < operands.size(); ++at) {
      if (signature.type.args[at].kind >= Kind::Scalar) operands[at] = {facts.inputs[at]};
    }
    ops.append(py::make_tuple(py::handle(static_cast<PyObject*>(signature.python)), operands, facts.output,
                              bool(facts.is_short)));
  }
  const auto or_none = [](int number) { return number == kNone ? std::nullopt : std::optional(number); };
  for (const ViewFacts& facts : component.structure.views) {
    views.append(py::make_tuple(to_python(c10::ScalarType(facts.dtype)), py::make_tuple(facts.shape, facts.device),
                                bool(facts.is_scalar), facts.first_segment, facts.end_segment, or_none(facts.fresh),
                                bool(facts.is_live)));
  }
  for (const ViewDetails& own : component.structure.details) {
    details.append(
        py::make_tuple(own.alias, own.rank, own.ones, or_none(own.order), bool(own.contiguous), bool(own.expanded)));
  }
  return planner.attr("plan_component")(views, details, ops);
}

const Plan& plan_for(const Trace& trace, const Component& component) {
  const Structure& structure = component.structure;
  if (const auto found = cache.plans.find(structure); found != cache.plans.end()) return *found->second;
  auto plan = ask_python([&] {
    return std::make_unique<Plan>(Plan{int(cache.plans.size()), structure.ops.vec(), structure.views.vec(),
                                       structure.details.vec(), structure.operands.vec(),
                                       ask_for_plan(trace, component)});
  });
  cache.planned_ops += structure.ops.size();
  const Structure key = plan->structure();
  return *(cache.plans[key] = std::move(plan));
}

Schedule to_schedule(py::handle schedule) {
  const auto fused = schedule.attr("fused").cast<std::vector<bool>>();
  std::vector<const Reason*> why_plain;
  for (py::handle failure : schedule.attr("failures")) {
    why_plain.push_back(fused[why_plain.size()] ? nullptr : failure.is_none() ? reasons::kAlone : to_reason(failure));
  }
  const auto to_scratch = [](py::handle given) {
    return Scratch{to_vector(given.attr("views"), to_int),
                   given.attr("live_sets").cast<std::vector<std::vector<int>>>(),
                   to_vector(given.attr("cached"), to_int), to_vector(given.attr("readers"), to_int),
                   given.attr("sorted_by").cast<std::optional<int>>()};
  };
  return {why_plain, Executable(schedule.attr("steps")), to_vector(schedule.attr("scratch"), to_scratch),
          schedule.attr("is_provisional").cast<bool>()};
}

struct Following {
  const Plan* plan = nullptr;
  std::vector<const Component*> components;
  bool pays = false;
};

}  // namespace

void forget_schedules() {
  ask_python([] { cache = {}; });
}

Assignment schedule_for(const Trace& trace, const std::vector<Component>& components) {
  if (cache.planned_ops > kMaxPlannedOps || cache.schedules.size() > kMaxSchedules) forget_schedules();
  std::map<int, Following> by_plan;
  Following* last = nullptr;
  for (const Component& component : components) {
    if (!last || last->plan->structure() != component.structure) {
      const Plan& plan = plan_for(trace, component);
      (last = &by_plan[plan.id])->plan = &plan;
    }
    last->pays = last->pays || !last->components.empty() || component.rows > 1 || component.joined ||
                 is_large_chain(trace, component.ops);
    last->components.push_back(&component);
  }
  // The order decides which products share a batch, and so their bits. Ids would make it depend on earlier flushes.
  c10::SmallVector<Following*, 16> ordered;
  for (auto& [id, following] : by_plan) ordered.push_back(&following);
  std::ranges::sort(ordered, std::less<>(), [](const Following* following) { return following->plan->structure(); });
  std::vector<PlanUse> key;
  for (const Following* following : ordered) key.emplace_back(following->plan->id, following->pays);
  auto found = cache.schedules.find(key);
  if (found == cache.schedules.end() || found->second.is_provisional) {
    const auto ask = [&] {
      py::list plans;
      for (const Following* following : ordered) plans.append(py::make_tuple(following->plan->python, following->pays));
      Schedule schedule = to_schedule(planner.attr("schedule")(plans));
      for (size_t plan = 0; plan < ordered.size(); ++plan) {
        if (schedule.reasons[plan] || plan_fits(trace, *ordered[plan]->components[0], schedule, plan)) continue;
        schedule.reasons[plan] = reasons::kPlanDoesNotFit;
        planner.attr("fall_back")(planner.attr("Reason")(*to_python(reasons::kPlanDoesNotFit)));
      }
      return schedule;
    };
    found = cache.schedules.insert_or_assign(key, ask_python(ask, trace.streams.all())).first;
  }
  Assignment assignment{&found->second, {}};
  for (Following* following : ordered) assignment.followers.push_back(std::move(following->components));
  return assignment;
}

}  // namespace fb
