// Facts about code objects, types and modules. The modules of foreach_backend/watch work each one out once, and the
// functions here cache it, so that a usual step asks Python nothing.
#pragma once

#include "core/python.h"

namespace fb {

// See `CodeFacts` in foreach_backend/watch/bytecode.py. All names are interned, so they compare by address.
struct CodeFacts {
  py::object code;
  Author author;
  std::vector<py::object> names, stores, globals, free_variables;
  std::vector<py::object> inner;  // the code of the functions that it defines
  std::vector<py::object> imports;
  bool computes_names, compares;
  const Reason* refusal;  // why the code must not run in a speculation, or null if it may
};

// See `TypeFacts` in foreach_backend/watch/kinds.py.
struct TypeFacts {
  struct Slot {
    py::object descriptor, name;
    // For an entry of `__slots__`, the class in which to look the descriptor up. Holding the descriptor itself would
    // keep that class alive.
    PyTypeObject* owner;
    bool by_name;  // only code that names the slot can reach its value
  };

  Contents contents;
  std::vector<Slot> slots;
  py::object parts;  // None, or a function that lists what else an instance holds
  bool is_library, is_switch, computes_names, is_plain;
};

// The module foreach_backend.watch.facts.
inline py::handle fact_finder;

// These need the GIL, and may run Python.
std::shared_ptr<const CodeFacts> facts_of_code(PyObject* code);
std::shared_ptr<const TypeFacts> facts_of_type(PyTypeObject* type);
bool is_library_module(PyObject* module);

// A function such as `getattr` or `eval` has a power: it lets its caller reach more than the caller's code names.
void add_power(py::handle function, Power power);
std::optional<Power> power_of(PyObject* function);

}  // namespace fb
