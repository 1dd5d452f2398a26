// Makes the proxies of a representative, and takes them back afterwards.
#include "speculate/recorder/proxies.h"

#include "record/sharing.h"
#include "speculate/recorder/numbers.h"
#include "speculate/recorder/ragged.h"

namespace fb {
namespace {

// Proxies of earlier speculations, each on a storage of its own. Guarded by the GIL.
std::vector<py::object>& spare_tensors = *new std::vector<py::object>;
constexpr size_t kMostSpares = 256, kSparesToTry = 4;

void set_version(const at::Tensor& tensor, int64_t version) {
  const_cast<c10::VariableVersion&>(tensor.getIntrusivePtr()->version_counter()).set_version(version);
}

py::object take_spare(PyObject* like) {
  const at::Tensor& model = THPVariable_Unpack(like);
  for (size_t tried = 1; tried <= std::min(kSparesToTry, spare_tensors.size()); ++tried) {
    const auto spare = spare_tensors.end() - tried;
    const at::Tensor& tensor = THPVariable_Unpack(spare->ptr());
    if (Py_TYPE(spare->ptr()) == Py_TYPE(like) && tensor.key_set() == model.key_set() &&
        tensor.dtype() == model.dtype() && tensor.device() == model.device() && tensor.storage().unique() &&
        tensor.use_count() == 1 && (tensor.is_inference() || tensor.getIntrusivePtr()->version_counter().unique())) {
      py::object found = std::move(*spare);
      spare_tensors.erase(spare);
      return found;
    }
  }
  return {};
}

}  // namespace

RowProxies::RowProxies(Recorder& recorder, int cohort, const Borrowing& may_borrow)
    : owner(Owner::of(cohort)),
      kind(*recorder.record.cohorts[cohort].kind),
      real(facts.size()),
      objects(facts.size()),
      recorder_(recorder),
      rows_(recorder.record.rows),
      row_(recorder.record.cohorts[cohort].rows[0]),
      bindings_(facts.size()) {
  const Node* const nodes = rows_.nodes(row_);
  for (size_t node = 0; node < facts.size(); ++node) real[node] = nodes[node].object.ptr();
  for (size_t node = 0; node < facts.size(); ++node) {
    if (facts[node].anchor != int(node)) continue;
    const bool borrows = may_borrow && can_be_borrowed(kind, nodes, node) && may_borrow(nodes[node].storage) &&
                         !recorder.find(nodes[node].storage);
    borrows ? borrow(node) : make_memory(node);
  }
  for (size_t node = 0; dtensor_type && node < facts.size(); ++node) {
    if (facts[node].container == Container::DTensor) wrap(node);
  }
  for (size_t node = 0; node < facts.size(); ++node) {
    if (!facts[node].is_tensor() || !THPVariable_Unpack(real[node]).getIntrusivePtr()->autograd_meta()) continue;
    const at::Tensor& grad = THPVariable_Unpack(real[node]).grad();
    if (!grad.defined()) continue;
    const int found = find_real(wrapped(grad).ptr());
    TORCH_CHECK(found != kNone, "a gradient was replaced while the step began");
    THPVariable_Unpack(objects[node].ptr()).mutable_grad() = THPVariable_Unpack(objects[found].ptr());
  }
}

bool is_like(const at::Tensor& a, const at::Tensor& b) {
  return a.key_set() == b.key_set() && a.dtype() == b.dtype() && Layouts::equal(strided(a), strided(b));
}

bool can_be_borrowed(const RowClass& kind, const Node* nodes, int node) {
  const auto has_this_anchor = [&](const NodeFacts& other) { return other.anchor == node; };
  if (node == 0 || kind.nodes[node].counter || kind.is_ragged_at(node) || kind.nodes[node].anchor != node ||
      std::ranges::count_if(kind.nodes, has_this_anchor) > 1)
    return false;
  PyObject* const object = nodes[node].object.ptr();
  const at::Tensor& tensor = THPVariable_Unpack(object);
  const c10::Storage& storage = nodes[node].storage;
  return is_bare(object) && !tensor.getIntrusivePtr()->autograd_meta() && !tensor.is_inference() &&
         tensor.getIntrusivePtr()->version_counter().unique() && storage.resizable() && storage.allocator() &&
         !has_exports && nodes[node].begin == 0 &&
         storage.nbytes() == span(strided(tensor)) * size_t(tensor.itemsize());
}

Strided RowProxies::geometry_at(int node) const {
  return kind.is_ragged() ? kind.stand_ins[node] : strided(THPVariable_Unpack(real[node]));
}

void RowProxies::borrow(int node) {
  const at::Tensor& tensor = THPVariable_Unpack((objects[node] = borrowed(real[node])).ptr());
  bindings_[node] = {tensor.storage().unsafeGetStorageImpl(), 0, tensor._version()};
  set_version(tensor, 0);
  recorder_.add({.storage = tensor.storage(),
                 .origin = Value::kRow,
                 .owner = owner,
                 .is_symbolic = true,
                 .node = node,
                 .is_borrowed = true});
}

// Makes one storage, and on it a proxy for each tensor that overlaps the anchor.
void RowProxies::make_memory(int anchor) {
  int64_t begin = 0, end = 0, members = 0;
  for (size_t node = anchor; node < facts.size(); ++node) {
    if (facts[node].anchor != anchor) continue;
    const at::Tensor& tensor = THPVariable_Unpack(real[node]);
    if (facts[node].delta % tensor.itemsize() || tensor.itemsize() != THPVariable_Unpack(real[anchor]).itemsize()) {
      throw Refusal{reasons::kMixedOverlap};
    }
    ++members;
    begin = std::min(begin, facts[node].delta);
    end = std::max<int64_t>(end, facts[node].delta + span(geometry_at(node)) * tensor.itemsize());
  }
  const bool counter = facts[anchor].counter;
  if (!counter && members == 1 && (objects[anchor] = take_spare(real[anchor]))) {
    const c10::Storage& storage = THPVariable_Unpack(objects[anchor].ptr()).storage();
    storage.set_nbytes(end);
    dress(anchor, 0);
    recorder_.add({.storage = storage,
                   .origin = Value::kRow,
                   .owner = owner,
                   .is_symbolic = true,
                   .node = anchor,
                   .is_ragged = kind.is_ragged_at(anchor)});
    return;
  }
  c10::Storage storage = unallocated_storage(end - begin, THPVariable_Unpack(real[anchor]).device());
  if (counter) {
    storage.set_data_ptr_noswap(storage.allocator()->allocate(end));
    std::memcpy(storage.mutable_data(), &facts[anchor].bits, end);
  } else {
    hide_memory(storage);
  }
  for (size_t node = anchor; node < facts.size(); ++node) {
    if (facts[node].anchor != anchor) continue;
    make_tensor(node, storage);
    dress(node, facts[node].delta - begin);
  }
  recorder_.add({.storage = std::move(storage),
                 .origin = Value::kRow,
                 .owner = owner,
                 .is_symbolic = !counter,
                 .has_contents = counter,
                 .node = anchor,
                 .lead = -begin,
                 .is_ragged = kind.is_ragged_at(anchor)});
}

void RowProxies::make_tensor(int node, const c10::Storage& storage) {
  const at::Tensor& model = THPVariable_Unpack(real[node]);
  const c10::InferenceMode mode(model.is_inference());
  auto impl = c10::make_intrusive<ProxyImpl>(c10::Storage(storage), model.key_set(), model.dtype());
  if (impl->key_set() != model.key_set()) throw Refusal{reasons::kHoldsOddKeys};
  objects[node] = owned(THPVariable_Wrap(at::Tensor(std::move(impl)), Py_TYPE(real[node])));
}

// Gives the proxy the real tensor's layout and flags. `begin` is where it lies in its storage, in bytes.
void RowProxies::dress(int node, int64_t begin) {
  const at::Tensor& model = THPVariable_Unpack(real[node]);
  c10::TensorImpl* const impl = THPVariable_Unpack(objects[node].ptr()).unsafeGetTensorImpl();
  impl->set_sizes_and_strides(geometry_at(node).sizes, geometry_at(node).strides, begin / model.itemsize());
  if (model.requires_grad() != impl->requires_grad()) {
    const c10::InferenceMode mode(model.is_inference());
    impl->set_requires_grad(model.requires_grad());
  }
  if (!impl->is_inference()) set_version(THPVariable_Unpack(objects[node].ptr()), 0);
  bindings_[node] = {impl->unsafe_storage().unsafeGetStorageImpl(), impl->storage_offset()};
  if (kind.is_ragged_at(node)) ProxyImpl::set_ragged(THPVariable_Unpack(objects[node].ptr()), true);
  disguise(node);
}

void RowProxies::wrap(int node) {
  const at::Tensor& model = THPVariable_Unpack(real[node]);
  const int local = find_real(local_of(real[node]));
  TORCH_CHECK(local != kNone, "a local tensor was replaced while the step began");
  objects[node] = make_dtensor(objects[local], spec_of(real[node]), model.requires_grad(), model.is_inference());
  if (!is_like(THPVariable_Unpack(objects[node].ptr()), model)) throw Refusal{reasons::kHoldsOddTensor};
  disguise(node);
}

// The real tensor may have attributes that are no part of the row. The proxy gets a trap in place of each.
void RowProxies::disguise(int node) {
  recorder_.proxies.push_back(objects[node].ptr());
  if (PyObject* const attributes = attributes_of(real[node])) {
    const py::object traps = objects[node].attr("__dict__");
    for (py::handle name : owned(PyDict_Keys(attributes))) {
      if (rows_.is_tag(name.ptr())) continue;
      const py::object trap = trap_for_attribute(name);
      traps[trap] = trap.attr("value");
    }
  }
}

py::object RowProxies::make_number(int node) {
  const c10::Storage storage = unallocated_storage(sizeof(double), c10::kCPU);
  hide_memory(storage);
  recorder_.add({.storage = storage, .origin = Value::kNumber, .owner = owner, .is_symbolic = true, .node = node});
  return lazy_number(recorder_, tensor_on(storage, c10::kDouble, {}), facts[node].low, facts[node].high);
}

py::object RowProxies::substitute(PyObject* value) {
  const int node = find_real(value);
  if (node == kNone) return borrowed(value);
  if (objects[node]) return objects[node];
  const Container kind = facts[node].container;
  if (kind == Container::Number) return objects[node] = facts[node].counter ? borrowed(value) : make_number(node);
  if (kind == Container::Tuple) {
    std::vector<py::object> items;
    for_each_item(value, kind, [&](PyObject*, PyObject* item) { items.push_back(substitute(item)); });
    objects[node] = tuple_of(py::type::handle_of(value), items);
  } else {
    objects[node] = empty_like(value, kind);
    for_each_item(value, kind,
                  [&](PyObject* key, PyObject* item) { add_item(objects[node].ptr(), kind, key, substitute(item)); });
  }
  recorder_.proxies.push_back(objects[node].ptr());
  return objects[node];
}

py::object RowProxies::arguments() {
  c10::SmallVector<py::object, 8> items;
  for (size_t column = 0; column < rows_.columns.size(); ++column)
    items.push_back(substitute(rows_.item(row_, column)));
  for (size_t node = 0; node < facts.size(); ++node) {
    if (!facts[node].is_tensor()) continue;
    for_each_tag(real[node], [&](PyObject* name, PyObject* value) {
      add_item(objects[node].ptr(), Container::Object, name, substitute(value));
    });
  }
  return tuple_of(reinterpret_cast<PyObject*>(&PyTuple_Type), items);
}

void keep_spares(std::vector<py::object> spares) {
  spares.resize(std::min(spares.size(), kMostSpares));
  // The next speculation is likely to ask for them in the same order.
  spare_tensors.insert(spare_tensors.end(), spares.rbegin(), spares.rend());
  if (spare_tensors.size() > 2 * kMostSpares)
    spare_tensors.erase(spare_tensors.begin(), spare_tensors.end() - kMostSpares);
}

int RowProxies::find(PyObject* proxy) const {
  const auto found = std::ranges::find(objects, proxy, [](const py::object& object) { return object.ptr(); });
  return found == objects.end() ? kNone : found - objects.begin();
}

int RowProxies::find_real(PyObject* value) const {
  const auto found = std::ranges::find(real, value);
  return found == real.end() ? kNone : found - real.begin();
}

bool RowProxies::is_rebound(int node) const {
  const at::Tensor &now = THPVariable_Unpack(objects[node].ptr()), &model = THPVariable_Unpack(real[node]);
  return now.storage().unsafeGetStorageImpl() != bindings_[node].storage ||
         now.storage_offset() != bindings_[node].offset || now.dtype() != model.dtype() ||
         !Layouts::equal(strided(now), geometry_at(node));
}

// A proxy that the user's code has kept gets the real tensor's gradient and attributes.
void RowProxies::hand_over(int node, py::handle kept) const {
  const at::Tensor& model = THPVariable_Unpack(real[node]);
  if (model.getIntrusivePtr()->autograd_meta()) THPVariable_Unpack(kept.ptr()).mutable_grad() = model.grad();
  if (PyObject* const attributes = attributes_of(real[node]))
    kept.attr("__dict__").attr("update")(borrowed(attributes));
}

bool RowProxies::release(std::vector<py::object>* spares) {
  bool all_gone = true;
  for (size_t node = 0; node < objects.size(); ++node) {
    if (!objects[node]) continue;
    if (bindings_[node].version != kNone) {
      set_version(THPVariable_Unpack(real[node]), bindings_[node].version);
      all_gone &= is_bare(real[node]) && !THPVariable_Unpack(real[node]).requires_grad();
      objects[node] = {};
    } else if (!facts[node].is_tensor()) {
      all_gone &= Py_REFCNT(objects[node].ptr()) == 1 || facts[node].container <= Container::Tuple;
      objects[node] = {};
    } else {
      const at::Tensor& tensor = THPVariable_Unpack(objects[node].ptr());
      if (tensor.getIntrusivePtr()->autograd_meta()) tensor.mutable_grad().reset();
      if (PyObject* const attributes = attributes_of(objects[node].ptr())) PyDict_Clear(attributes);
    }
  }
  for (size_t node = 0; dtensor_type && node < objects.size(); ++node) {
    if (facts[node].container != Container::DTensor || !objects[node]) continue;
    const py::object object = std::move(objects[node]);
    all_gone &= object.ref_count() == 1;
    if (object.ref_count() > 1) hand_over(node, object);
  }
  for (size_t node = 0; node < objects.size(); ++node) {
    const bool reusable = spares && objects[node] && !facts[node].counter && !is_rebound(node);
    const py::object object = std::move(objects[node]);
    if (!object) continue;
    if (kind.is_ragged_at(node)) ProxyImpl::set_ragged(THPVariable_Unpack(object.ptr()), false);
    if (object.ref_count() == 1) {
      if (reusable && is_bare(object.ptr()) && !has_weak_references(object)) spares->push_back(object);
      continue;
    }
    all_gone = false;
    THPVariable_Unpack(object.ptr())
        .unsafeGetTensorImpl()
        ->shallow_copy_from(THPVariable_Unpack(real[node]).getIntrusivePtr());
    hand_over(node, object);
  }
  objects.clear();
  return all_gone;
}

}  // namespace fb
