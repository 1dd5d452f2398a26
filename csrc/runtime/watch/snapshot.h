// A snapshot holds what some containers, variables and arrays contained when each was added, and finds what this thread
// has changed in them since. It compares them whenever the GIL changes sides, and so tells other threads' writes apart.
#pragma once

#include "core/python.h"
#include "watch/gil.h"

namespace fb {

class Snapshot {
 public:
  struct Location {
    Contents contents;
    py::object holder;
    py::object key;             // the name of a variable, or the descriptor of a slot
    py::object name;            // the name by which code has reached the location, for messages
    std::string_view memory;    // the bytes that an array spans
    Word place = 0;             // a hash of a NumPy array's address and sizes
    bool has_odd_keys = false;  // a variable's table has keys that are no strings
  };

  // A dict's keys and values alternate. A variable or a slot has one entry, or none while it is unset. An array's one
  // entry is a copy of its bytes.
  using Entries = std::span<const py::object>;

  // Saves the location's entries, and gives them. The span is valid until the next call.
  Entries add(Location location);

  void reserve(size_t locations, size_t entries);

  // True if this thread has changed any location.
  bool has_changes() const;

  // Gives the entries that this thread has changed, but in some holders. Each comes with its location and its position
  // there, and each location's are followed by None at the position of its end.
  using Differences = std::vector<std::pair<std::pair<size_t, size_t>, py::object>>;
  Differences differences(const ska::flat_hash_set<PyObject*>& exempt) const;

  // Lists the changed locations for `read` in foreach_backend/watch/changes.py. Each comes with the other locations of
  // its holder, oldest first, since a later one may have been added when the code had already made a change.
  py::list changes() const;

 private:
  // What became of one location while the GIL went back and forth.
  struct History {
    // Each turn in which other threads changed the location, after the own turn before it if that did so too. A turn
    // is given as whether it was this thread's own, and the entries at its end.
    std::vector<std::pair<bool, std::vector<py::object>>> turns;
    size_t digest = 0;  // of an array's memory, at the end of the last turn
  };

  Entries saved_entries(size_t at) const;
  bool has_changed(size_t at) const;
  void end_turn(bool was_own);

  std::vector<Location> locations_;
  std::vector<py::object> entries_;  // of all locations, one after the other
  std::vector<size_t> ends_;         // where each location's entries end
  std::vector<History> histories_;   // by location; empty as long as no other thread has run
  std::vector<py::object> orphans_;  // entries that nothing else holds, and that `end_turn` must not free
  // It is the last member, so that it stops listening before the others are destroyed.
  GilListener listener_{[this](bool was_own) { end_turn(was_own); }};
};

// How many entries a container has, whatever a subclass's `__len__` says.
size_t entry_count(PyObject* container, Contents contents);

// The dict in which a class keeps its own variables. Any other holder is such a dict itself.
inline PyObject* table_of(PyObject* holder) {
  return PyType_Check(holder) ? reinterpret_cast<PyTypeObject*>(holder)->tp_dict : holder;
}

// Null if the variable is not there. `PyDict_GetItem` would need a thread state, to save the current exception.
inline PyObject* find_variable(PyObject* table, PyObject* name) { return PyDict_GetItemWithError(table, name); }

// Unlike `THPVariable_Check`, this does not ask the object for its `__class__`, which could run Python.
inline bool has_tensor_type(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

}  // namespace fb
