// Finds the work that one rank can do for all: replicated products and factorisations, with the ops around them.
#include "speculate/ir/ranks.h"
#include "speculate/passes/passes.h"
#include "speculate/passes/replicas.h"

namespace fb {
namespace {

using SharedWork = CollectivePlan::SharedWork;

// It is 0 for an op that is not worth sharing.
double multiplications_of(const Record& record, const Instruction& instruction) {
  if (instruction.op == kNone) return 0;
  const Op& op = record.trace.ops[instruction.op];
  const Role role = op.signature->op->role;
  if (!op.is_opaque() || (role != Role::Multiplies && !is_solver(role))) return 0;
  const OpaqueCall& call = record.trace.call_of(op);
  const DimVector& sizes = call.operands[role == Role::Multiplies && call.arguments.size() > 3].geometry.sizes;
  if (sizes.size() < 2) return 0;
  const double count = element_count(sizes);
  return role == Role::Multiplies ? count * record.trace.views[op.output].layout->sizes.back()
                                  : count * std::min(sizes.back(), sizes.end()[-2]) * policy::kSolverCost;
}

class SharedWorkFinder {
 public:
  SharedWorkFinder(const Record& record, std::vector<CollectivePlan::Moment>& moments)
      : record_(record), moments_(moments), replicas_(find_replicas(record, moments)) {
    for (size_t at = 0; at < moments.size(); ++at) {
      const Instruction& instruction = record.instructions[at];
      if (moments[at] == CollectivePlan::kNever || instruction.as<Solution>()) continue;
      record.for_each_use(instruction, [&](int value, bool) {
        users_[value].push_back(at);
        is_a_cell_[value] = is_a_cell_[value] || instruction.op == kNone;
      });
    }
    for (const Outcome& outcome : record.outcomes) {
      for (const auto& [value, dtype] : outcome.numbers) is_a_cell_[value] = true;
    }
  }

  // `level` has the local ops of one cohort and moment. If there is such work, this gives them their turns.
  std::optional<SharedWork> find(const std::vector<int>& level) {
    const auto first =
        std::ranges::find_if(level, [&](int at) { return is_costly(at) && can_share(at, ~uint64_t(0)); });
    if (first == level.end()) return {};
    SharedWork work{record_.instructions[*first].owner.cohort(),
                    std::countr_zero(replicas_[*first].groups),
                    {moments_[*first].section, moments_[*first].level, CollectivePlan::kShared}};
    std::tie(work.rank, work.ranks) = place_in_group(record_.process_groups[work.group].first);
    const c10::Device device = record_.trace.call_of(record_.trace.ops[record_.instructions[*first].op]).device;
    if (work.ranks < 2 || device != record_.process_groups[work.group].second || !communicates_in_its_section(work))
      return {};
    const std::set<int> members = choose_members(level, uint64_t(1) << work.group);
    if (!take_turns(level, members)) return {};
    work.instructions.assign(members.begin(), members.end());
    describe(work, members);
    return work;
  }

 private:
  bool is_costly(int at) const { return multiplications_of(record_, record_.instructions[at]) > 0; }

  // What follows from no collective may have been computed in a dry run already. A cell has no storage to send.
  bool can_share(int at, uint64_t groups) const {
    bool can = (replicas_[at].groups & groups) && replicas_[at].follows_collective;
    record_.for_each_use(record_.instructions[at],
                         [&](int value, bool writes) { can &= !(writes && is_a_cell_[value]); });
    return can;
  }

  // Ranks agree only on the rows that communicate.
  bool communicates_in_its_section(const SharedWork& work) const {
    return std::ranges::any_of(record_.events<Collective>(), [&](const Event& x) {
      return x.cohort == work.cohort && moments_[x.subject].section == work.at.section &&
             record_.instructions[x.subject].as<Collective>()->group == work.group;
    });
  }

  // The work ends where each rank takes its own part. DTensor does that by `clone`, and one rank's part may be all.
  bool takes_a_part(const Op& op) const {
    bool takes = std::string_view(op.signature->op->name) == "clone";
    record_.trace.for_each_input(op, [&](int at) {
      const View& view = record_.trace.views[at];
      const int value = record_.value_at(at);
      takes |=
          value != kNone && view.layout->count * c10::elementSize(view.dtype) < record_.values[value].storage.nbytes();
    });
    return takes;
  }

  // Chooses the costly ops, those that go on with all of their results, and those that lead to either.
  std::set<int> choose_members(const std::vector<int>& level, uint64_t group) const {
    std::set<int> members, made, needed;
    for (int at : level) {
      const Instruction& instruction = record_.instructions[at];
      if (!can_share(at, group)) continue;
      bool goes_on = false;
      record_.for_each_use(instruction, [&](int value, bool) { goes_on |= made.contains(value); });
      if (!is_costly(at) && (!goes_on || takes_a_part(record_.trace.ops[instruction.op]))) continue;
      members.insert(at);
      record_.for_each_use(instruction, [&](int value, bool writes) {
        if (writes) made.insert(value);
      });
    }
    for (int at : level | std::views::reverse) {
      bool is_needed = members.contains(at);
      record_.for_each_use(record_.instructions[at],
                           [&](int value, bool writes) { is_needed |= writes && needed.contains(value); });
      if (!is_needed || !can_share(at, group)) continue;
      members.insert(at);
      record_.for_each_use(record_.instructions[at], [&](int value, bool) { needed.insert(value); });
    }
    return members;
  }

