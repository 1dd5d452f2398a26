// Reads and compares the entries of a snapshot's locations.
//
// All that `Snapshot::end_turn` calls is bound by the rules of a `GilListener`. That is why containers are read through
// their own tables and their `tp_traverse`, and never through an iterator.
#include "watch/snapshot.h"

#include "core/collector.h"

namespace fb {
namespace {

using Location = Snapshot::Location;

// The built-in container that the object's class derives from. A subclass may override how it is read.
PyTypeObject* builtin_base(PyObject* container) {
  PyTypeObject* type = Py_TYPE(container);
  while (type->tp_base != &PyBaseObject_Type) type = type->tp_base;
  return type;
}

py::bytes bytes_in(PyObject* array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array, &view, PyBUF_FULL_RO) < 0) throw py::error_already_set();
  const auto release = c10::make_scope_exit([&] { PyBuffer_Release(&view); });
  const py::bytes copy(nullptr, view.len);
  if (PyBuffer_ToContiguous(PyBytes_AS_STRING(copy.ptr()), &view, view.len, 'C') < 0) throw py::error_already_set();
  return copy;
}

// These fields are part of NumPy's stable ABI. The hash changes when `resize` has freed the array's memory.
Word place_of_numpy_array(PyObject* object) {
  struct Fields {
    PyObject head;
    const char* data;
    int rank;
    const Py_ssize_t* sizes;
  };
  const Fields& array = *reinterpret_cast<Fields*>(object);
  return std::accumulate(array.sizes, array.sizes + array.rank, word_of(array.data), mixed);
}

// A NumPy array allocates when it is asked for its buffer, so its saved address is used. A `bytearray` or an
// `array.array` does not allocate. Only those two count their exports, and so have a function to release one.
bool is_numpy_array(PyObject* array) { return !builtin_base(array)->tp_as_buffer->bf_releasebuffer; }

std::string_view memory_of(const Location& array) {
  if (is_numpy_array(array.holder.ptr()))
    return place_of_numpy_array(array.holder.ptr()) == array.place ? array.memory : "";
  const PyBufferProcs* const buffer = builtin_base(array.holder.ptr())->tp_as_buffer;
  Py_buffer view;
  if (buffer->bf_getbuffer(array.holder.ptr(), &view, PyBUF_SIMPLE) < 0) return array.memory;
  buffer->bf_releasebuffer(view.obj, &view);
  Py_DECREF(view.obj);
  return {static_cast<char*>(view.buf), size_t(view.len)};
}

// Null if the slot is unset. The descriptors of cells and of `__slots__` would raise for that, so they are bypassed.
PyObject* value_in_slot(PyObject* holder, PyObject* descriptor) {
  if (PyCell_Check(holder)) return PyCell_GET(holder);
  if (Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) {
    const PyMemberDef* const member = reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member;
    if (member->type == T_OBJECT_EX)
      return *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(holder) + member->offset);
  } else if (has_tensor_type(holder)) {
    return THPVariable_Unpack(holder).requires_grad() ? Py_True : Py_False;
  }
  // The other descriptors that foreach_backend/watch/kinds.py lists give None, or an object that the holder owns.
  return owned(Py_TYPE(descriptor)->tp_descr_get(descriptor, holder, nullptr)).ptr();
}

// Visits what `type` shows the garbage collector of `container`. A deque shows its items in their order, and an
// OrderedDict its keys. Before them, an instance of a heap type shows its class.
void for_each_referent(PyObject* container, PyTypeObject* type, c10::function_ref<void(PyObject*)> visit) {
  bool is_class = type->tp_flags & Py_TPFLAGS_HEAPTYPE;
  auto pass_on = [&](PyObject* referent) {
    if (!std::exchange(is_class, false) || referent != py::type::handle_of(container).ptr()) visit(referent);
  };
  const visitproc call = [](PyObject* referent, void* function) {
    (*static_cast<decltype(pass_on)*>(function))(referent);
    return 0;
  };
  type->tp_traverse(container, call, &pass_on);
}

// A lookup by hash could call the `__eq__` of a key that is no string.
PyObject* scan_for_variable(PyObject* table, PyObject* name) {
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(table, &at, &key, &value);) {
    if (PyUnicode_CheckExact(key) && PyUnicode_Compare(key, name) == 0) return value;
  }
  return nullptr;
}

// For any location but an array.
template <class Visit>
void for_each_entry(const Location& location, Visit visit) {
  PyObject *const holder = location.holder.ptr(), *key = location.key.ptr(), *value;
  if (key) {
    const auto find = location.has_odd_keys ? scan_for_variable : find_variable;
    value = location.contents == Contents::Slot ? value_in_slot(holder, key) : find(table_of(holder), key);
    if (value) visit(value);
  } else if (location.contents == Contents::List) {
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(holder); ++at) visit(PyList_GET_ITEM(holder, at));
  } else if (location.contents == Contents::Set || location.contents == Contents::Deque) {
    for_each_referent(holder, builtin_base(holder), visit);
  } else if (PyODict_Check(holder)) {
    ska::flat_hash_map<PyObject*, PyObject*> values;
    for (Py_ssize_t at = 0; PyDict_Next(holder, &at, &key, &value);) values.emplace(key, value);
    for_each_referent(holder, &PyODict_Type, [&](PyObject* referent) {
      if (!values.count(referent)) return;
      visit(referent);
      visit(values[referent]);
      values.erase(referent);
    });
  } else {
    for (Py_ssize_t at = 0; PyDict_Next(table_of(holder), &at, &key, &value);) {
      visit(key);
      visit(value);
    }
  }
}

void append_entries(const Location& location, std::vector<py::object>& entries) {
  if (location.contents == Contents::Array) return entries.push_back(bytes_in(location.holder.ptr()));
  for_each_entry(location, [&](PyObject* entry) { entries.push_back(borrowed(entry)); });
}

