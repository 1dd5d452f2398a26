// Sorts rows into classes, which a function cannot tell apart except by the values of their tensors.
#pragma once

#include "speculate/shards.h"
#include "speculate/values.h"

namespace fb {

// A tensor or a container of a row. They are numbered as they are first met.
struct NodeFacts {
  Container container = Container::None;
  int anchor = -1;           // of a tensor: the first of those that it overlaps in the row, or itself
  int64_t delta = 0;         // in bytes, from the anchor's first element to its own
  bool counter = false;      // a 0-dim CPU tensor of an optimizer's state, with the same value in the whole class
  Word bits = 0;             // that value
  double low = 0, high = 0;  // of a Number in the whole class; `counter` says if all are one

  bool is_tensor() const { return container == Container::None || container == Container::DTensor; }
};

// One of them in one row. Later passes over the rows need not visit the tensor again.
struct Node {
  py::object object;
  c10::Storage storage;
  int64_t begin = 0;  // in bytes
};

struct RowClass {
  std::vector<Word> key;
  std::vector<NodeFacts> nodes;
  std::vector<int> rows;
  int group;
  std::string path;  // the outcomes that its guards are assumed to have, each 0 or 1
};

// By row.
struct Paths {
  std::vector<std::string> outcomes;
};

// One row that the function is shown, and the rows that it stands for.
struct Cohort {
  const RowClass* kind;
  std::vector<int> rows;  // the first is shown
};

class Rows {
 public:
  // `columns` are lists of one length. With `group_sizes` they are an optimizer's parameters and their states.
  // Of the attributes that are set on tensors, only those named in `tags` are part of a row.
  Rows(const py::list& columns, std::optional<std::vector<size_t>> group_sizes, py::tuple tags, bool has_lazy_floats);
  void regroup(const Paths& paths);  // no mapping may be used afterwards
  Rows(const Rows&) = delete;

  size_t size() const { return starts_.size() - 1; }
  c10::ArrayRef<Node> all_nodes() const { return nodes_; }
  Node* nodes(int row) { return nodes_.data() + starts_[row]; }
  PyObject* item(int row, size_t column) const { return PyList_GET_ITEM(PyList_GET_ITEM(columns.ptr(), column), row); }
  bool has_gradient(int row) const;  // its first item
  int class_of(int row) const { return class_of_[row]; }

  // In the order of the rows shown. An optimizer sees more than one row of some classes.
  const std::vector<Cohort>& few_cohorts();
  bool has_enough_alike();  // for those cohorts to save time
  std::vector<Cohort> a_cohort_per_row() const;

  bool is_tag(PyObject* name) const { return !tags.empty() && tags.contains(py::handle(name)); }

  py::list columns;
  const py::tuple tags;
  const bool of_optimizer, has_lazy_floats;
  const std::vector<size_t> group_sizes;
  std::vector<RowClass> classes;
  Atoms atoms;
  bool has_foreign_memory = false;  // two storages may be on the same memory
  bool has_objects = false;
  bool is_stock = false;  // they are those of an optimizer of torch.optim, which our tests vouch for
  const Reason* refusal = nullptr;

 private:
  class Reader;

  std::vector<Node> nodes_;
  std::vector<size_t> starts_ = {0};
  std::vector<int> class_of_;
  std::vector<RowClass> without_paths_;
  std::vector<Cohort> few_cohorts_;
};

}  // namespace fb
