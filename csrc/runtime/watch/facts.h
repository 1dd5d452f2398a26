// What Python has found out about a code object, a type or a module. See foreach_backend/watch.
#pragma once

#include "core/python.h"

namespace fb {

struct CodeFacts {
  py::object code;
  Author author;
  std::vector<py::object> names, stores, globals;  // interned
  std::vector<py::object> inner;                   // the code of the functions that it defines
  bool imports, computes_names, compares;
  const Reason* refusal;  // why it must not run in a speculation, if so
};

struct TypeFacts {
  struct Slot {
    py::object descriptor, name;
    PyTypeObject* owner;  // stands for the descriptor of a Python class's slot, which would keep that class alive
    bool by_name;         // only code that names it can reach its value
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

// Some functions, such as `getattr` and `eval`, widen what their caller can reach.
void add_power(py::handle function, Power power);
std::optional<Power> power_of(PyObject* function);

}  // namespace fb