// True if the location now holds these very objects.
bool holds(const Location& location, Snapshot::Entries entries) {
  if (location.contents == Contents::Array) return entries[0].equal(bytes_in(location.holder.ptr()));
  size_t next = 0;
  bool same = true;
  for_each_entry(location, [&](PyObject* entry) {
    same = same && next < entries.size() && entries[next++].is(py::handle(entry));
  });
  return same && next == entries.size();
}

bool has_only_string_keys(PyObject* table) {
  PyObject* key;
  for (Py_ssize_t at = 0; PyDict_Next(table, &at, &key, nullptr);) {
    if (!PyUnicode_CheckExact(key)) return false;
  }
  return true;
}

}  // namespace

size_t entry_count(PyObject* container, Contents contents) {
  if (contents == Contents::Dict) return PyDict_GET_SIZE(container);
  return builtin_base(container)->tp_as_sequence->sq_length(container);
}

Snapshot::Entries Snapshot::add(Location location) {
  if (location.contents == Contents::Array && is_numpy_array(location.holder.ptr()))
    location.place = place_of_numpy_array(location.holder.ptr());
  append_entries(location, entries_);
  ends_.push_back(entries_.size());
  locations_.push_back(std::move(location));
  return saved_entries(ends_.size() - 1);
}

void Snapshot::reserve(size_t locations, size_t entries) {
  locations_.reserve(locations);
  ends_.reserve(locations);
  entries_.reserve(entries);
}

Snapshot::Entries Snapshot::saved_entries(size_t at) const {
  return {entries_.data() + (at ? ends_[at - 1] : 0), entries_.data() + ends_[at]};
}

void Snapshot::end_turn(bool was_own) {
  histories_.resize(locations_.size());
  ska::flat_hash_map<PyObject*, bool> can_look_up;
  for (size_t at = 0; at < locations_.size(); ++at) {
    Location& location = locations_[at];
    History& history = histories_[at];
    if (location.contents == Contents::Array) {
      const size_t digest = std::hash<std::string_view>()(memory_of(location));
      if (std::exchange(history.digest, digest) != digest && !was_own) history.turns = {{false, {}}};
      continue;
    }
    if (location.contents == Contents::Variable) {
      const auto [known, fresh] = can_look_up.emplace(location.holder.ptr(), false);
      if (fresh) known->second = has_only_string_keys(table_of(known->first));
      location.has_odd_keys = !known->second;
    }
    auto& turns = history.turns;
    if (!holds(location, turns.empty() ? saved_entries(at) : turns.back().second)) {
      // Successive turns of the other threads count as one, or the history would grow with every switch.
      if (!was_own && !turns.empty() && !turns.back().first) {
        for (py::object& entry : turns.back().second) {
          entry.ref_count() > 1 ? void(entry = {}) : orphans_.push_back(std::move(entry));
        }
        turns.pop_back();
      }
      append_entries(location, turns.emplace_back(was_own, 0).second);
    } else if (!turns.empty() && turns.back().first) {
      // The other threads have left these entries alone. They must be let go, since a proxy or a lazy number that is
      // still held fails the speculation. That frees no object, because the location holds each of them.
      turns.pop_back();
    }
  }
}

bool Snapshot::has_changed(size_t at) const {
  const Location& location = locations_[at];
  if (at >= histories_.size() || histories_[at].turns.empty() || location.contents == Contents::Array)
    return !holds(location, saved_entries(at));
  const auto& turns = histories_[at].turns;
  return std::ranges::any_of(turns, [](const auto& turn) { return turn.first; }) ||
         !holds(location, turns.back().second);
}

bool Snapshot::has_changes() const {
  for (size_t at = 0; at < locations_.size(); ++at) {
    if (has_changed(at)) return true;
  }
  return false;
}

Snapshot::Differences Snapshot::differences(const ska::flat_hash_set<PyObject*>& exempt) const {
  Differences found;
  for (size_t at = 0; at < locations_.size(); ++at) {
    if (exempt.count(locations_[at].holder.ptr()) || !has_changed(at)) continue;
    std::vector<py::object> now;
    append_entries(locations_[at], now);
    const Entries saved = saved_entries(at);
    for (size_t entry = 0; entry < now.size(); ++entry) {
      if (entry >= saved.size() || !now[entry].is(saved[entry])) found.push_back({{at, entry}, now[entry]});
    }
    found.push_back({{at, now.size()}, py::none()});
  }
  return found;
}

py::list Snapshot::changes() const {
  const CollectorPause pause;  // a finalizer could give up the GIL, and so add to a history that is being read
  // All arrays count as one holder, since any two may lie on the same memory.
  const auto holder_of = [&](size_t at) {
    return locations_[at].contents == Contents::Array ? nullptr : locations_[at].holder.ptr();
  };
  ska::flat_hash_set<PyObject*> holders;
  for (size_t at = 0; at < locations_.size(); ++at) {
    if (has_changed(at)) holders.insert(holder_of(at));
  }
  py::list found;
  for (size_t at = 0; !holders.empty() && at < locations_.size(); ++at) {
    if (!holders.count(holder_of(at))) continue;
    const Location& location = locations_[at];
    auto turns = at < histories_.size() ? histories_[at].turns : History().turns;
    append_entries(location, turns.emplace_back(true, 0).second);
    const Entries saved = saved_entries(at);
    const auto or_none = [](const py::object& object) { return object ? object : py::none(); };
    found.append(py::make_tuple(int(location.contents), location.holder, or_none(location.key), or_none(location.name),
                                std::vector(saved.begin(), saved.end()), turns));
  }
  return found;
}

}  // namespace fb
