// Binds every row to the record of its cohort, runs that, and repeats the outcome.
#include <ATen/ops/as_strided.h>

#include "core/collector.h"
#include "core/memory.h"
#include "core/tensors.h"
#include "intercept/block.h"
#include "schedule/flush.h"
#include "speculate/mapping.h"
#include "trace/results.h"

namespace fb {
namespace {

// For each memory, whether a tensor on it outlives the call.
std::vector<bool> given_memories(const Mapping& mapping) {
  std::vector<bool> given(mapping.speculation.memories.size());
  for (const Outcome& outcome : mapping.outcomes) {
    for (const TensorRecipe& recipe : outcome.tensors) given[recipe.memory] = true;
  }
  return given;
}

class Commit {
 public:
  explicit Commit(Mapping& mapping)
      : mapping_(mapping), rows_(*mapping.rows), trace_(*mapping.trace), made_(mapping.speculation.memories.size()) {}

  py::list run(py::handle finish) {
    const std::vector<bool> given = given_memories(mapping_);
    for (size_t at = 0; at < made_.size(); ++at) allocate(at, given[at]);
    for (size_t at = 0; at < made_.size(); ++at) bind(at, given[at]);
    std::exception_ptr interrupted;
    try {
      run_ops();
      if (PyErr_CheckSignals() < 0) throw py::error_already_set();
    } catch (const py::error_already_set&) {
      interrupted = std::current_exception();  // the ops have run all the same, so the state must follow
    }
    const py::list results = repeat_outcomes();
    if (!finish.is_none()) finish(results);
    if (interrupted) std::rethrow_exception(interrupted);
    return results;
  }

 private:
  py::list repeat_outcomes() {
    const CollectorPause pause;
    const NotRecording plain;
    py::list results(rows_.size());
    for (size_t cohort = 0; cohort < mapping_.cohorts.size(); ++cohort) {
      outcome_ = &mapping_.outcomes[cohort];
      node_count_ = mapping_.cohorts[cohort].kind->nodes.size();
      const std::vector<int>& members = mapping_.cohorts[cohort].rows;
      for (member_ = 0; member_ < members.size(); ++member_) {
        nodes_ = rows_.nodes(members[member_]);
        PyList_SET_ITEM(results.ptr(), members[member_], repeat_outcome().release().ptr());
      }
    }
    return results;
  }

  // All that can fail for want of memory before the ops run comes before the first write.
  void allocate(size_t index, bool given) {
    const Speculation::Memory& memory = mapping_.speculation.memories[index];
    if (memory.origin != Speculation::Memory::kMade || memory.owner == kNone || !(given || memory.has_value)) return;
    for (size_t row = 0; row < mapping_.cohorts[memory.owner].rows.size(); ++row) {
      made_[index].push_back(memory.has_value ? copy_of(memory.storage)
                                              : unallocated_storage(memory.storage.nbytes(), memory.storage.device()));
    }
  }

  void bind(size_t index, bool given) {
    const Speculation::Memory& memory = mapping_.speculation.memories[index];
    if (memory.owner == kNone) return;
    const std::vector<int>& members = mapping_.cohorts[memory.owner].rows;
    const bool of_row = memory.origin == Speculation::Memory::kRow;
    for (size_t at = 0; of_row && memory.changed && at < members.size(); ++at) {
      const Node& node = rows_.nodes(members[at])[memory.node];
      std::memcpy(static_cast<char*>(node.storage.mutable_data()) + node.begin, memory.storage.data(),
                  memory.storage.nbytes());
    }
    const int buffer = memory.symbolic ? trace_.find_buffer(memory.storage) : kNone;
    if (buffer == kNone) return;
    Column column{members.size(), {}, memory.storage.nbytes()};
    column.rows.reserve(of_row ? members.size() : made_[index].size());
    for (const c10::Storage& storage : made_[index]) column.rows.push_back({storage, 0, nullptr});
    for (size_t at = 0; of_row && at < members.size(); ++at) {
      Node& node = rows_.nodes(members[at])[memory.node];
      column.rows.push_back({given ? node.storage : std::move(node.storage), node.begin - memory.lead, nullptr});
    }
    trace_.widen(buffer, std::move(column));
  }

  void run_ops() {
    std::vector<int> selected(trace_.ops.size());
    for (size_t op = 0; op < selected.size(); ++op) {
      trace_.ops[selected[op] = op].width = mapping_.cohorts[mapping_.speculation.owners[op]].rows.size();
      trace_.ops[op].joined = true;
    }
    if (selected.empty()) return;
    const py::gil_scoped_release released;
    const TraceLock lock;
    const ScopedCause cause(kEndOfBlock);
    fb::run_ops(trace_, selected);
  }

  static const at::Tensor& tensor_at(const Node* nodes, int node) {
    return THPVariable_Unpack(nodes[node].object.ptr());
  }

  py::object repeat_outcome() {
    for (const auto& [node, steps] : outcome_->version_steps) {
      auto& counter = const_cast<c10::VariableVersion&>(tensor_at(nodes_, node).getIntrusivePtr()->version_counter());
      steps == 1 ? counter.bump() : counter.set_version(counter.current_version() + steps);
    }
    // Views are of the row's tensors as they were before any is rebound.
    tensors_.clear();
    for (const TensorRecipe& recipe : outcome_->tensors) tensors_.push_back(make_tensor(recipe));
    for (const Edit& edit : outcome_->edits) apply(edit);
    return make(outcome_->result);
  }

