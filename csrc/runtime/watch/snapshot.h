// What some containers, variables and arrays held at the moment when each was added.
#pragma once

#include <span>

#include "core/python.h"

namespace fb {

class Snapshot {
 public:
  struct Location {
    Contents contents;
    py::object holder;
    py::object key;   // of a variable: its name. Of a slot: its descriptor.
    py::object name;  // by which code got there
  };

  // Gives the entries, which last until the next call. A dict's keys and values alternate, and an unset variable has
  // none. Nothing is given for an array.
  std::span<const py::object> add(Location location);

  void reserve(size_t locations, size_t entries) {
    locations_.reserve(locations), ends_.reserve(locations), entries_.reserve(entries);
  }

  // For each location that differs now: its four fields, its old entries and its new ones. The other locations of its
  // holder come too, oldest first, since a later one may have been added when the code had already made a change.
  py::list changes() const;

 private:
  bool differs(size_t location) const;

  std::vector<Location> locations_;
  std::vector<py::object> entries_;
  std::vector<size_t> ends_;
};

// How many entries a container has, whatever a subclass's `__len__` says.
size_t entry_count(PyObject* container, Contents contents);

// A class's or a dict's own table.
inline PyObject* table_of(PyObject* holder) {
  return PyType_Check(holder) ? reinterpret_cast<PyTypeObject*>(holder)->tp_dict : holder;
}

}  // namespace fb
