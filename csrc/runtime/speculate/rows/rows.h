// Sorts rows into classes. The user's code cannot tell the rows of one class apart, except by the values in their
// tensors, so it needs to run for only one of them.
#pragma once

#include "speculate/rows/containers.h"
#include "speculate/rows/shards.h"
#include "speculate/rows/sizes.h"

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
  int rank = 0, key_at = 0;  // Where a tensor's sizes and then its strides lie in the key. Its rank comes before them.

  bool is_tensor() const { return container == Container::None || container == Container::DTensor; }
  Strided geometry_in(c10::ArrayRef<Word> key) const {
    const auto* const sizes = reinterpret_cast<const int64_t*>(key.data() + key_at);
    return {{sizes, size_t(rank)}, {sizes + rank, size_t(rank)}};
  }
  // Makes the facts hold for the other's rows too.
  void widen(const NodeFacts& other) {
    counter &= other.counter && bits == other.bits;
    if (container != Container::Number) return;
    low = std::fmin(low, other.low);
    high = std::fmax(high, other.high);
  }
};

// One node of one row. It has all that later passes need, so that they do not have to visit the tensor again.
struct Node {
  py::object object;
  c10::Storage storage;
  int64_t begin = 0;  // In bytes.
};

struct RowClass {
  std::vector<NodeFacts> nodes;
  std::vector<int> rows;
  int group;                            // The first of the groups that its rows are in.
  std::string path;                     // The outcomes that its guards are assumed to have, each a 0 or a 1.
  std::vector<const RowSizes*> shapes;  // Those that occur among its rows.
  std::vector<Geometry> stand_ins;      // If those differ: for each node, the geometry of its proxy.

  bool is_ragged() const { return !stand_ins.empty(); }
  bool is_ragged_at(int node) const { return is_ragged() && element_count(stand_ins[node].sizes) > 1; }
  bool is_flat() const { return is_ragged() && !shapes[0]->flat_shape.empty(); }
};

// What rows may differ in, and still share a class. `Sorting` in foreach_backend/frontends/hints.py says more.
struct Sorting {
  Merging shapes = Merging::None, groups = Merging::None;
  bool has_lone_totals = true;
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
  // Makes the classes. `paths` may be null, and `groups` are an optimizer's. No earlier record may be used afterwards.
  void sort(const Sorting& sorting, const Paths* paths, const py::list& groups);
  Rows(const Rows&) = delete;

  size_t size() const { return starts_.size() - 1; }
  c10::ArrayRef<Node> all_nodes() const { return nodes_; }
  Node* nodes(int row) { return nodes_.data() + starts_[row]; }
  const Node* nodes(int row) const { return nodes_.data() + starts_[row]; }
  PyObject* item(int row, size_t column) const { return PyList_GET_ITEM(PyList_GET_ITEM(columns.ptr(), column), row); }
  bool has_gradient(int row) const;  // Asks about its first item.
  int class_of(int row) const { return class_of_[row]; }
  const RowSizes& sizes_of(int row) const { return exact_classes_[exact_class_of_[row]].sizes; }
  int group_of(int row) const { return exact_classes_[exact_class_of_[row]].group; }
  // How many of the groups that the row's is merged with come before it.
  int place_of_group(int row) const { return places_[group_of(row)]; }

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
  Sorting sorting;
  std::vector<RowClass> classes;
  // Empty unless groups are merged. For each set of those: their numbers, and the keys at which they differ.
  std::vector<std::pair<std::vector<int>, py::set>> group_kinds;
  bool merges_shapes = false, merges_groups = false;
  Atoms atoms;
  bool has_foreign_memory = false;  // Two storages may then lie on the same memory.
  bool has_objects = false;
  const Reason* refusal = nullptr;  // Set if the rows cannot be sorted.

 private:
  class Reader;
  struct Part;

  // Rows of one group that are equal in all but their tensors' values.
  struct ExactClass {
    int group;
    std::vector<NodeFacts> nodes;
    RowSizes sizes;
  };

  // Until `sort` has made the classes, `class_of_` holds each row's part.
  std::vector<Part> split_by_paths(const Paths* paths);
  void merge_groups(const std::vector<Part>& parts, Merging merging, const py::list& groups);

  std::vector<Node> nodes_;
  std::vector<size_t> starts_ = {0};
  std::vector<ExactClass> exact_classes_;
  Keys exact_keys_;
  std::vector<int> exact_class_of_, class_of_;
  std::vector<int> leaders_, places_;  // For each group: the first that it is merged with, and how many lie between.
  std::vector<Cohort> few_cohorts_;
};

}  // namespace fb
