// Reads each row into a key of words, so that rows with equal keys form an exact class.
#include "speculate/rows/rows.h"

#include "core/tensors.h"

namespace fb {

class Rows::Reader {
 public:
  Reader(Rows& rows, size_t count) : rows_(rows), count_(count) {
    for (py::handle column : rows.columns) columns_.push_back(PySequence_Fast_ITEMS(column.ptr()));
  }

  void read(size_t row, int group) {
    key_.resize_for_overwrite(1);
    key_[0] = group;
    seen_.clear();
    for (PyObject** items : columns_) {
      if (row + 3 * kRowsAhead < count_) prefetch(items + row);
      walk(items[row], 0);
    }
    rows_.starts_.push_back(rows_.nodes_.size());
    const size_t exact = rows_.exact_class_of_.emplace_back(rows_.exact_keys_.number(key_));
    if (exact == rows_.exact_classes_.size()) {
      std::vector<NodeFacts>& nodes = rows_.exact_classes_.emplace_back(ExactClass{group}).nodes;
      nodes.reserve(seen_.size());
      for (const Seen& node : seen_) nodes.push_back(node.facts);
    }
    for (size_t at = 0; rows_.of_optimizer && at < seen_.size(); ++at)
      rows_.exact_classes_[exact].nodes[at].widen(seen_[at].facts);
  }

 private:
  static constexpr size_t kRowsAhead = 3;  // How far it prefetches.
  // Words in a key that are no addresses of types or objects.
  enum Marker : Word { kAgain = 1, kOverlaps, kGrad, kAttribute, kCounter };

  struct Seen {
    PyObject* object;
    const c10::StorageImpl* storage;
    ByteRange bytes;
    NodeFacts facts;
  };

  static C10_ALWAYS_INLINE const c10::TensorImpl* impl_of(PyObject* object) {
    return THPVariable_CheckExact(object) ? THPVariable_Unpack(object).unsafeGetTensorImpl() : nullptr;
  }

  static C10_ALWAYS_INLINE void fetch(const void* object, int from, int to) {
    for (int byte = from; object && byte < to + 63; byte += 64)
      __builtin_prefetch(static_cast<const char*>(object) + byte);
  }

  static C10_ALWAYS_INLINE void fetch_parts(const c10::TensorImpl* impl) {
    if (!impl) return;
    fetch(impl->unsafe_storage().unsafeGetStorageImpl(), 8, 40);
    fetch(impl->autograd_meta(), 40, 48);
  }

  // Each pointer is followed some rows ahead of its use: to an object, its tensor, and its storage.
  C10_ALWAYS_INLINE void prefetch(PyObject* const* item) const {
    fetch(item[3 * kRowsAhead], -24, 0);  // A tensor's `__dict__` may lie before it.
    fetch(impl_of(item[2 * kRowsAhead]), 0, sizeof(c10::TensorImpl) - 32);
    fetch_parts(impl_of(item[kRowsAhead]));
  }

  C10_ALWAYS_INLINE void walk(PyObject* value, int depth) {
    if (!THPVariable_CheckExact(value)) return walk_other(value, depth);
    if (is_new(value)) walk_tensor(value, depth);
  }

  void walk_other(PyObject* value, int depth) {
    if (is_dtensor(value)) return is_new(value) ? walk_dtensor(value, depth) : void();
    if (rows_.has_lazy_floats && PyFloat_CheckExact(value)) {
      if (!is_new(value)) return;
      const double number = PyFloat_AS_DOUBLE(value);
      seen_.back().facts = {.container = Container::Number,
                            .counter = true,
                            .bits = std::bit_cast<Word>(number),
                            .low = number,
                            .high = number};
      return key_.push_back(word_of(&PyFloat_Type));
    }
    if (!PyDict_CheckExact(value) && rows_.atoms.describe(value, key_)) return;
    const Container kind = container_kind(value);
    if (kind == Container::None) throw Refusal{with_details(reasons::kHoldsObject, {Py_TYPE(value)->tp_name})};
    if (!is_new(value)) return;
    if (depth > policy::kMaxRowDepth) throw Refusal{reasons::kRowTooDeep};
    seen_.back().facts.container = kind;
    rows_.has_objects |= kind == Container::Object;
    describe_container(value, kind, key_);
    rows_.atoms.note_behaviour(value, kind);
    for_each_item(value, kind, [&](PyObject* key, PyObject* item) {
      if (key && !rows_.atoms.describe(key, key_)) {
        throw Refusal{with_details(reasons::kHoldsKey, {Py_TYPE(key)->tp_name})};
      }
      walk(item, depth + 1);
    });
  }

