// The contents of some containers at one moment. An optimizer's are taken before every trial, so this is native.
#include "map/mapping.h"

namespace fb {
namespace {

class Snapshot {
 public:
  explicit Snapshot(const py::list& containers) : containers_(containers) {
    for (py::handle container : containers) {
      for_each_entry(container.ptr(), [&](PyObject* entry) {
        entries_.push_back(borrowed(entry));
        layout = mixed(layout, PyFloat_CheckExact(entry) || PyLong_CheckExact(entry) ? 0 : word_of(entry));
      });
      ends_.push_back(entries_.size());
      layout = mixed(layout, entries_.size());
    }
  }

  // For each container that differs now: its position, and what it held. A dict's keys and values alternate.
  py::list changes() const {
    py::list found;
    for (size_t at = 0; at + 1 < ends_.size(); ++at) {
      size_t next = ends_[at];
      bool same = true;
      for_each_entry(PyList_GET_ITEM(containers_.ptr(), at),
                     [&](PyObject* entry) { same = same && next < ends_[at + 1] && entries_[next++].ptr() == entry; });
      if (same && next == ends_[at + 1]) continue;
      found.append(py::make_tuple(at, std::vector(entries_.begin() + ends_[at], entries_.begin() + ends_[at + 1])));
    }
    return found;
  }

  Word layout = 0;  // a hash of which objects are where, in which all numbers are alike

 private:
  template <class Visit>
  static void for_each_entry(PyObject* container, Visit visit) {
    if (PyDict_Check(container) && PyDict_GET_SIZE(container) == 0) return;
    const Container kind = PySet_CheckExact(container) ? Container::Deque
                           : PyList_Check(container)   ? Container::List
                                                       : container_kind(container);
    TORCH_CHECK_TYPE(kind != Container::None, "not a plain container");
    for_each_item(container, kind, [&](PyObject* key, PyObject* item) {
      if (key) visit(key);
      visit(item);
    });
  }

  const py::list containers_;
  std::vector<py::object> entries_;
  std::vector<size_t> ends_ = {0};
};

}  // namespace

void bind_snapshot(py::module_& module) {
  py::class_<Snapshot>(module, "Snapshot", py::module_local())
      .def(py::init<const py::list&>())
      .def("changes", &Snapshot::changes)
      .def_readonly("layout", &Snapshot::layout);
}

}  // namespace fb
