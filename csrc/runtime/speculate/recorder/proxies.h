// Proxies are what the user's code is given in place of a representative: copies of its containers, and tensors that
// have its sizes and dtypes but no values.
#pragma once

#include "speculate/recorder/recorder.h"

namespace fb {

// Makes a dict key that fails the speculation when it is looked up, from the name of an attribute.
inline py::handle trap_for_attribute;

// Keeps proxies for later speculations, since making one costs more than recording an op on it.
void keep_spares(std::vector<py::object> spares);

// Says whether the real tensor on a storage may serve as its own proxy. Only an audit has one.
using Borrowing = std::function<bool(const c10::Storage&)>;

bool is_like(const at::Tensor& a, const at::Tensor& b);  // In dispatch keys, dtype and layout.

// True if a real tensor can serve as its own proxy: nothing but ops can tell it from one, or change it.
bool can_be_borrowed(const RowClass& kind, const Node* nodes, int node);

class RowProxies {
 public:
  // Where `may_borrow` allows it, a real tensor serves as its own proxy. That halves the memory of an audit.
  RowProxies(Recorder& recorder, int cohort, const Borrowing& may_borrow);

  // Gives the proxy row, as a tuple with an item for each column.
  py::object arguments();

  // These two give a node, or kNone.
  int find(PyObject* proxy) const;
  int find_real(PyObject* real) const;
  bool is_rebound(int node) const;  // By `.data =`, or by a view op in place.

  // Visits (name, value) for the attributes of a real tensor that are part of its row.
  template <class Visit>
  void for_each_tag(PyObject* tensor, Visit visit) const {
    PyObject* const attributes = rows_.tags.empty() ? nullptr : attributes_of(tensor);
    if (!attributes) return;
    for_each_item(attributes, Container::Dict, [&](PyObject* name, PyObject* value) {
      if (rows_.is_tag(name)) visit(name, value);
    });
  }

  // Lets go of the proxies, and adds those that can serve again to `spares`, unless that is null. It gives false if the
  // user's code has kept one. Such a tensor becomes a view of the real one.
  bool release(std::vector<py::object>* spares);

  const Owner owner;
  const RowClass& kind;
  const std::vector<NodeFacts>& facts = kind.nodes;
  std::vector<PyObject*> real;      // By node.
  std::vector<py::object> objects;  // The proxies, by node.

 private:
  // Where a proxy lay when it was made.
  struct Binding {
    const c10::StorageImpl* storage;
    int64_t offset;
    int64_t version = kNone;  // Of a borrowed tensor: the version to put back.
  };

  Strided geometry_at(int node) const;  // That which the proxy is given.
  void borrow(int node);
  void make_memory(int anchor);
  void make_tensor(int node, const c10::Storage& storage);
  void dress(int node, int64_t begin);
  void wrap(int node);
  void disguise(int node);
  void hand_over(int node, py::handle kept) const;
  py::object make_number(int node);
  py::object substitute(PyObject* value);

  Recorder& recorder_;
  const Rows& rows_;
  const int row_;
  std::vector<Binding> bindings_;
};

}  // namespace fb
