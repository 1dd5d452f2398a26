// Sorts rows into classes. The user's code cannot tell the rows of one class apart, except by the values in their
// tensors, so it needs to run for only one of them.
#pragma once

#include "speculate/rows/containers.h"
#include "speculate/rows/shards.h"

namespace fb {

// The nodes of a row are its tensors and containers, numbered as they are first met. This is what all rows of a class
// have in common at one node.
struct NodeFacts {
  Container container = Container::None;
  int anchor = -1;           // For a tensor: the first node of the row that it overlaps, or itself.
  int64_t delta = 0;         // The bytes from the anchor's first element to its own.
  bool counter = false;      // It is a 0-dim CPU tensor of the state, or a Number, and is equal in the whole class.
  Word bits = 0;             // The bits of that value.
  double low = 0, high = 0;  // The range of a Number over the whole class.

  bool is_tensor() const { return container == Container::None || container == Container::DTensor; }
};

// One node of one row. It has all that later passes need, so that they do not have to visit the tensor again.
struct Node {
  py::object object;
  c10::Storage storage;
  int64_t begin = 0;  // In bytes.
};

struct RowClass {
  std::vector<Word> key;
  std::vector<NodeFacts> nodes;
  std::vector<int> rows;
  int group;
  std::string path;  // The outcomes that its guards are assumed to have, each a 0 or a 1.
};

// For each row, the outcomes that its guards had, in the form of RowClass::path.
struct Paths {
  std::vector<std::string> outcomes;
};

// A representative, which the user's code runs for, and the other rows of its class that it stands for.
struct Cohort {
  const RowClass* kind;
  std::vector<int> rows;  // The first is the representative.
};

class Rows {
 public:
  // `columns` are lists of one length. With `group_sizes` they are an optimizer's parameters and their states.
  // `tags` names the attributes of tensors that count as part of a row. The step may use no others.
  Rows(const py::list& columns, std::optional<std::vector<size_t>> group_sizes, py::tuple tags, bool has_lazy_floats,
       bool runs_only_torch);
  void regroup(const Paths& paths);  // Splits the classes by those. No earlier record may be used afterwards.
  Rows(const Rows&) = delete;

  size_t size() const { return starts_.size() - 1; }
  c10::ArrayRef<Node> all_nodes() const { return nodes_; }
  Node* nodes(int row) { return nodes_.data() + starts_[row]; }
  const Node* nodes(int row) const { return nodes_.data() + starts_[row]; }
  PyObject* item(int row, size_t column) const { return PyList_GET_ITEM(PyList_GET_ITEM(columns.ptr(), column), row); }
  bool has_gradient(int row) const;  // Asks about its first item.
  int class_of(int row) const { return class_of_[row]; }

  // The cohorts come in the order of their representatives. A step that is audited gets two of some classes.
  const std::vector<Cohort>& few_cohorts();
  bool has_enough_alike();  // False if those cohorts are too many to save time.
  std::vector<Cohort> a_cohort_per_row() const;

  bool is_audited() const { return of_optimizer && !runs_only_torch; }
  bool is_tag(PyObject* name) const { return !tags.empty() && tags.contains(py::handle(name)); }

  py::list columns;
  const py::tuple tags;
  const bool of_optimizer;
  const bool has_lazy_floats;  // Python floats may differ within a class, and the step is given lazy numbers for them.
  const bool
      runs_only_torch;  // The step is one of torch.optim, which our tests vouch for. No other code may run in it.
  const std::vector<size_t> group_sizes;
  std::vector<RowClass> classes;
  Atoms atoms;
  bool has_foreign_memory = false;  // Two storages may then lie on the same memory.
  bool has_objects = false;
  const Reason* refusal = nullptr;  // Set if the rows cannot be sorted.

 private:
  class Reader;

  std::vector<Node> nodes_;
  std::vector<size_t> starts_ = {0};
  std::vector<int> class_of_;
  std::vector<RowClass> without_paths_;
  std::vector<Cohort> few_cohorts_;
};

}  // namespace fb
