// A value is replicated if a gather or an all-reduce made it so, if DTensor says so, or if it is a constant whose name
// covers its contents. What is computed from such values alone is replicated too.
#include "speculate/passes/replicas.h"

#include "speculate/ir/ranks.h"
#include "speculate/rows/shards.h"

namespace fb {
namespace {

constexpr uint64_t kAllGroups = ~uint64_t(0);

uint64_t bit_of(size_t group) { return group < 64 ? uint64_t(1) << group : 0; }
Word name_of(std::string_view text) { return std::hash<std::string_view>()(text); }
Word name_of(const Operator& op) { return name_of(c10::str(op.handle.operator_name())); }

Word name_of(const Number& number) {
  Word name = Word(number.type);
  for (Part part : {Part::Integer, Part::Real, Part::Imag}) name = mixed(name + 1, number.word(part));
  return name;
}

Word name_of(Strided view, int64_t begin, c10::ScalarType dtype) {
  Word name = mixed(begin + 1, Word(dtype));
  for (size_t dim = 0; dim < view.sizes.size(); ++dim)
    name = mixed(mixed(name + 1, view.sizes[dim]), view.strides[dim]);
  return name;
}

// Gives 0 for memory on a device that the step has not filled itself, since reading that would make the host wait.
Word name_of_constant(const Record& record, const c10::Storage& storage, ByteRange bytes) {
  if (storage.device().is_cpu())
    return name_of({static_cast<const char*>(storage.data()) + bytes.begin, size_t(bytes.end - bytes.begin)}) | 1;
  const int value = record.find(storage);
  return value == kNone ? 0 : record.values[value].recipe;
}

// Each rank has a device of its own, so only its type counts. Gives 0 as `name_of_constant` does.
Word name_of(const Record& record, c10::ArrayRef<c10::IValue> arguments, bool reads = true) {
  Word all = 1;
  for (const c10::IValue& x : arguments) {
    Word own = 0;
    if (x.isList()) {
      if (!(own = name_of(record, x.toListRef(), reads))) return 0;
    } else if (x.isTensor() && x.toTensor().defined()) {
      const at::Tensor& tensor = x.toTensor();
      if (reads && (!is_ordinary(tensor) || !(own = name_of_constant(record, tensor.storage(), byte_range(tensor)))))
        return 0;
      own = mixed(own + 1, name_of(strided(tensor), first_byte(tensor), tensor.scalar_type()));
    } else {
      own = x.isScalar()   ? name_of(Number::of(x.toScalar()))
            : x.isDevice() ? Word(x.toDevice().type())
                           : name_of(c10::str(x));
    }
    all = mixed(all + 1, own);
  }
  return all | 1;
}

class ReplicaFinder {
 public:
  explicit ReplicaFinder(const Record& record) : record_(record) {}

  Replica follow(const Instruction& instruction) {
    Replica result;
    if (const Collective* const collective = instruction.as<Collective>()) {
      const Role role = trace_.ops[instruction.op].signature->op->role;
      const size_t earlier = collectives_[instruction.owner]++;
      if (role == Role::AllGathers || role == Role::AllReduces)
        result = {bit_of(collective->group), mixed(earlier + 1, instruction.owner.is_uniform()), true};
    } else if (instruction.op != kNone) {
      result = follow(trace_.ops[instruction.op]);
    }
    Word name = result.name;
    record_.for_each_use(instruction, [&](int value, bool writes) {
      if (writes) values_[value] = Replica{result.groups, name = mixed(name, 1), result.follows_collective};
    });
    return result;
  }

 private:
  // What a destination held before counts as an input, since the op may write only a part of it.
  Replica follow(const Op& op) {
    Replica result{kAllGroups};
    const auto add = [&](int at, const Replica& own) {
      const View& view = trace_.views[at];
      result.groups &= own.groups;
      result.follows_collective |= own.follows_collective;
      result.name = mixed(mixed(result.name + 1, own.name), name_of(*view.layout, view.begin, view.dtype));
    };
    const auto for_each_view = [&](auto visit) {
      trace_.for_each_input(op, visit);
      std::ranges::for_each(trace_.outputs(op), visit);
    };
    for_each_view([&](int view) {
      if (is_symbolic(view)) add(view, of_value(record_.value_at(view)));
    });
    if (!result.groups) return {};  // This saves hashing the constants.
    for_each_view([&](int view) {
      if (!is_symbolic(view)) add(view, of_constant(trace_.buffer_of(view).storage, trace_.views[view].bytes()));
    });
    result.name = mixed(result.name, name_of_call(op));
    return result;
  }

