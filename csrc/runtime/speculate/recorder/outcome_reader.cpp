// Writes the recipes of an Outcome, and refuses what cannot be made again for another row.
#include "speculate/recorder/outcome_reader.h"

#include "speculate/recorder/numbers.h"

namespace fb {
namespace {

class OutcomeReader {
 public:
  OutcomeReader(Recorder& recorder, const RowProxies& proxies, Atoms& atoms)
      : recorder_(recorder), proxies_(proxies), atoms_(atoms) {}

  Outcome read(PyObject* result) {
    outcome_.result = recipe_for(result, 0);
    for (size_t node = 0; node < proxies_.facts.size(); ++node) {
      const Container kind = proxies_.facts[node].container;
      if (proxies_.facts[node].is_tensor()) read_tensor_edits(node);
      if (kind > Container::Tuple) read_container_edits(node, kind);
    }
    return std::move(outcome_);
  }

 private:
  void note(Word word) {
    outcome_.words.push_back(word);
    outcome_.coarse_words.push_back(word + 1);
  }

  Recipe noted(Recipe::Kind kind, int index, PyObject* constant = nullptr) {
    note(kind);
    outcome_.words.push_back(index);
    return {kind, index, borrowed(constant)};
  }

  void add_edit(Edit::Kind kind, int node, Recipe value) {
    note(kind);
    outcome_.words.push_back(node);
    outcome_.edits.push_back({kind, node, std::move(value)});
  }

  Recipe recipe_for(PyObject* value, int depth) {
    if (const int node = proxies_.find(value); node != kNone) return noted(Recipe::kNode, node);
    if (THPVariable_CheckExact(value)) return recipe_for_tensor(value);
    if (is_dtensor(value)) return recipe_for_dtensor(value);
    if (const at::Tensor* const number = tensor_of_lazy(value)) {
      const Value* const found = recorder_.find(*number);
      if (!found || found->owner != proxies_.owner) throw Refusal{reasons::kGivesToSeveralRows};
      outcome_.numbers.emplace_back(recorder_.index_of(*found), number->scalar_type());
      return noted(Recipe::kNumber, outcome_.numbers.size() - 1);
    }
    if (atoms_.describe(value, outcome_.words)) return noted(Recipe::kConstant, kNone, value);
    const Container kind = container_kind(value);
    if (kind == Container::None) throw Refusal{with_details(reasons::kGivesObject, {Py_TYPE(value)->tp_name})};
    // A container with a second holder cannot be made again for each row: that holder would see only one of them.
    if ((kind != Container::Tuple && Py_REFCNT(value) > 1) || depth > policy::kMaxRowDepth) {
      throw Refusal{reasons::kGivesHeldContainer};
    }
    return recipe_for_items(value, kind, depth);
  }

  Recipe recipe_for_items(PyObject* value, Container kind, int depth) {
    Recipe recipe{.kind = Recipe::kContainer, .container = kind};
    note(Word(kind));
    describe_container(value, kind, outcome_.words);
    for_each_item(value, kind, [&](PyObject* key, PyObject* item) { add_to(recipe, key, item, depth); });
    recipe.object = kind == Container::Tuple ? py::type::of(value) : empty_like(value, kind);
    return recipe;
  }

  void add_to(Recipe& recipe, PyObject* key, PyObject* item, int depth) {
    if (key && !atoms_.describe(key, outcome_.words)) {
      throw Refusal{with_details(reasons::kGivesKey, {Py_TYPE(key)->tp_name})};
    }
    if (key) recipe.keys.push_back(borrowed(key));
    if (key && PyUnicode_CheckExact(key)) outcome_.coarse_words.push_back(PyObject_Hash(key));
    recipe.items.push_back(recipe_for(item, depth + 1));
  }

  static const torch::autograd::AutogradMeta* meta_of(const at::Tensor& tensor) {
    return static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  }

  static void check_is_bare(PyObject* object) {
    const auto* const meta = meta_of(THPVariable_Unpack(object));
    if (meta && meta->grad_fn_) throw Refusal{reasons::kNeedsGrad};
    if (!is_bare(object) || (meta && meta->grad_.defined())) throw Refusal{reasons::kGivesAttribute};
  }

  Recipe recipe_for_dtensor(PyObject* object) {
    const at::Tensor& tensor = THPVariable_Unpack(object);
    if (!THPVariable_CheckExact(local_of(object))) throw Refusal{reasons::kGivesOddTensor};
    const Value* const found = recorder_.find(local_tensor(object));
    if (!found || found->origin == Value::kCounter) return recipe_for_shared(object);
    check_is_bare(object);
    const size_t index = std::ranges::find(described_dtensors_, object) - described_dtensors_.begin();
    if (index == described_dtensors_.size()) {
      const bool inference = tensor.is_inference();
      const int counter =
          inference ? kNone : node_where([&](const at::Tensor& x) { return share_a_counter(x, tensor); });
      described_dtensors_.push_back(object);
      const DTensorRecipe& made = outcome_.dtensors.emplace_back(
          DTensorRecipe{recipe_for(local_of(object), 0), borrowed(spec_of(object)), inference ? 0 : tensor._version(),
                        counter, inference, tensor.requires_grad()});
      outcome_.words.append({name_of_spec(made.spec.ptr()), Word(made.version), Word(counter), made.requires_grad});
    }
    return noted(Recipe::kDTensor, index);
  }

