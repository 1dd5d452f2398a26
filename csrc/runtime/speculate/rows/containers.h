// The Python values that a row may hold besides tensors: atoms, which cannot change, and containers.
#pragma once

#include "core/python.h"

namespace fb {

using Words = c10::SmallVector<Word, 128>;

// Numbers distinct keys in the order in which they are first given.
class Keys {
 public:
  C10_ALWAYS_INLINE size_t number(c10::ArrayRef<Word> key) {
    if (ends_.size() > 1 && std::ranges::equal((*this)[last_], key)) return last_;
    for (Word hash = hash_of(key);; ++hash) {
      const auto [entry, fresh] = by_hash_.emplace(hash, ends_.size() - 1);
      if (fresh) {
        words_.insert(words_.end(), key.begin(), key.end());
        ends_.push_back(words_.size());
      }
      if (fresh || std::ranges::equal((*this)[entry->second], key)) return last_ = entry->second;
    }
  }
  c10::ArrayRef<Word> operator[](size_t number) const {
    return {words_.data() + ends_[number], words_.data() + ends_[number + 1]};
  }

 private:
  std::vector<Word> words_;
  std::vector<size_t> ends_ = {0};
  ska::flat_hash_map<Word, size_t> by_hash_;
  size_t last_ = 0;
};

// The Python object of a tensor, or None.
inline py::object wrapped(const at::Tensor& tensor) {
  PyObject* const known = tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
  return known ? borrowed(known) : owned(THPVariable_Wrap(tensor));
}

// The kinds of a row's nodes. None is an ordinary tensor, and a Number is a float that may differ within a class. An
// Object is an instance that holds nothing but its attributes, which are its items.
enum class Container { None, Number, DTensor, Tuple, List, Deque, Dict, Object };

class Atoms {
 public:
  // Adds words that are equal only for values that behave alike. False for what is no atom.
  C10_ALWAYS_INLINE bool describe(PyObject* value, Words& words) {
    if (!PyUnicode_CheckExact(value) || !PyUnicode_CHECK_INTERNED(value)) return describe_other(value, words);
    words.push_back(word_of(value));
    return true;
  }

  // A named tuple's class and a default factory are code that a row brings along.
  void note_behaviour(PyObject* container, Container kind);

  ska::flat_hash_set<PyObject*> shared;  // Such code, and classes and enums. The watcher takes these as roots.

  bool admits_new_functions = true;  // It ends when the step begins: a function that it makes may hold a proxy.

 private:
  bool describe_other(PyObject* value, Words& words);

  py::dict first_equal_;
};

// Call this before any other function of this file.
void find_library_types();

Container container_kind(PyObject* value);
// Adds words for the container's type, length and settings, but not for its items.
void describe_container(PyObject* container, Container kind, Words& words);

inline PyObject* namespace_of(PyObject* object) { return owned(PyObject_GenericGetDict(object, nullptr)).ptr(); }

// Visits (key, item), both borrowed. The key is null unless it is a dict's.
template <class Visit>
void for_each_item(PyObject* container, Container kind, Visit visit) {
  if (kind <= Container::List) {
    for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(container); ++at) {
      visit(nullptr, PySequence_Fast_GET_ITEM(container, at));
    }
  } else if (kind == Container::Object || PyDict_CheckExact(container)) {
    PyObject *const dict = kind == Container::Object ? namespace_of(container) : container, *key, *item;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &item);) visit(key, item);
  } else {
    std::vector<PyObject*> found;
    for (py::handle item : py::handle(container)) found.push_back(item.ptr());
    for (PyObject* item : found) {
      kind == Container::Dict ? visit(item, PyDict_GetItem(container, item)) : visit(nullptr, item);
    }
  }
}

// These three are for all but tuples.
py::object empty_like(PyObject* container, Container kind);
void add_item(PyObject* container, Container kind, PyObject* key, const py::object& item);
void clear_items(PyObject* container, Container kind);

py::object tuple_of(py::handle type, std::span<py::object> items);

// A tensor's `__dict__`, or null if that is empty.
inline PyObject* attributes_of(PyObject* tensor) {
  PyObject** const slot = _PyObject_GetDictPtr(tensor);
  return slot && *slot && PyDict_GET_SIZE(*slot) ? *slot : nullptr;
}

inline bool has_hooks(PyObject* tensor) {
  const auto* const variable = reinterpret_cast<THPVariable*>(tensor);
  return variable->backward_hooks || variable->post_accumulate_grad_hooks;
}

bool has_weak_references(py::handle object);

inline bool is_bare(PyObject* tensor) { return !attributes_of(tensor) && !has_hooks(tensor); }

}  // namespace fb