  C10_ALWAYS_INLINE bool is_new(PyObject* value) {
    for (size_t at = 0; at < seen_.size(); ++at) {
      if (seen_[at].object != value) continue;
      key_.append({kAgain, at});
      return false;
    }
    if (seen_.size() == policy::kMaxRowNodes)
      throw Refusal{with_details(reasons::kRowTooLarge, {std::to_string(seen_.size())})};
    if (seen_.size() == seen_.capacity()) seen_.reserve(2 * seen_.size());
    new (seen_.end()) Seen{value};  // `push_back` is not inlined, and this runs for every tensor.
    seen_.set_size(seen_.size() + 1);
    rows_.nodes_.emplace_back().object = borrowed(value);
    return true;
  }

  static const torch::autograd::AutogradMeta* meta_of(const at::Tensor& tensor) {
    return static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  }

  C10_ALWAYS_INLINE Strided describe_tensor(PyObject* object) {
    const at::Tensor& tensor = THPVariable_Unpack(object);
    const auto* const meta = meta_of(tensor);
    if (meta && (meta->grad_fn_ || (meta->fw_grad_ && !meta->fw_grad_->empty()))) throw Refusal{reasons::kNeedsGrad};
    const Strided view = strided(tensor);
    const Word flags = Word(tensor.scalar_type()) | Word(uint8_t(tensor.device().index())) << 8 |
                       Word(meta && meta->requires_grad()) << 16;
    key_.reserve(key_.size() + 4 + 2 * view.sizes.size());
    Word* word = key_.end();
    *word++ = word_of(Py_TYPE(object)), *word++ = flags, *word++ = tensor.key_set().raw_repr();
    *word++ = seen_.back().facts.rank = view.sizes.size();
    seen_.back().facts.key_at = word - key_.begin();
    for (int64_t size : view.sizes) *word++ = size;
    for (int64_t stride : view.strides) *word++ = stride;
    key_.set_size(word - key_.begin());
    return view;
  }

  // A local tensor is walked at depth 0, so that it is never taken for a counter: other ranks' may differ.
  void walk_dtensor(PyObject* object, int depth) {
    if (!THPVariable_CheckExact(local_of(object))) throw Refusal{reasons::kHoldsOddTensor};
    seen_.back().facts.container = Container::DTensor;
    rows_.atoms.shared.insert(reinterpret_cast<PyObject*>(dtensor_type));
    describe_tensor(object);
    key_.push_back(name_of_spec(spec_of(object)));
    walk(local_of(object), 0);
    walk_attributes(object, depth);
  }

  void walk_tensor(PyObject* object, int depth) {
    const at::Tensor& tensor = THPVariable_Unpack(object);
    if (!is_ordinary(tensor)) throw Refusal{reasons::kHoldsOddTensor};
    const Strided view = describe_tensor(object);
    Seen& node = seen_.back();
    Node& kept = rows_.nodes_.back();
    node.storage = (kept.storage = tensor.getIntrusivePtr()->unsafe_storage()).unsafeGetStorageImpl();
    node.bytes = byte_range(tensor, span(view));
    kept.begin = node.bytes.begin;
    if (node.bytes.begin < node.bytes.end && size_t(node.bytes.end) > node.storage->nbytes()) {
      throw Refusal{reasons::kSmallStorage};
    }
    rows_.has_foreign_memory |= !node.storage->resizable();
    if (rows_.of_optimizer && depth > 0 && view.sizes.empty() && tensor.is_cpu()) read_counter(tensor, node.facts);
    find_anchor(node);
    walk_attributes(object, depth);
  }

