// The watcher's walk. `reach` queues an object, and `visit` saves it and reaches what the code so far can get from it.
#include "watch/watcher.h"

namespace fb {
namespace {

// An atom cannot change, and holds no other object.
C10_ALWAYS_INLINE bool is_atom(PyObject* object) {
  const PyTypeObject* const type = Py_TYPE(object);
  return type == &PyUnicode_Type || type == &PyFloat_Type || type == &PyLong_Type || type == &PyBool_Type ||
         object == Py_None || type == &PyMethodDescr_Type;
}

bool is_dunder(PyObject* name) {
  return PyUnicode_GET_LENGTH(name) > 4 && PyUnicode_READ_CHAR(name, 0) == '_' && PyUnicode_READ_CHAR(name, 1) == '_';
}

// These attributes only describe a class or a module, and are not followed. They hold nothing that a step would change,
// but much that cannot be watched.
bool is_description(PyObject* name) {
  return std::ranges::any_of(
      std::array{"__annotations__", "__builtins__", "__loader__", "__spec__", "__dataclass_fields__", "__orig_bases__"},
      [&](const char* known) { return PyUnicode_CompareWithASCIIString(name, known) == 0; });
}

// A string remembers its hash once it is the key of a dict, or interned.
size_t hash_of_key(PyObject* string) { return reinterpret_cast<PyASCIIObject*>(string)->hash; }

std::string text_of(PyObject* string) {
  return owned(PyUnicode_AsEncodedString(string, "utf-8", "backslashreplace")).cast<std::string>();
}

}  // namespace

void Watcher::add_root(PyObject* object) {
  if (is_atom(object)) return;
  if (is_for_stock_code) {
    if (PyDict_CheckExact(object)) snapshot_.add({Contents::Dict, borrowed(object), {}, py::none()});
    return;
  }
  if (seen_.empty()) {  // growing these step by step would cost more than the walk of a usual step
    seen_.reserve(256);
    alive_.reserve(128);
    unnamed_.reserve(128);
    names_.reserve(256);
    entered_.reserve(32);
    snapshot_.reserve(128, 768);
  }
  reach({object, nullptr});
  drain();
}

Author Watcher::enter(PyObject* code) {
  if (const auto found = entered_.find(code); found != entered_.end()) return found->second->author;
  const std::shared_ptr<const CodeFacts> facts = facts_of_code(code);
  if (facts->refusal) throw Refusal{facts->refusal};
  if (is_for_stock_code && facts->author == Author::User) throw Refusal{reasons::kNotStock};
  if (is_for_stock_code || facts->author == Author::Unwatched) return facts->author;
  PyObject* const name = reinterpret_cast<PyCodeObject*>(code)->co_name;
  if (refusal_) {
    // The snapshot is incomplete, so no new code may run. But as the refusal unwinds the calls, a library's context
    // managers must be able to put their own state back.
    const bool tidies = facts->author == Author::Library && PyUnicode_CompareWithASCIIString(name, "__exit__") == 0;
    return tidies || facts->author == Author::Own ? facts->author : throw Refusal{refusal_};
  }
  c10::SmallVector<PyObject*, 4> scopes;
  for (const auto& [known, scope] : scopes_) {
    if (known == code) scopes.push_back(scope);
  }
  // The walk has met no function with this code, so it does not know the code's globals and closure.
  if (scopes.empty() && facts->author == Author::User)
    throw Refusal{with_details(reasons::kRunsUnknownCode, {text_of(name)})};
  entered_.emplace(code, facts);
  try {
    read(*facts);
    for (PyObject* scope : scopes) expand(code, scope);
    drain();
  } catch (const Refusal& why) {
    refusal_ = why.reason;
    entered_.erase(code);
    throw;
  } catch (const py::error_already_set& error) {
    refusal_ = with_details(reasons::kUnreadableCode, {text_of(name)});
    entered_.erase(code);
    error.matches(PyExc_Exception) ? throw Refusal{refusal_} : throw;
  }
  return facts->author;
}

void Watcher::count_comparison() {
  compared_ += entries_;
  if (compared_ > policy::kMaxComparedEntries) throw Refusal{reasons::kReachesTooMuch};
}

bool Watcher::has_changes() {
  count_comparison();
  return snapshot_.has_changes();
}

// What the code has made so far is in no snapshot, and the loop can reach it through its variables or through a change.
void Watcher::begin_loop(py::handle variables, py::handle exempt) {
  for (py::handle group : exempt) exempt_.insert(group.ptr());
  if (refusal_) throw Refusal{refusal_};
  refusal_ = reasons::kTellsGroupsApart;
  loop_modes_.emplace();
  for (const auto& [place, entry] : before_loop_ = snapshot_.differences(exempt_)) reach({entry.ptr(), nullptr});
  for (py::handle value : variables) reach({value.ptr(), nullptr});
  drain();
  refusal_ = nullptr;
}

void Watcher::end_turn() {
  count_comparison();
  const auto is_same = [](const auto& a, const auto& b) { return a.first == b.first && a.second.is(b.second); };
  if (loop_modes_->have_changed() || !std::ranges::equal(before_loop_, snapshot_.differences(exempt_), is_same))
    throw Refusal{reasons::kTellsGroupsApart};
}

// Takes in the names that the code uses, and follows them from all that has been reached so far.
void Watcher::read(const CodeFacts& code) {
  const size_t known = names_.size(), known_of_users = users_names_.size();
  const auto note = [&](const py::object& name, Use use) {
    Use& strongest = names_[name.ptr()];
    if (strongest < use && use != Use::kByLibrary) users_names_.emplace_back(name.ptr(), use);
    strongest = std::max(strongest, use);
  };
  const bool is_users = code.author == Author::User;
  if (is_users) {
    for (const py::object& name : code.stores) note(name, Use::kAssignedByUser);
  }
  for (const py::object& name : code.names) note(name, is_users ? Use::kReadByUser : Use::kByLibrary);
  if (names_.size() > known) {
    std::erase_if(unnamed_, [&](const Item& item) {
      const bool is_named = names_.count(item.name);
      if (is_named) reach_setting(item);
      return is_named;
    });
  }
  if (!is_users) return;
  switches = mixed(switches, word_of(code.code.ptr()));
  // The code can get from its proxies to their classes, which are no roots.
  reach({ParameterClass ? ParameterClass : THPVariableClass, nullptr});
  compares |= code.compares;
  if (code.computes_names) compute_names();
  for (const Library& library : libraries_) look_up(library, known_of_users);
}

// A scope says where the outer variables of some code lie. It is a function with that code. For an inner function
// that does not exist yet, it is the globals of the function that will define it.
void Watcher::add_scope(PyObject* code, PyObject* scope) {
  entered_.count(code) ? expand(code, scope) : void(scopes_.emplace_back(code, scope));
}

// Saves and follows the outer variables and the default arguments that the code has in this scope. Of a library's code
// only the closure counts, since that may hold a function of the user's.
void Watcher::expand(PyObject* code, PyObject* scope) {
  const std::shared_ptr<const CodeFacts> facts = entered_.at(code);
  const bool trusted = facts->author != Author::User;
  if (PyFunction_Check(scope)) {
    static PyObject* const kContents =
        PyObject_GetAttrString(reinterpret_cast<PyObject*>(&PyCell_Type), "cell_contents");
    if (PyObject* const cells = PyFunction_GET_CLOSURE(scope)) {
      for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(cells); ++at) {
        PyObject *const cell = PyTuple_GET_ITEM(cells, at), *const name = facts->free_variables.at(at).ptr();
        if (!seen_.insert(cell).second) continue;
        for (const py::object& value :
             snapshot_.add({Contents::Slot, borrowed(cell), borrowed(kContents), borrowed(name)})) {
          reach_setting({value.ptr(), name, trusted});
        }
      }
    }
    for (PyObject* defaults : {PyFunction_GET_DEFAULTS(scope), PyFunction_GET_KW_DEFAULTS(scope)}) {
      if (defaults && !trusted) reach({defaults, nullptr});
    }
  }
  if (trusted) return;
  PyObject* const globals = PyFunction_Check(scope) ? PyFunction_GET_GLOBALS(scope) : scope;
  for (const py::object& name : facts->globals) {
    const Snapshot::Entries value = snapshot_.add({Contents::Variable, borrowed(globals), name, name});
    if (!value.empty()) {
      reach_setting({value[0].ptr(), name.ptr()});
    } else if (PyObject* const builtin = PyDict_GetItem(PyEval_GetBuiltins(), name.ptr())) {
      asks_type |= builtin == reinterpret_cast<PyObject*>(&PyType_Type);
      sums |= PY_MINOR_VERSION >= 12 && PyUnicode_CompareWithASCIIString(name.ptr(), "sum") == 0;
      reach({builtin, name.ptr(), true});
    }
  }
  for (const py::object& inner : facts->inner) add_scope(inner.ptr(), globals);
  if (facts->imports.empty()) return;
  for (py::handle module : fact_finder.attr("imported_by")(facts->imports, py::handle(globals)))
    reach({module.ptr(), nullptr});
}

