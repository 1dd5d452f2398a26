#include "watch/snapshot.h"

#include <c10/util/ScopeExit.h>

#include <unordered_set>

namespace fb {
namespace {

// A subclass may override how it is iterated.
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

template <class Visit>
void for_each_entry(const Snapshot::Location& location, Visit visit) {
  PyObject* const holder = location.holder.ptr();
  switch (location.contents) {
    case Contents::List:
      for (Py_ssize_t at = 0; at < PyList_GET_SIZE(holder); ++at) visit(PyList_GET_ITEM(holder, at));
      return;
    case Contents::Dict:
    case Contents::Namespace:
      if (PyODict_Check(holder) && PyDict_GET_SIZE(holder) > 1) {
        for (py::handle key : owned(PyODict_Type.tp_iter(holder))) {
          PyObject* const value = PyDict_GetItem(holder, key.ptr());
          visit(key.ptr()), visit(value ? value : Py_None);
        }
      } else {
        PyObject *key, *value;
        for (Py_ssize_t at = 0; PyDict_Next(table_of(holder), &at, &key, &value);) visit(key), visit(value);
      }
      return;
    case Contents::Variable:
      if (PyObject* const value = PyDict_GetItem(table_of(holder), location.key.ptr())) visit(value);
      return;
    case Contents::Slot:
      if (PyObject* const value = Py_TYPE(location.key.ptr())->tp_descr_get(location.key.ptr(), holder, nullptr)) {
        return visit(owned(value).ptr());
      }
      return PyErr_Clear();
    case Contents::Array:
      return visit(bytes_in(holder).ptr());
    default:
      for (py::handle item : owned(builtin_base(holder)->tp_iter(holder))) visit(item.ptr());
  }
}

}  // namespace

size_t entry_count(PyObject* container, Contents contents) {
  if (contents == Contents::Dict) return PyDict_GET_SIZE(container);
  return builtin_base(container)->tp_as_sequence->sq_length(container);
}

std::span<const py::object> Snapshot::add(Location location) {
  const size_t begin = ends_.empty() ? 0 : ends_.back();
  entries_.resize(begin);  // in case an earlier call has thrown
  for_each_entry(location, [&](PyObject* entry) { entries_.push_back(borrowed(entry)); });
  ends_.push_back(entries_.size());
  const bool is_array = locations_.emplace_back(std::move(location)).contents == Contents::Array;
  return {entries_.data() + begin, is_array ? 0 : entries_.size() - begin};
}

bool Snapshot::differs(size_t at) const {
  const Location& location = locations_[at];
  size_t next = at ? ends_[at - 1] : 0;
  bool same = true;
  for_each_entry(location, [&](PyObject* entry) {
    same = same && next < ends_[at] &&
           (location.contents == Contents::Array ? entries_[next++].equal(py::handle(entry))
                                                 : entries_[next++].ptr() == entry);
  });
  return !same || next != ends_[at];
}

py::list Snapshot::changes() const {
  // Any two arrays may be on the same memory.
  const auto holder_of = [](const Location& location) {
    return location.contents == Contents::Array ? nullptr : location.holder.ptr();
  };
  std::unordered_set<PyObject*> holders;
  for (size_t at = 0; at < locations_.size(); ++at) {
    if (differs(at)) holders.insert(holder_of(locations_[at]));
  }
  py::list found;
  for (size_t at = 0; !holders.empty() && at < locations_.size(); ++at) {
    const Location& location = locations_[at];
    if (!holders.count(holder_of(location))) continue;
    const size_t begin = at ? ends_[at - 1] : 0, end = ends_[at];
    py::list now;
    for_each_entry(location, [&](PyObject* entry) { now.append(entry); });
    const auto or_none = [](const py::object& object) { return object ? object : py::none(); };
    found.append(py::make_tuple(int(location.contents), location.holder, or_none(location.key), or_none(location.name),
                                std::vector(entries_.begin() + begin, entries_.begin() + end), now));
  }
  return found;
}

}  // namespace fb
