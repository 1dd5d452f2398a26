// What the function is given in place of a row: copies of its containers, and tensors that have no values.
#pragma once

#include "eager/trial.h"
#include "map/rows.h"

namespace fb {

// Makes a dict key that fails the trial when it is looked up, from the name of an attribute.
inline py::handle trap_for_attribute;

void keep_spares(std::vector<py::object> spares);

class StandIns {
 public:
  StandIns(Trial& trial, Rows& rows, const Share& share, int owner);

  // The row, as a tuple with an item for each column.
  py::object arguments();

  int find(PyObject* stand_in) const;
  int find_real(PyObject* real) const;
  bool is_rebound(int node) const;  // by `.data =`, or by a view op in place

  // Returns false if the function has kept one. Such a tensor becomes a view of the real one.
  bool release(std::vector<py::object>& spares);

  const std::vector<NodeFacts>& facts;
  std::vector<PyObject*> real;      // by node
  std::vector<py::object> objects;  // by node

 private:
  struct Binding {
    const c10::StorageImpl* storage;
    int64_t offset;
  };

  void make_memory(int anchor);
  void make_tensor(int node, const c10::Storage& storage);
  void dress(int node, int64_t begin);
  py::object substitute(PyObject* value);

  Trial& trial_;
  const Rows& rows_;
  const int row_, owner_;
  std::vector<Binding> bindings_;
};

}  // namespace fb