  // All rows may be given a tensor that was there before the step. One that nothing else holds is a view that was made
  // for this row, and one that cannot be resized lies on memory from outside PyTorch. Each row would need its own of
  // those.
  Recipe recipe_for_shared(PyObject* object) {
    if (Py_REFCNT(object) == 1 || !local_tensor(object).storage().resizable()) throw Refusal{reasons::kGivesSharedView};
    outcome_.words.push_back(word_of(object));
    return noted(Recipe::kConstant, kNone, object);
  }

  Recipe recipe_for_tensor(PyObject* object) {
    const at::Tensor& tensor = THPVariable_Unpack(object);
    recorder_.stacks.settle(tensor);
    const Value* const found = recorder_.find(tensor);
    if (!is_ordinary(tensor)) throw Refusal{reasons::kGivesOddTensor};
    if (!found || found->origin == Value::kCounter) return recipe_for_shared(object);
    check_is_bare(object);
    const auto known = std::ranges::find(described_, object);
    const int index = known - described_.begin();
    if (known == described_.end())
      describe(object, tensor, borrowed(reinterpret_cast<PyObject*>(Py_TYPE(object))), false);
    return noted(Recipe::kTensor, index);
  }

  template <class Test>
  int node_where(Test test) const {
    for (size_t node = 0; node < proxies_.facts.size(); ++node) {
      if (proxies_.facts[node].is_tensor() && test(THPVariable_Unpack(proxies_.objects[node].ptr()))) return node;
    }
    return kNone;
  }

  static bool share_a_counter(const at::Tensor& x, const at::Tensor& y) {
    const auto &a = x.getIntrusivePtr()->version_counter(), &b = y.getIntrusivePtr()->version_counter();
    return std::memcmp(&a, &b, sizeof(a)) == 0;
  }

  int find_counter(const at::Tensor& tensor) const {
    const auto has_its_counter = [&](const at::Tensor& other) { return share_a_counter(tensor, other); };
    if (const int node = node_where(has_its_counter); node != kNone) return node;
    for (size_t at = 0; at < described_.size(); ++at) {
      if (described_[at] && has_its_counter(THPVariable_Unpack(described_[at]))) return proxies_.facts.size() + at;
    }
    return kNone;
  }

  void describe(PyObject* object, const at::Tensor& tensor, py::object type, bool data_only) {
    Value* const found = recorder_.find(tensor);
    if (!found || found->origin == Value::kCounter || !is_ordinary(tensor)) {
      throw Refusal{reasons::kBindsShared};
    }
    if (found->origin == Value::kStack || found->owner.is_uniform() || !recorder_.join(found->owner, proxies_.owner))
      throw Refusal{reasons::kGivesToSeveralRows};
    found->is_given = true;
    const bool inference = tensor.is_inference(), tracked = !data_only && !inference;
    const int base = tracked && tensor.is_view()
                         ? node_where([&](const at::Tensor& x) { return x.is_same(tensor._base()); })
                         : kNone;
    using torch::autograd::CreationMeta;
    const CreationMeta how = base == kNone ? CreationMeta::DEFAULT
                                           : torch::autograd::impl::get_view_autograd_meta(tensor)->get_creation_meta();
    if (base != kNone && (tensor.dtype() != tensor._base().dtype() || proxies_.is_rebound(base) ||
                          (how != CreationMeta::DEFAULT && how != CreationMeta::NO_GRAD_MODE))) {
      throw Refusal{reasons::kGivesOddView};
    }
    const int counter = tracked ? find_counter(tensor) : kNone;
    described_.push_back(object);
    const TensorRecipe& made =
        outcome_.tensors.emplace_back(TensorRecipe{recorder_.index_of(*found),
                                                   tensor.scalar_type(),
                                                   {DimVector(tensor.sizes()), DimVector(tensor.strides())},
                                                   first_byte(tensor),
                                                   tracked ? tensor._version() : 0,
                                                   base,
                                                   counter,
                                                   how == CreationMeta::DEFAULT,
                                                   inference,
                                                   !data_only && tensor.requires_grad(),
                                                   std::move(type)});
    outcome_.words.append({Word(made.dtype), Word(made.begin), Word(made.version), Word(base), Word(counter),
                           made.made_with_grad, made.requires_grad, word_of(made.type.ptr())});
    outcome_.words.append(made.geometry.sizes.begin(), made.geometry.sizes.end());
    outcome_.words.append(made.geometry.strides.begin(), made.geometry.strides.end());
  }

