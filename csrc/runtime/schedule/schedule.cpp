#include "schedule/schedule.h"

#include <string_view>

#include "schedule/planner.h"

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
  py::list places, details, ops;
  const int* word = component.key.begin();
  for (int index : component.ops) {
    const Signature& signature = *trace.ops[index].signature;
    std::vector<std::vector<int>> operands;
    ++word;
    for (size_t at = 0; at < signature.op->parameters.size(); ++at) {
      const int count = signature.type.args[at].kind >= Kind::Scalar;
      operands.emplace_back(word, word + count);
      word += count;
    }
    ops.append(py::make_tuple(py::handle(static_cast<PyObject*>(signature.python)), operands, *word++,
                              trace.ops[index].is_short));
  }
  const auto read = [&](auto& fields) {
    std::memcpy(&fields, word, sizeof(fields));
    word += sizeof(fields) / sizeof(int);
  };
  const auto or_none = [](int number) { return number < 0 ? std::nullopt : std::optional(number); };
  for (PlaceFacts facts; places.size() < component.places.size();) {
    read(facts);
    places.append(py::make_tuple(to_python(c10::ScalarType(facts.dtype)), py::make_tuple(facts.shape, facts.device),
                                 bool(facts.flags & PlaceFacts::kScalar), facts.first_segment, facts.end_segment,
                                 or_none(facts.flags / PlaceFacts::kFreshUnit - 1),
                                 bool(facts.flags & PlaceFacts::kLive)));
  }
  for (PlaceDetails own; word != component.key.end();) {
    read(own);
    details.append(
        py::make_tuple(own.twin, own.rank, own.ones, or_none(own.order), bool(own.contiguous), bool(own.expanded)));
  }
  return planner.attr("plan_component")(places, details, ops);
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

Schedule to_schedule(py::handle schedule) {
  const auto fused = schedule.attr("fused").cast<std::vector<bool>>();
  std::vector<const char*> reasons;
  for (py::handle failure : schedule.attr("failures")) {
    reasons.push_back(fused[reasons.size()] ? nullptr : failure.is_none() ? kAlone : keep_text(py::str(failure)));
  }
  const auto to_scratch = [](py::handle given) {
    return Scratch{to_vector(given.attr("places"), to_int), given.attr("crowds").cast<std::vector<std::vector<int>>>(),
                   to_vector(given.attr("cached"), to_int), given.attr("sorted_by").cast<std::optional<int>>()};
  };
  return {reasons, Executable(schedule.attr("steps")), to_vector(schedule.attr("scratch"), to_scratch)};
}

struct Following {
  const Plan* plan = nullptr;
  std::vector<const Component*> components;
  bool in_a_loop = false;
};

}  // namespace

void forget_schedules() {
  ask_python([] { cache = {}; });
}

Assignment schedule_for(const Trace& trace, const std::vector<Component>& components) {
  if (cache.key_words > kMaxKeyWords || cache.schedules.size() > kMaxSchedules) forget_schedules();
  std::map<int, Following> by_plan;
  Following* last = nullptr;
  for (const Component& component : components) {
    if (!last || as_bytes(last->plan->key) != as_bytes(component.key)) {
      const Plan& plan = plan_for(trace, component);
      (last = &by_plan[plan.id])->plan = &plan;
    }
    last->in_a_loop |= !last->components.empty() || component.rows > 1 || component.joined;
    last->components.push_back(&component);
  }
  // The order decides which products share a batch, and so their bits. Ids would make it depend on earlier flushes.
  c10::SmallVector<Following*, 16> ordered;
  for (auto& [id, following] : by_plan) ordered.push_back(&following);
  std::ranges::sort(ordered, {}, [](const Following* following) -> auto& { return following->plan->key; });
  std::vector<int> key;
  for (const Following* following : ordered) key.push_back(2 * following->plan->id + following->in_a_loop);
  auto found = cache.schedules.find(key);
  if (found == cache.schedules.end()) {
    const auto ask = [&] {
      py::list plans;
      for (const Following* following : ordered)
        plans.append(py::make_tuple(following->plan->python, following->in_a_loop));
      return to_schedule(planner.attr("schedule")(plans));
    };
    found = cache.schedules.emplace(key, ask_python(ask)).first;
  }
  Assignment assignment{&found->second, {}};
  for (Following* following : ordered) assignment.followers.push_back(std::move(following->components));
  return assignment;
}

}  // namespace fb