  c10::VariableVersion counter_for(const TensorRecipe& recipe) const {
    if (recipe.counter == kNone) return c10::VariableVersion(uint32_t(recipe.version));
    const py::object& holder =
        recipe.counter < node_count_ ? nodes_[recipe.counter].object : tensors_[recipe.counter - node_count_];
    return THPVariable_Unpack(holder.ptr()).getIntrusivePtr()->version_counter();
  }

  py::object make_tensor(const TensorRecipe& recipe) const {
    const Speculation::Memory& memory = mapping_.speculation.memories[recipe.memory];
    const at::Tensor* const anchor = memory.node == kNone ? nullptr : &tensor_at(nodes_, memory.node);
    const int64_t offset =
        (recipe.begin + (anchor ? nodes_[memory.node].begin - memory.lead : 0)) / c10::elementSize(recipe.dtype);
    std::optional<c10::InferenceMode> mode;
    if (recipe.is_inference != c10::InferenceMode::is_enabled()) mode.emplace(recipe.is_inference);
    at::Tensor tensor;
    if (recipe.base != kNone) {
      const c10::AutoGradMode mode_then(recipe.made_with_grad);
      tensor = tensor_at(nodes_, recipe.base).as_strided(recipe.geometry.sizes, recipe.geometry.strides, offset);
    } else {
      tensor = tensor_on(anchor ? nodes_[memory.node].storage : made_[recipe.memory][member_], recipe.dtype,
                         recipe.geometry, offset);
      if (!recipe.is_inference) {
        tensor.getIntrusivePtr()->set_version_counter(counter_for(recipe));
      }
      if (recipe.requires_grad) tensor.set_requires_grad(true);
    }
    if (!recipe.type) return to_python(std::move(tensor));
    return owned(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(recipe.type.ptr())));
  }

  py::object make(const Recipe& recipe) const {
    if (recipe.kind == Recipe::kNode) return nodes_[recipe.index].object;
    if (recipe.kind == Recipe::kConstant) return recipe.object;
    if (recipe.kind == Recipe::kTensor) return tensors_[recipe.index];
    if (recipe.container == Container::Tuple) {
      c10::SmallVector<py::object, 4> items;
      for (const Recipe& item : recipe.items) items.push_back(make(item));
      return tuple_of(recipe.object, items);
    }
    py::object container = empty_like(recipe.object.ptr(), recipe.container);
    fill(container.ptr(), recipe);
    return container;
  }

  void fill(PyObject* container, const Recipe& recipe) const {
    for (size_t at = 0; at < recipe.items.size(); ++at) {
      add_item(container, recipe.container, recipe.keys.empty() ? nullptr : recipe.keys[at].ptr(),
               make(recipe.items[at]));
    }
  }

  void apply(const Edit& edit) const {
    PyObject* const node = nodes_[edit.node].object.ptr();
    if (edit.kind == Edit::kRefill) clear_items(node);
    if (edit.kind <= Edit::kRefill) return fill(node, edit.value);
    const py::object value = make(edit.value);
    const at::Tensor given = value.is_none() ? at::Tensor() : THPVariable_Unpack(value.ptr());
    if (edit.kind == Edit::kData) return THPVariable_Unpack(node).set_data(given);
    THPVariable_Unpack(node).mutable_grad() = given;
  }

  Mapping& mapping_;
  Rows& rows_;
  Trace& trace_;
  std::vector<std::vector<c10::Storage>> made_;  // by memory, for each row of its cohort

  // Of the row whose outcome is being repeated.
  const Outcome* outcome_ = nullptr;
  size_t member_ = 0;
  int node_count_ = 0;
  const Node* nodes_ = nullptr;
  std::vector<py::object> tensors_;
};

}  // namespace

// A commit makes all rows' new tensors before it lets go of any old one, where a loop would take turns.
bool memory_suffices(const Mapping& mapping) {
  const std::vector<bool> given = given_memories(mapping);
  double kept = 0, passing = 0, dropped = 0;
  std::optional<c10::Device> device;
  size_t largest = 0;
  for (size_t at = 0; at < given.size(); ++at) {
    const Speculation::Memory& memory = mapping.speculation.memories[at];
    if (memory.origin != Speculation::Memory::kMade || memory.owner == kNone || !(given[at] || memory.has_value))
      continue;
    (given[at] ? kept : passing) += double(memory.storage.nbytes()) * mapping.cohorts[memory.owner].rows.size();
    if (memory.storage.nbytes() > largest) largest = memory.storage.nbytes(), device = memory.storage.device();
  }
  for (size_t cohort = 0; cohort < mapping.cohorts.size(); ++cohort) {
    dropped += mapping.outcomes[cohort].dropped_bytes * mapping.cohorts[cohort].rows.size();
  }
  const double extra = passing + std::min(kept, dropped);
  return !device || (extra <= allowance_for(policy::kWaveEighths) && can_allocate(extra, *device));
}

py::list Mapping::commit(py::handle finish) {
  TORCH_INTERNAL_ASSERT(!speculation.reason && outcomes.size() == cohorts.size() && !is_spent_);
  is_spent_ = true;
  return Commit(*this).run(finish);
}

}  // namespace fb