  void read_tensor_edits(int node) {
    PyObject *const object = proxies_.objects[node].ptr(), *const real = proxies_.real[node];
    const at::Tensor &now = THPVariable_Unpack(object), &before = THPVariable_Unpack(real);
    const auto count = [](PyObject* attributes) { return attributes ? PyDict_GET_SIZE(attributes) : 0; };
    if (count(attributes_of(object)) != count(attributes_of(real)) || !keeps_its_tags(object, real) ||
        has_hooks(object) || now.requires_grad() != before.requires_grad() || Py_TYPE(object) != Py_TYPE(real)) {
      throw Refusal{reasons::kSetsAttribute};
    }
    if (const int64_t steps = now.is_inference() ? 0 : now._version()) {
      outcome_.version_steps.emplace_back(node, steps);
      outcome_.words.append({Word(node), Word(steps)});
    }
    if (is_dtensor(real)) {
      read_spec_edit(node);
    } else if (proxies_.is_rebound(node)) {
      note_dropped(real);
      describe(nullptr, now, py::object(), true);
      add_edit(Edit::kData, node, {Recipe::kTensor, int(described_.size()) - 1});
    }
    const auto grad_of = [](const at::Tensor& tensor) {
      return meta_of(tensor) ? wrapped(meta_of(tensor)->grad_) : py::object(py::none());
    };
    if (const py::object grad = grad_of(now); !is_counterpart(grad.ptr(), grad_of(before).ptr())) {
      note_dropped(grad_of(before).ptr());
      add_edit(Edit::kGrad, node, recipe_for(grad.ptr(), 0));
    }
  }

  // An op with `out=` gives its destination the placements of its result.
  void read_spec_edit(int node) {
    PyObject *const object = proxies_.objects[node].ptr(), *const real = proxies_.real[node];
    if (!is_counterpart(local_of(object), local_of(real)) ||
        !is_like(THPVariable_Unpack(object), THPVariable_Unpack(real)))
      throw Refusal{reasons::kRebindsDtensor};
    PyObject* const spec = spec_of(object);
    if (spec == spec_of(real) || name_of_spec(spec) == name_of_spec(spec_of(real))) return;
    outcome_.words.push_back(name_of_spec(spec));
    add_edit(Edit::kSpec, node, {.object = borrowed(spec)});
  }

  bool keeps_its_tags(PyObject* object, PyObject* real) const {
    bool all = true;
    proxies_.for_each_tag(real, [&](PyObject* name, PyObject* value) {
      all &= is_counterpart(PyDict_GetItem(attributes_of(object), name), value);
    });
    return all;
  }

  void note_dropped(PyObject* real) {
    const int node = proxies_.find_real(real);
    if (node == kNone || proxies_.facts[node].container == Container::Number) return;
    const Container kind = proxies_.facts[node].container;
    if (proxies_.facts[node].is_tensor()) return outcome_.dropped.push_back(node);
    for_each_item(real, kind, [&](PyObject*, PyObject* item) {
      if (THPVariable_Check(item)) note_dropped(item);
    });
  }

  bool is_counterpart(PyObject* now, PyObject* before) const {
    const int node = proxies_.find_real(before);
    return now == (node == kNone ? before : proxies_.objects[node].ptr());
  }

  void read_container_edits(int node, Container kind) {
    using Items = c10::SmallVector<std::pair<PyObject*, PyObject*>, 8>;
    Items before, now;
    PyObject* const object = proxies_.objects[node].ptr();
    if (Py_TYPE(object) != Py_TYPE(proxies_.real[node]))
      throw Refusal{with_details(reasons::kGivesObject, {Py_TYPE(object)->tp_name})};
    for_each_item(proxies_.real[node], kind, [&](PyObject* key, PyObject* item) { before.push_back({key, item}); });
    for_each_item(object, kind, [&](PyObject* key, PyObject* item) { now.push_back({key, item}); });
    const auto same_key = [](const auto& a, const auto& b) { return a.first == b.first; };
    const auto same_item = [&](const auto& a, const auto& b) {
      return same_key(a, b) && is_counterpart(b.second, a.second);
    };
    if (std::ranges::equal(before, now, same_item)) return;
    for (size_t at = 0; at < before.size(); ++at) {
      if (at >= now.size() || !same_item(before[at], now[at])) note_dropped(before[at].second);
    }
    if (kind < Container::Dict || now.size() < before.size() ||
        !std::equal(before.begin(), before.end(), now.begin(), same_key)) {
      return add_edit(Edit::kRefill, node, recipe_for_items(object, kind, 0));
    }
    Recipe changes{.kind = Recipe::kContainer, .container = kind};
    for (size_t at = 0; at < now.size(); ++at) {
      // An atom that looks unchanged may have been assigned an equal one, which would change another row. So it is set.
      const bool unchanged =
          at < before.size() && proxies_.find_real(before[at].second) != kNone && same_item(before[at], now[at]);
      if (!unchanged) add_to(changes, now[at].first, now[at].second, 0);
    }
    add_edit(Edit::kSetItems, node, std::move(changes));
  }

  Recorder& recorder_;
  const RowProxies& proxies_;
  Atoms& atoms_;
  Outcome outcome_;
  std::vector<PyObject*> described_, described_dtensors_;  // The object that each recipe was written from.
};

}  // namespace

Outcome read_outcome(Recorder& recorder, const RowProxies& proxies, Atoms& atoms, PyObject* result) {
  return OutcomeReader(recorder, proxies, atoms).read(result);
}

}  // namespace fb