// From now on every attribute is followed, since some code can make up its name.
void Watcher::compute_names() {
  computes_names_ = true;
  for (const Item& item : std::exchange(unnamed_, {})) reach_setting(item);
}

// Saves and follows the library's variables that have one of the user's names, from the `first_name`th on. A variable
// that the library lacks is saved only if the code may create it.
void Watcher::look_up(const Library& library, size_t first_name) {
  PyObject* const table = table_of(library.holder);
  const bool has_filter = PyDict_GET_SIZE(table) == library.size;
  for (const auto& [name, use] : std::span(users_names_).subspan(first_name)) {
    const bool may_be_there = !has_filter || library.keys[hash_of_key(name) % library.keys.size()];
    if (use != Use::kAssignedByUser && !(may_be_there && find_variable(table, name))) continue;
    for (const py::object& value :
         snapshot_.add({Contents::Variable, borrowed(library.holder), borrowed(name), borrowed(name)})) {
      reach({value.ptr(), name, true});
    }
  }
}

void Watcher::reach(Item item) {
  if (is_atom(item.object) || !seen_.insert(item.object).second) return;
  alive_.push_back(borrowed(item.object));
  queue_.push_back(item);
}

// Reaches a value that has a name or a key. Such a value may be a setting that the code branches on, so a string or a
// flag goes into `switches`. Of a number only whether it is zero does, since learning rates change at every step.
void Watcher::reach_setting(Item item) {
  PyObject* const value = item.object;
  if (PyUnicode_CheckExact(value)) {
    switches = mixed(switches, PyObject_Hash(value));
  } else if (value == Py_None || PyBool_Check(value)) {
    switches = mixed(switches, word_of(value));
  } else if (PyFloat_CheckExact(value) || PyLong_CheckExact(value)) {
    switches = mixed(switches, PyObject_IsTrue(value));
  } else {
    reach(item);
  }
}

