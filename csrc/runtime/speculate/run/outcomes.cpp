// Follows the recipes of each cohort's Outcome for every row: makes its results, and edits its state.

#include "core/collector.h"
#include "speculate/run/commit.h"

namespace fb {
namespace {

class OutcomeWriter {
 public:
  explicit OutcomeWriter(Placement& placement) : record_(placement.record), placement_(placement) {}

  py::list run() {
    const CollectorPause pause;
    const NotRecording plain;
    py::list results(record_.rows.size());
    for (size_t cohort = 0; cohort < record_.cohorts.size(); ++cohort) {
      outcome_ = &record_.outcomes[cohort];
      node_count_ = record_.cohorts[cohort].kind->nodes.size();
      const std::vector<int>& members = record_.cohorts[cohort].rows;
      advance_versions(members);
      for (member_ = 0; member_ < members.size(); ++member_) {
        nodes_ = record_.rows.nodes(row_ = members[member_]);
        PyList_SET_ITEM(results.ptr(), members[member_], repeat_outcome().release().ptr());
      }
    }
    return results;
  }

 private:
  static const at::Tensor& tensor_of(const Node* nodes, int node) {
    return THPVariable_Unpack(nodes[node].object.ptr());
  }

  // The counters are found first. Each is three cache misses away, and an atomic add would wait for those one by one.
  void advance_versions(const std::vector<int>& members) const {
    c10::SmallVector<std::pair<const c10::VariableVersion*, int64_t>, 256> counters;
    for (int row : members) {
      for (const auto& [node, steps] : outcome_->version_steps) {
        const c10::VariableVersion& counter =
            tensor_of(record_.rows.nodes(row), node).getIntrusivePtr()->version_counter();
        __builtin_prefetch(*reinterpret_cast<void* const*>(&counter), /*for_write=*/1);
        counters.emplace_back(&counter, steps);
      }
    }
    for (const auto& [found, steps] : counters) {
      auto& counter = const_cast<c10::VariableVersion&>(*found);
      steps == 1 ? counter.bump() : counter.set_version(counter.current_version() + steps);
    }
  }

  py::object repeat_outcome() {
    // All tensors are made before any edit, since a view must be of a row's tensor as it was before it was rebound.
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
    const Value& value = record_.values[recipe.value];
    const at::Tensor* const anchor = value.node == kNone ? nullptr : &tensor_of(nodes_, value.node);
    const int64_t offset =
        (recipe.begin + (anchor ? nodes_[value.node].begin - value.lead : 0)) / c10::elementSize(recipe.dtype);
    std::optional<c10::InferenceMode> mode;
    if (recipe.is_inference != c10::InferenceMode::is_enabled()) mode.emplace(recipe.is_inference);
    Geometry own;
    const Strided geometry =
        value.is_ragged ? own = record_.rows.sizes_of(row_).real(recipe.geometry) : recipe.geometry;
    at::Tensor tensor;
    if (recipe.base != kNone) {
      const c10::AutoGradMode mode_then(recipe.made_with_grad);
      tensor = tensor_of(nodes_, recipe.base).as_strided(geometry.sizes, geometry.strides, offset);
    } else {
      tensor = tensor_on(anchor ? nodes_[value.node].storage : placement_[recipe.value].own[member_], recipe.dtype,
                         geometry, offset);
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
      const auto [value, dtype] = outcome_->numbers[recipe.index];
      return to_python(placement_.number(value, member_, dtype));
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

  const Record& record_;
  Placement& placement_;

  // These are of the row whose outcome is being repeated.
  const Outcome* outcome_ = nullptr;
  size_t member_ = 0;
  int row_ = 0, node_count_ = 0;
  const Node* nodes_ = nullptr;
  std::vector<py::object> tensors_, dtensors_;
};

}  // namespace

py::list repeat_outcomes(Placement& placement) { return OutcomeWriter(placement).run(); }

}  // namespace fb
