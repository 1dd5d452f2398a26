// Runs the record for all rows, and repeats for each the outcome of its cohort.
#include <ATen/ops/as_strided.h>

#include "core/collector.h"
#include "core/tensors.h"
#include "intercept/block.h"
#include "speculate/execution.h"
#include "speculate/mapping.h"

namespace fb {
namespace {

class Commit {
 public:
  explicit Commit(Mapping& mapping) : mapping_(mapping), rows_(*mapping.rows) {}

  py::list run(py::handle finish) {
    const std::exception_ptr interrupted = run_for_all_rows(mapping_);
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

  static const at::Tensor& tensor_of(const Node* nodes, int node) {
    return THPVariable_Unpack(nodes[node].object.ptr());
  }

  py::object repeat_outcome() {
    for (const auto& [node, steps] : outcome_->version_steps) {
      auto& counter = const_cast<c10::VariableVersion&>(tensor_of(nodes_, node).getIntrusivePtr()->version_counter());
      steps == 1 ? counter.bump() : counter.set_version(counter.current_version() + steps);
    }
    // Views are of the row's tensors as they were before any is rebound.
    tensors_.clear();
    for (const TensorRecipe& recipe : outcome_->tensors) tensors_.push_back(make_tensor(recipe));
    dtensors_.clear();
    for (const DTensorRecipe& recipe : outcome_->dtensors) dtensors_.push_back(wrap(recipe));
    for (const Edit& edit : outcome_->edits) apply(edit);
    return make(outcome_->result);
  }

  c10::VariableVersion counter_for(const auto& recipe) const {
    if (recipe.counter == kNone) return c10::VariableVersion(uint32_t(recipe.version));
    const py::object& holder =
        recipe.counter < node_count_ ? nodes_[recipe.counter].object : tensors_[recipe.counter - node_count_];
    return THPVariable_Unpack(holder.ptr()).getIntrusivePtr()->version_counter();
  }

  py::object make_tensor(const TensorRecipe& recipe) const {
    const Speculation::Memory& memory = mapping_.speculation.memories[recipe.memory];
    const at::Tensor* const anchor = memory.node == kNone ? nullptr : &tensor_of(nodes_, memory.node);
    const int64_t offset =
        (recipe.begin + (anchor ? nodes_[memory.node].begin - memory.lead : 0)) / c10::elementSize(recipe.dtype);
    std::optional<c10::InferenceMode> mode;
    if (recipe.is_inference != c10::InferenceMode::is_enabled()) mode.emplace(recipe.is_inference);
    at::Tensor tensor;
    if (recipe.base != kNone) {
      const c10::AutoGradMode mode_then(recipe.made_with_grad);
      tensor = tensor_of(nodes_, recipe.base).as_strided(recipe.geometry.sizes, recipe.geometry.strides, offset);
    } else {
      tensor = tensor_on(anchor ? nodes_[memory.node].storage : mapping_.placement[recipe.memory].own[member_],
                         recipe.dtype, recipe.geometry, offset);
      if (!recipe.is_inference) {
        tensor.getIntrusivePtr()->set_version_counter(counter_for(recipe));
      }
      if (recipe.requires_grad) tensor.set_requires_grad(true);
    }
    if (!recipe.type) return to_python(std::move(tensor));
    return owned(THPVariable_Wrap(tensor, reinterpret_cast<PyTypeObject*>(recipe.type.ptr())));
  }

  py::object wrap(const DTensorRecipe& recipe) const {
    py::object made = make_dtensor(make(recipe.local), recipe.spec, recipe.requires_grad, recipe.is_inference);
    if (!recipe.is_inference)
      THPVariable_Unpack(made.ptr()).getIntrusivePtr()->set_version_counter(counter_for(recipe));
    return made;
  }

  py::object make(const Recipe& recipe) const {
    if (recipe.kind == Recipe::kNode) return nodes_[recipe.index].object;
    if (recipe.kind == Recipe::kConstant) return recipe.object;
    if (recipe.kind == Recipe::kTensor) return tensors_[recipe.index];
    if (recipe.kind == Recipe::kDTensor) return dtensors_[recipe.index];
    if (recipe.kind == Recipe::kNumber) {
      const auto [memory, dtype] = outcome_->numbers[recipe.index];
      return to_python(mapping_.placement.number(memory, member_, dtype));
    }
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
    if (edit.kind == Edit::kRefill) clear_items(node, edit.value.container);
    if (edit.kind <= Edit::kRefill) return fill(node, edit.value);
    const py::object value = make(edit.value);
    if (edit.kind == Edit::kSpec) return set_spec(node, value);
    const at::Tensor given = value.is_none() ? at::Tensor() : THPVariable_Unpack(value.ptr());
    if (edit.kind == Edit::kData) return THPVariable_Unpack(node).set_data(given);
    THPVariable_Unpack(node).mutable_grad() = given;
  }

  Mapping& mapping_;
  Rows& rows_;

  // Of the row whose outcome is being repeated.
  const Outcome* outcome_ = nullptr;
  size_t member_ = 0;
  int node_count_ = 0;
  const Node* nodes_ = nullptr;
  std::vector<py::object> tensors_, dtensors_;
};

}  // namespace

py::list Mapping::commit(py::handle finish) {
  TORCH_INTERNAL_ASSERT(!speculation.reason && outcomes.size() == cohorts.size() && !is_spent_);
  is_spent_ = true;
  return Commit(*this).run(finish);
}

}  // namespace fb