// Reaches an attribute if some code has named it, and otherwise remembers it until some code does.
void Watcher::reach_by_name(PyObject* value, PyObject* name) {
  // Names are compared by address, which works for interned strings. Any other key may equal a name, so it is followed.
  const bool comparable = PyUnicode_CheckExact(name) && PyUnicode_CHECK_INTERNED(name);
  if (computes_names_ || !comparable || names_.count(name)) return reach_setting({value, name});
  unnamed_.push_back({value, name});
}

void Watcher::drain() {
  while (!queue_.empty()) {
    const Item item = queue_.back();
    queue_.pop_back();
    visit(item);
  }
}

void Watcher::visit(Item item) {
  PyObject* const object = item.object;
  if (const std::optional<Power> power = power_of(object)) {
    if (power == Power::ReachesAnything) refuse(item, reasons::kReachesAnything);
    return power == Power::Compares ? void(compares = true) : compute_names();
  }
  if (PyFunction_Check(object)) {
    add_scope(PyFunction_GET_CODE(object), object);
    return visit_namespace(owned(PyObject_GenericGetDict(object, nullptr)).ptr(), false);
  }
  if (PyCFunction_Check(object)) {
    PyObject* const self = PyCFunction_GET_SELF(object);
    if (self && !PyModule_Check(self) && !PyCapsule_CheckExact(self)) reach({self, item.name, item.trusted});
    return;
  }
  if (PyType_Check(object)) return visit_class(reinterpret_cast<PyTypeObject*>(object));
  if (PyModule_Check(object)) {
    PyObject* const variables = PyModule_GetDict(object);
    if (is_library_module(object)) return visit_library(variables);
    reach({reinterpret_cast<PyObject*>(Py_TYPE(object)), item.name});
    return visit_namespace(variables, true);
  }
  if (PyDict_CheckExact(object)) return visit_items(item, Contents::Dict);
  if (PyList_CheckExact(object)) return visit_items(item, Contents::List);
  if (PyTuple_CheckExact(object)) return visit_items(item, Contents::Tuple);
  visit_instance(item);
}