  // False, with nothing changed, if some other op must run between two of the members.
  bool take_turns(const std::vector<int>& level, const std::set<int>& members) {
    // What the members and the ops that must precede them use, and whether they write it.
    std::map<int, bool> of_members, of_earlier;
    std::vector<int> earlier;
    for (int at : level | std::views::reverse) {
      const auto conflicts = [&](const std::map<int, bool>& later) {
        bool does = false;
        record_.for_each_use(record_.instructions[at], [&](int value, bool writes) {
          const auto found = later.find(value);
          does |= found != later.end() && (writes || found->second);
        });
        return does;
      };
      const bool is_member = members.contains(at);
      if (is_member && conflicts(of_earlier)) return false;
      if (!is_member && !conflicts(of_members) && !conflicts(of_earlier)) continue;
      if (!is_member) earlier.push_back(at);
      record_.for_each_use(record_.instructions[at],
                           [&](int value, bool writes) { (is_member ? of_members : of_earlier)[value] |= writes; });
    }
    for (int at : members) moments_[at].turn = CollectivePlan::kShared;
    for (int at : earlier) moments_[at].turn = CollectivePlan::kBeforeShared;
    return true;
  }

  void describe(SharedWork& work, const std::set<int>& members) const {
    std::set<int> written, gathers;
    const auto add = [&](Word word) { work.digest = mixed(work.digest + 1, word); };
    const auto is_member = [&](int at) { return members.contains(at); };
    for (int at : members) {
      add(replicas_[at].name);
      work.multiplications += multiplications_of(record_, record_.instructions[at]);
      record_.for_each_use(record_.instructions[at], [&](int index, bool writes) {
        const Value& value = record_.values[index];
        const std::vector<int>& users = users_[index];
        const bool outlives = value.origin != Value::kMade || value.is_given;
        const bool is_private = !outlives && std::all_of(users.begin() + 1, users.end(), is_member);
        if (is_private && is_a_gather_for(work, users[0]) && gathers.insert(users[0]).second) {
          work.gathers.push_back(users[0]);
          add(replicas_[users[0]].name);
        }
        if (!writes || !written.insert(index).second || is_private) return;
        work.results.push_back(
            {index, outlives || value.has_contents || !is_member(users[0]) ? kNone : window_on(index, members)});
        add(mixed(written.size(), value.storage.nbytes()));
      });
    }
    for (int word : {work.group, work.ranks, work.at.level}) add(word);
  }

  bool is_a_gather_for(const SharedWork& work, int at) const {
    const Instruction& instruction = record_.instructions[at];
    return instruction.as<Collective>() && instruction.owner.is_cohort() && moments_[at].section == work.at.section &&
           record_.trace.ops[instruction.op].signature->op->role == Role::AllGathers;
  }

  // A kernel takes any strides, so a rank can hold just the part that its kernels use. An opaque op has fixed strides,
  // and an op that writes the value may be shared work itself.
  int window_on(int value, const std::set<int>& members) const {
    const Trace& trace = record_.trace;
    int window = kNone;
    bool fits = true;
    const auto see = [&](int at) {
      if (record_.value_at(at) != value) return;
      if (window == kNone || !trace.views[window].layout->count) window = at;
      const View &own = trace.views[at], &first = trace.views[window];
      fits &=
          !own.layout->count || (own.begin == first.begin && own.layout == first.layout && own.dtype == first.dtype &&
                                 own.layout->distinct && own.layout->sizes.size() <= kMostWindowDims);
    };
    for (int at : users_[value]) {
      if (members.contains(at)) continue;
      const Op& op = trace.ops[record_.instructions[at].op];
      fits &= !op.is_opaque();
      trace.for_each_input(op, see);
      fits &= record_.value_at(op.output) != value;
    }
    return fits ? window : kNone;
  }

  const Record& record_;
  std::vector<CollectivePlan::Moment>& moments_;
  const std::vector<Replica> replicas_;
  std::vector<std::vector<int>> users_{record_.values.size()};  // By value: the instructions that use it, in order.
  std::vector<bool> is_a_cell_ = std::vector<bool>(record_.values.size());
};

}  // namespace

std::vector<SharedWork> find_shared_work(const Record& record, std::vector<CollectivePlan::Moment>& moments) {
  std::map<std::pair<int, CollectivePlan::Moment>, std::vector<int>> levels;
  bool has_costly_ops = false;
  for (const auto [cohort, at] : record.events<Compute>()) {
    if (moments[at] == CollectivePlan::kNever) continue;
    levels[{cohort, moments[at]}].push_back(at);
    has_costly_ops |= multiplications_of(record, record.instructions[at]) > 0;
  }
  std::vector<SharedWork> found;
  if (!has_costly_ops) return found;
  SharedWorkFinder finder(record, moments);
  for (const auto& [when, level] : levels) {
    if (std::optional<SharedWork> work = finder.find(level)) found.push_back(std::move(*work));
  }
  return found;
}

}  // namespace fb
