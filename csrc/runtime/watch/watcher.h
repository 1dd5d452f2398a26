// The watcher saves all the Python state that a speculation can change, so that the changes can be found and undone.
//
// It is told of each piece of code just before that first runs. It then follows the names in that code from the objects
// that it has reached so far, and adds all that it finds to a snapshot. So whatever code can change is in the snapshot
// before the code runs. An attribute that no running code names, such as the model beside a decay rate, is not
// followed, and costs nothing.
#pragma once

#include "watch/facts.h"
#include "watch/modes.h"
#include "watch/snapshot.h"

namespace fb {

class Watcher {
 public:
  // `suspect_lengths` are the sizes of the optimizer's groups. A sequence of such a length may have an entry for each
  // parameter, and is refused. `on_instance` is given each object that is no function, class, module or plain
  // container.
  Watcher(c10::ArrayRef<size_t> suspect_lengths, std::function<void(PyObject*)> on_instance)
      : suspect_lengths_(suspect_lengths), on_instance_(std::move(on_instance)) {}

  // `add_root` takes an object that the code will be given, and `enter` a code object that is about to run. Both throw
  // a Refusal for what cannot be watched in full.
  void add_root(PyObject* object);
  Author enter(PyObject* code);

  bool is_empty() const { return seen_.empty() && !is_for_stock_code; }
  bool has_reached(PyObject* object) const { return seen_.count(object); }
  py::list changes() const { return snapshot_.changes(); }
  // `foreach_map` asks this between two rows. It throws a Refusal once the comparisons have cost too much in all.
  bool has_changes();

  // These two bracket each turn of a loop that must change nothing but the `exempt` dicts. The first is given what the
  // loop's variables hold. The second throws a Refusal if the turn has changed anything else.
  void begin_loop(py::handle variables, py::handle exempt);
  void end_turn();

  // The step of a stock optimizer changes only the dicts among its roots. So with this flag the watcher saves those,
  // follows no names, and refuses all code of the user's.
  bool is_for_stock_code = false;
  const Reason* stopped_by = nullptr;  // the refusal that has stopped code that ran outside a speculation
  bool compares = false;               // some code may compare two objects by `is`
  bool asks_type = false;              // the user's code names `type`, which would tell a lazy number from a real one
  bool sums = false;  // it names `sum`, which from Python 3.12 on adds real floats more exactly than others
  // A hash of which of the user's code ran, and of the flags and strings that it could read. A step whose hash is new
  // may take new branches, and so needs an audit.
  Word switches = 0;
  std::vector<std::pair<Word, Word>> arrays;  // where the bytes of each array that was reached begin and end

 private:
  // An object that has been reached, and the name by which it was, if there is one.
  struct Item {
    PyObject *object, *name;
    bool trusted = false;  // it lies directly in a library's namespace or closure, so it may be an opaque callable
  };

  // A library's class, or the variables of its module.
  struct Library {
    PyObject* holder;
    // A Bloom filter of its keys, made when it had `size` of them. It spares most lookups of a name that is not there.
    std::bitset<512> keys;
    Py_ssize_t size;
  };

  // The strongest use that the code so far makes of a name.
  enum class Use { kNone, kByLibrary, kReadByUser, kAssignedByUser };

  void read(const CodeFacts& code);
  void expand(PyObject* code, PyObject* scope);
  void compute_names();
  void add_scope(PyObject* code, PyObject* scope);
  void look_up(const Library& library, size_t first_name);

  void reach(Item item);
  void reach_setting(Item item);
  void reach_by_name(PyObject* value, PyObject* name);
  void drain();
  void visit(Item item);
  void visit_class(PyTypeObject* type);
  void visit_library(PyObject* holder);
  void visit_namespace(PyObject* holder, bool has_own_dunders);
  void visit_instance(Item item);
  void visit_items(Item item, Contents contents);
  void visit_array(Item item);
  void visit_tensor(PyObject* object);
  void count(Item item, size_t entries);
  void count_comparison();
  void check_length(Item item, size_t length) const;
  [[noreturn]] static void refuse(Item item, const Reason* why);

  const c10::ArrayRef<size_t> suspect_lengths_;
  const std::function<void(PyObject*)> on_instance_;
  Snapshot snapshot_;
  size_t entries_ = 0, compared_ = 0;  // how many entries have been reached, and how many compared
  const Reason* refusal_ = nullptr;    // why a walk was left unfinished

  ska::flat_hash_set<PyObject*> exempt_;
  std::optional<Modes> loop_modes_;
  Snapshot::Differences before_loop_;  // what had been changed when the loop began

  std::vector<Item> queue_;  // the objects that have been reached, and not yet visited
  ska::flat_hash_set<PyObject*> seen_;
  std::vector<py::object> alive_;  // holds the objects in `seen_`, so that no other object takes the address of one

  ska::flat_hash_map<PyObject*, std::shared_ptr<const CodeFacts>> entered_;
  std::vector<std::pair<PyObject*, PyObject*>> scopes_;  // code that had not run when it was reached, and a scope of it

  ska::flat_hash_map<PyObject*, Use> names_;
  std::vector<std::pair<PyObject*, Use>> users_names_;  // those that the user's code uses, as a list
  bool computes_names_ = false;                         // some code may use any name, as `getattr(x, name)` does
  std::vector<Item> unnamed_;                           // attributes that no code has named so far
  std::vector<Library> libraries_;                      // in these, only the user's names are looked up
};

}  // namespace fb