void Watcher::visit_class(PyTypeObject* type) {
  if (type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE) return;
  PyObject* const object = reinterpret_cast<PyObject*>(type);
  facts_of_type(type)->is_library ? visit_library(object) : visit_namespace(object, true);
  for (py::handle base : py::handle(type->tp_bases)) reach({base.ptr(), nullptr});
  reach({reinterpret_cast<PyObject*>(Py_TYPE(object)), nullptr});
}

// A library is trusted with its own variables, so its modules and classes are not saved whole. But the user's code may
// keep something there, or have put a function of its own there. So the names that it uses are looked up.
void Watcher::visit_library(PyObject* holder) {
  constexpr Py_ssize_t kMostFilteredKeys = 128;  // reading more keys costs more than the lookups that it spares
  PyObject *const table = table_of(holder), *key;
  Library library{holder, {}, PyDict_GET_SIZE(table)};
  if (library.size > kMostFilteredKeys) library.size = -1;
  for (Py_ssize_t at = 0; library.size > 0 && PyDict_Next(table, &at, &key, nullptr);)
    PyUnicode_CheckExact(key) ? library.keys.set(hash_of_key(key) % library.keys.size()) : library.keys.set();
  look_up(libraries_.emplace_back(library), 0);
}

// Saves all variables of a class, a module or an object's `__dict__`, and follows those that some code names. Special
// methods are always followed, since Python calls them without any code naming them.
void Watcher::visit_namespace(PyObject* holder, bool has_own_dunders) {
  const Snapshot::Entries entries = snapshot_.add({Contents::Namespace, borrowed(holder)});
  for (size_t at = 0; at < entries.size(); at += 2) {
    PyObject *const name = entries[at].ptr(), *const value = entries[at + 1].ptr();
    const bool special = has_own_dunders && PyUnicode_Check(name) && is_dunder(name);
    if (special && (Py_TYPE(value)->tp_call || Py_TYPE(value)->tp_descr_get)) {
      reach({value, name});
    } else if (!special || !is_description(name)) {
      reach_by_name(value, name);
    }
  }
  count({holder, nullptr}, entries.size() / 2);
}

void Watcher::visit_instance(Item item) {
  PyObject* const object = item.object;
  const std::shared_ptr<const TypeFacts> facts = facts_of_type(Py_TYPE(object));
  on_instance_(object);
  if (facts->is_switch) switches = mixed(switches, word_of(object));
  if (facts->contents == Contents::Exempt ||
      (facts->contents == Contents::Opaque && item.trusted && Py_TYPE(object)->tp_call)) {
    return;
  }
  if (facts->contents == Contents::Opaque) refuse(item, reasons::kReachesOpaque);
  if (facts->computes_names) compute_names();
  reach({reinterpret_cast<PyObject*>(Py_TYPE(object)), item.name});
  if (Py_TYPE(object)->tp_dictoffset) visit_namespace(owned(PyObject_GenericGetDict(object, nullptr)).ptr(), false);
  for (const TypeFacts::Slot& slot : facts->slots) {
    PyObject* const descriptor =
        slot.owner ? find_variable(slot.owner->tp_dict, slot.name.ptr()) : slot.descriptor.ptr();
    if (slot.owner && !(descriptor && Py_IS_TYPE(descriptor, &PyMemberDescr_Type)))
      refuse(item, reasons::kReachesNewSlots);
    for (const py::object& value : snapshot_.add({Contents::Slot, borrowed(object), borrowed(descriptor), slot.name})) {
      slot.by_name ? reach_by_name(value.ptr(), slot.name.ptr()) : reach({value.ptr(), item.name, item.trusted});
    }
  }
  if (!facts->parts.is_none()) {
    const py::object parts = facts->parts(py::handle(object));
    if (parts.is_none()) refuse(item, reasons::kReachesOpaque);
    for (py::handle part : parts) reach({part.ptr(), item.name});
  }
  if (has_tensor_type(object)) return visit_tensor(object);
  if (facts->contents == Contents::Array) return visit_array(item);
  if (facts->contents != Contents::Nothing) visit_items(item, facts->contents);
}

