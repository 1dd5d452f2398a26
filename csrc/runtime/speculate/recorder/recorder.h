// The recorder writes a Record while the user's code runs on proxies. It lives only for that time.
#pragma once

#include "speculate/audit/fingerprint.h"
#include "speculate/recorder/counters.h"
#include "speculate/recorder/stacks.h"
#include "speculate/recorder/totals.h"
#include "speculate/run/guards.h"

namespace fb {

class Recorder final : public Speculation {
 public:
  // All of these outlive it.
  Recorder(Record& record, Names& names, Counters& counters, GuardChecker& checker);

  // These are defined in calls.cpp, distributed.cpp, numbers.cpp, groups.cpp and solvers.cpp.
  bool run(Operator& op, BoxedCall& call) override;
  bool run_collective(Operator& op, BoxedCall& call) override;
  bool run_on_dtensors(const Operator& op, BoxedCall& call) override;
  bool must_see(c10::ArrayRef<Argument> args, const at::Tensor* written) override;
  py::object item(const at::Tensor* tensor, c10::function_ref<PyObject*()> as_usual) override;
  Argument group_number(PyObject* object) override;

  bool is_symbolic(const at::TensorBase& tensor) override {
    const Value* const value = find(tensor);
    return value && value->is_symbolic;
  }
  const Reason* accumulate(const Signature& signature, c10::ArrayRef<Argument> args, at::Tensor& result,
                           c10::function_ref<const Reason*()> as_it_is) override {
    return takes_totals() ? totals.record_step(signature, args, result, as_it_is) : as_it_is();
  }
  bool check_all_rows(const Signature& signature, c10::ArrayRef<Argument> args, c10::ArrayRef<const Layout*> layouts,
                      const Layout& result) override {
    if (!record.group_numbers.empty()) check_group_numbers(signature, args);
    return has_stand_in_sizes && check_sizes(signature, args, layouts, result) && result.count > 1;
  }
  void admit(c10::ArrayRef<Argument> args, c10::ArrayRef<const at::Tensor*> written) override;
  void add_result(at::Tensor& result, bool is_ragged = false) override;
  void add_op(int op) override { append({admitted_, op, Compute{}}); }
  void add_draw(Draw draw, const at::Tensor& values) override;
  void require(const at::Tensor& number, Range range) override;
  void require_index(const at::Tensor& index, int64_t least, int64_t most) override;
  void touch(const at::Tensor& tensor, bool write) override;
  bool is_private(const c10::Storage& storage) override {
    const Value* const value = find(storage);
    return value && value->origin == Value::kMade && !value->is_ragged && !value->owner.is_uniform() &&
           record.other_holders(*value) == 1 && (!loop_start || index_of(*value) >= loop_start);
  }

  // The rows of a map cannot see each other, and those of a step can.
  bool takes_totals() const { return record.rows.of_optimizer; }

  // False if no call can have a lazy number among its arguments.
  bool has_lazy_numbers() const { return number_mark || has_group_numbers(); }
  bool has_group_numbers() const { return record.rows.merges_groups && record.rows.sorting.groups == Merging::Alike; }

  // A pointer to a value holds until the next one is added. It is null for memory that is not the speculation's.
  Value* find(const c10::Storage& storage) {
    const int index = record.find(storage);
    return index == kNone ? nullptr : &record.values[index];
  }
  Value* find(const at::TensorBase& tensor) { return tensor.has_storage() ? find(tensor.storage()) : nullptr; }
  bool is_ragged(const at::TensorBase& tensor) { return find(tensor) && find(tensor)->is_ragged; }
  const RowClass& kind_of(const Value& value) const { return *record.cohorts[value.owner.cohort()].kind; }
  int index_of(const Value& value) const { return &value - record.values.data(); }
  int add(Value value);
  void append(Instruction instruction);

  // Gives its index. A group is noted where the plain run would first communicate in it, since that is where it votes.
  int note_process_group(const std::string& name, c10::Device device);

  // Makes `owner` the owner of what depends on both. False if they are two different cohorts.
  bool join(Owner& owner, Owner other);
  bool knows_all_owners() const { return undecided_count_ == 0; }

  // Call this before a value that is not symbolic changes. The recorded ops get a copy of what it holds now.
  void freeze(const Value& value);
  void allow_rebinding(const at::Tensor& tensor);

  // Gives the outcome that Python is to assume for a 0-dim bool of a cohort's.
  bool add_guard(const at::Tensor& truth);
  // Checks the guards so far, and gives the value of a uniform number if one is given.
  Number evaluate(const at::Tensor& total = {});

  // Adds the ops so far to the fingerprints, and notes their order. All owners must be known.
  void finish_ops();

  Record& record;
  Names& names;
  Fingerprinter fingerprinter{record, names};
  Totals totals{*this};
  Stacks stacks{*this};

  Owner running_row;       // The cohort, where the function is called for one at a time.
  py::object number_mark;  // Each lazy number holds this object, so its reference count tells if one is still alive.
  py::object chains;       // See chains.cpp.
  py::object wanted_attribute;       // The name of a tensor's attribute that the speculation failed for want of.
  std::vector<const void*> proxies;  // The Python objects whose identity is not that of the row's.
  std::vector<std::pair<const void*, const void*>> copies;  // Copies of an optimizer's parts, with their originals.
  bool hashes_proxies = false;
  bool makes_optional_collectives = false;
  bool has_lone_stack = false;  // The step has stacked a single element, which may or may not be a total.
  int loop_start = 0;           // In a loop over merged groups: how many values there were before it. Otherwise 0.

 private:
  // What has an undecided owner, and must be told once that is decided.
  struct Undecided {
    std::vector<int> values, instructions;
  };

  // These are defined in ragged.cpp and groups.cpp.
  bool check_sizes(const Signature& signature, c10::ArrayRef<Argument> args, c10::ArrayRef<const Layout*> layouts,
                   const Layout& result);
  bool run_ragged_view(const Operator& op, BoxedCall& call);
  void check_group_numbers(const Signature& signature, c10::ArrayRef<Argument> args);

  void run_in_a_chain(const Operator& op, BoxedCall& call, c10::function_ref<void()> run);
  at::Tensor record_collective(Operator& op, torch::jit::Stack arguments);
  void record_solver(Operator& op, BoxedCall& call);
  void check_write(const Value& value);
  void set_owner(Value& value, Owner owner);
  void set_owner(size_t instruction, Owner owner);
  void drop_older_ops();

  Counters& counters_;
  GuardChecker& checker_;
  std::vector<size_t> guard_counts_;  // By cohort.
  std::vector<Undecided> undecided_;
  int undecided_count_ = 0;
  bool has_draws_ = false;
  ska::flat_hash_map<PyObject*, std::pair<int, py::object>> group_number_index_;
  Owner admitted_;        // The owner of the op that is being recorded.
  Owner finished_owner_;  // That of the last op which `finish_ops` has seen.
  // In an audit: the values that may soon die, how many of those have been looked at once, and the slots of dead ones.
  std::vector<int> recent_, free_;
  size_t older_ = 0;
};

// The one that this thread is recording with, if any.
inline Recorder* recorder() { return static_cast<Recorder*>(speculation); }

}  // namespace fb