  C10_ALWAYS_INLINE void walk_attributes(PyObject* object, int depth) {
    if (PyObject* const attributes = attributes_of(object)) {
      for_each_item(attributes, Container::Dict, [&](PyObject* name, PyObject* value) {
        key_.push_back(kAttribute);
        if (!PyUnicode_CheckExact(name)) throw Refusal{reasons::kHoldsOddAttribute};
        rows_.atoms.describe(name, key_);
        if (!rows_.is_tag(name)) return;
        if (depth > policy::kMaxRowDepth) throw Refusal{reasons::kRowTooDeep};
        walk(value, depth + 1);
      });
    }
    if (const auto* const meta = meta_of(THPVariable_Unpack(object)); meta && meta->grad_.defined()) {
      key_.push_back(kGrad);
      walk(wrapped(meta->grad_).ptr(), 0);
    }
  }

  // A whole number, such as a count of steps, goes into the key. Any other value stays out of it, or each 0-dim
  // parameter's state would make a class of its own.
  void read_counter(const at::Tensor& tensor, NodeFacts& facts) {
    const c10::ScalarType dtype = tensor.scalar_type();
    if (dtype != c10::kFloat && dtype != c10::kDouble && !c10::isIntegralType(dtype, true)) return;
    std::memcpy(&facts.bits, tensor.const_data_ptr(), tensor.itemsize());
    const double value = dtype == c10::kFloat    ? std::bit_cast<float>(uint32_t(facts.bits))
                         : dtype == c10::kDouble ? std::bit_cast<double>(facts.bits)
                                                 : 0;
    if (value == std::trunc(value)) key_.append({kCounter, facts.bits});
    facts.counter = true;
  }

  void find_anchor(Seen& node) {
    node.facts.anchor = seen_.size() - 1;
    for (const Seen* other = seen_.begin(); other != &node; ++other) {
      if (other->storage != node.storage || !other->bytes.overlaps(node.bytes)) continue;
      Seen& anchor = seen_[node.facts.anchor = other->facts.anchor];
      node.facts.delta = node.bytes.begin - anchor.bytes.begin;
      node.facts.counter = anchor.facts.counter = false;
      return key_.append({kOverlaps, Word(node.facts.anchor), Word(node.facts.delta)});
    }
  }

  Rows& rows_;
  const size_t count_;
  c10::SmallVector<PyObject**, 8> columns_;
  Words key_;
  c10::SmallVector<Seen, 16> seen_;
};

Rows::Rows(const py::list& columns, std::optional<std::vector<size_t>> sizes, py::tuple tags, bool has_lazy_floats,
           bool runs_only_torch)
    : columns(columns),
      tags(std::move(tags)),
      of_optimizer(sizes.has_value()),
      has_lazy_floats(has_lazy_floats),
      runs_only_torch(runs_only_torch),
      group_sizes(sizes.value_or(std::vector<size_t>())) {
  const size_t count = py::len(columns[0]);
  for (py::handle column : columns) TORCH_INTERNAL_ASSERT(PyList_CheckExact(column.ptr()) && py::len(column) == count);
  nodes_.reserve(count * columns.size() * (of_optimizer ? 4 : 1));
  starts_.reserve(count + 1);
  exact_class_of_.reserve(count);
  Reader reader(*this, count);
  try {
    int row = 0, group = 0;
    for (size_t size : sizes.value_or(std::vector{count})) {
      TORCH_INTERNAL_ASSERT(row + size <= count);
      while (size-- > 0) reader.read(row++, group);
      ++group;
    }
  } catch (const Refusal& why) {
    refusal = why.reason;
  }
  atoms.admits_new_functions = false;
}

}  // namespace fb