void Watcher::visit_items(Item item, Contents contents) {
  const size_t length = entry_count(item.object, contents);
  count(item, length);
  if (contents == Contents::Tuple) {
    if (item.name) check_length(item, length);
    for (size_t at = 0; at < length; ++at) reach({PyTuple_GET_ITEM(item.object, at), item.name});
    return;
  }
  const Snapshot::Entries entries = snapshot_.add({contents, borrowed(item.object), {}, borrowed(item.name)});
  const bool is_dict = contents == Contents::Dict;
  // Neither a set nor a dict with strings as keys can be indexed by a parameter's position.
  if (contents != Contents::Set && !(is_dict && length && PyUnicode_Check(entries[0].ptr())))
    check_length(item, length);
  for (size_t at = 0; at < entries.size(); ++at) {
    if (!is_dict || at % 2 == 0) {
      reach({entries[at].ptr(), item.name});
    } else {
      reach_setting({entries[at].ptr(), PyUnicode_Check(entries[at - 1].ptr()) ? entries[at - 1].ptr() : item.name});
    }
  }
}

void Watcher::visit_array(Item item) {
  Py_buffer view;
  if (PyObject_GetBuffer(item.object, &view, PyBUF_FULL_RO) < 0) {
    PyErr_Clear();
    refuse(item, reasons::kReachesOpaque);
  }
  Word begin = word_of(view.buf), end = begin + view.itemsize;
  for (int dim = 0; dim < view.ndim; ++dim)
    (view.strides[dim] < 0 ? begin : end) += (view.shape[dim] - 1) * view.strides[dim];
  const size_t bytes = view.len, length = view.ndim ? view.shape[0] : 0;
  const bool can_change = !view.readonly;
  PyBuffer_Release(&view);
  if (bytes) arrays.emplace_back(begin, end);
  check_length(item, length);
  if (!can_change) return;
  count(item, bytes / sizeof(Word));
  const std::string_view memory(reinterpret_cast<char*>(begin), bytes ? end - begin : 0);
  snapshot_.add({Contents::Array, borrowed(item.object), {}, borrowed(item.name), memory});
}

// Follows a tensor's gradient. Its values are not saved, since the speculation sees each op that would write them.
void Watcher::visit_tensor(PyObject* object) {
  static PyObject* const kGrad = PyUnicode_InternFromString("grad");
  const at::Tensor& tensor = THPVariable_Unpack(object);
  const auto* const meta = static_cast<torch::autograd::AutogradMeta*>(tensor.unsafeGetTensorImpl()->autograd_meta());
  if (meta && meta->grad_.defined())
    reach_by_name(alive_.emplace_back(owned(THPVariable_Wrap(meta->grad_))).ptr(), kGrad);
}

void Watcher::count(Item item, size_t entries) {
  entries_ += entries;
  if (entries_ > policy::kMaxWatchedEntries) refuse(item, reasons::kReachesLarge);
}

// Refuses a sequence that may have an entry for each parameter. The step would index it by a parameter's position, and
// a representative has another position in the speculation. Short ones are usually settings, such as `betas`.
void Watcher::check_length(Item item, size_t length) const {
  if (length <= 3 || !std::ranges::count(suspect_lengths_, length)) return;
  // An optimizer may have as many groups as one of them has parameters.
  if (!item.name || !PyUnicode_Check(item.name) || text_of(item.name) != "param_groups")
    refuse(item, reasons::kReachesList);
}

void Watcher::refuse(Item item, const Reason* why) {
  const std::string name = item.name && PyUnicode_Check(item.name) ? c10::str(" by `", text_of(item.name), "`") : "";
  throw Refusal{with_details(why, {Py_TYPE(item.object)->tp_name + name})};
}

}  // namespace fb