  Word name_of_call(const Op& op) const {
    Word name = name_of(*op.signature->op);
    if (op.is_opaque()) {
      const OpaqueCall& call = trace_.call_of(op);
      for (size_t at = 0; at < call.floats.size(); ++at)
        name = mixed(name + 1, name_of(trace_.numbers[op.operands[Op::kFloats] + at]));
      return mixed(mixed(name, call.precision), name_of(record_, call.arguments));
    }
    for (int at = 0; at < kMaxArguments; ++at) {
      const ArgType& type = op.signature->type.args[at];
      name = mixed(mixed(name + 1, Word(type.kind)), Word(type.dtype));
      if (type.kind == Kind::Number) name = mixed(name, name_of(trace_.number(op, at, 0)));
    }
    return mixed(name, name_of(record_, op.signature->options));
  }

  bool is_symbolic(int view) const {
    const int value = record_.value_at(view);
    return value != kNone && record_.values[value].is_symbolic;
  }

  Replica of_constant(const c10::Storage& storage, ByteRange bytes) const {
    if (bytes.begin >= bytes.end) return {kAllGroups};
    const Word name = name_of_constant(record_, storage, bytes);
    return {name ? kAllGroups : 0, name};
  }

  const Replica& of_value(int index) {
    std::optional<Replica>& known = values_[index];
    if (known) return *known;
    const Value& value = record_.values[index];
    if (value.origin == Value::kRow) return *(known = Replica{groups_that_replicate(value), mixed(2, value.node)});
    if (value.origin != Value::kMade) return known.emplace();
    return *(known = of_constant(value.storage, {0, value.has_contents ? int64_t(value.storage.nbytes()) : 0}));
  }

  // A DTensor's node comes just before its local tensor's. All of the value may be overwritten by what another rank
  // sends, so it must have no gaps, which could belong to other tensors.
  uint64_t groups_that_replicate(const Value& value) const {
    const Cohort& cohort = record_.cohorts[value.owner.cohort()];
    if (value.node == 0 || cohort.kind->nodes[value.node - 1].container != Container::DTensor) return 0;
    const py::handle dtensor = record_.rows.nodes(cohort.rows[0])[value.node - 1].object;
    const at::Tensor& local = local_tensor(dtensor.ptr());
    if (!is_dense(strided(local)) || local.nbytes() != value.storage.nbytes() ||
        std::ranges::count(cohort.kind->nodes, value.node, &NodeFacts::anchor) > 1)
      return 0;
    const py::object names = ranks_helper.attr("replicating_groups")(dtensor);
    uint64_t groups = 0;
    for (size_t at = 0; at < record_.process_groups.size(); ++at)
      groups |= names.contains(record_.process_groups[at].first) ? bit_of(at) : 0;
    return groups;
  }

  const Record& record_;
  const Trace& trace_ = record_.trace;
  std::vector<std::optional<Replica>> values_{record_.values.size()};
  std::map<Owner, size_t> collectives_;  // How many each owner has had so far.
};

}  // namespace

std::vector<Replica> find_replicas(const Record& record, c10::ArrayRef<CollectivePlan::Moment> moments) {
  ReplicaFinder finder(record);
  std::vector<Replica> replicas;
  for (size_t at = 0; at < moments.size(); ++at)
    replicas.push_back(moments[at] == CollectivePlan::kNever ? Replica{} : finder.follow(record.instructions[at]));
  return replicas;
}

Word recipe_of(const Record& record, const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  const Word name = name_of(record, arguments, op.access != Access::Metadata);
  return name ? mixed(mixed(name, name_of(op)), Word(c10::get_default_dtype_as_scalartype())) | 1 : 0;
}

}  // namespace fb
