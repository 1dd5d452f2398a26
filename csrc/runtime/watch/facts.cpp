// Asks foreach_backend.watch.facts about code, types and modules, and caches the answers.
#include "watch/facts.h"

namespace fb {
namespace {

constexpr size_t kMostFacts = 4096;  // a cache that grows beyond this starts afresh

// A cache that keeps no key alive, since a class or a module may hold tensors. The GIL protects it.
template <class Value>
class WeakCache {
 public:
  template <class Make>
  Value get(PyObject* key, Make make) {
    const auto found = entries_.find(key);
    if (found != entries_.end() && refers_to(found->second.key, key)) return found->second.value;
    Entry entry{owned(PyWeakref_NewRef(key, nullptr)), make()};
    if (entries_.size() >= kMostFacts) entries_.clear();
    return (entries_[key] = std::move(entry)).value;
  }

 private:
  struct Entry {
    py::object key;
    Value value;
  };

  // False if the key has died, and another object has taken its address.
  static bool refers_to(const py::object& reference, PyObject* key) {
    return reinterpret_cast<PyWeakReference*>(reference.ptr())->wr_object == key;
  }

  ska::flat_hash_map<PyObject*, Entry> entries_;
};

auto& powers = *new ska::flat_hash_map<PyObject*, Power>;

std::vector<py::object> objects_in(py::handle items) {
  return to_vector(items, [](py::handle item) { return borrowed(item.ptr()); });
}

// Gives the nearest base that is not written in Python, which decides what an instance holds besides its attributes.
// CPython gives all classes that are written in Python the same `tp_traverse`.
PyTypeObject* native_base(PyTypeObject* type) {
  const traverseproc of_a_class = reinterpret_cast<PyTypeObject*>(fact_finder.attr("PythonClass").ptr())->tp_traverse;
  while (type->tp_traverse == of_a_class) type = type->tp_base;
  return type;
}

}  // namespace

std::shared_ptr<const CodeFacts> facts_of_code(PyObject* code) {
  static auto& known = *new ska::flat_hash_map<PyObject*, std::shared_ptr<const CodeFacts>>;
  if (const auto found = known.find(code); found != known.end()) return found->second;
  const py::object found = fact_finder.attr("of_code")(py::handle(code));
  const auto flag = [&](const char* name) { return bool(py::bool_(found.attr(name))); };
  const auto list = [&](const char* name) { return objects_in(found.attr(name)); };
  auto facts = std::make_shared<const CodeFacts>(
      CodeFacts{borrowed(code), Author(to_int(found.attr("author"))), list("names"), list("stores"), list("globals"),
                list("free_variables"), list("inner"), list("imports"), flag("computes_names"), flag("compares"),
                to_reason(found.attr("refusal"))});
  if (known.size() >= kMostFacts) known.clear();
  return known[code] = std::move(facts);
}

std::shared_ptr<const TypeFacts> facts_of_type(PyTypeObject* type) {
  static auto& known = *new WeakCache<std::shared_ptr<const TypeFacts>>;
  const auto handle = [](PyTypeObject* of) { return py::handle(reinterpret_cast<PyObject*>(of)); };
  return known.get(handle(type).ptr(), [&] {
    const py::object found = fact_finder.attr("of_type")(handle(type), handle(native_base(type)));
    const auto to_slot = [](py::handle slot) {
      const auto [descriptor, name, by_name] = slot.cast<std::tuple<py::object, py::object, bool>>();
      const bool is_member = by_name && Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type);
      return is_member ? TypeFacts::Slot{{}, name, PyDescr_TYPE(descriptor.ptr()), by_name}
                       : TypeFacts::Slot{descriptor, name, nullptr, by_name};
    };
    const auto flag = [&](const char* name) { return found.attr(name).cast<bool>(); };
    return std::make_shared<const TypeFacts>(TypeFacts{
        Contents(to_int(found.attr("contents"))), to_vector(found.attr("slots"), to_slot), found.attr("parts"),
        flag("is_library"), flag("is_switch"), flag("computes_names"), flag("is_plain")});
  });
}

bool is_library_module(PyObject* module) {
  static auto& known = *new WeakCache<bool>;
  return known.get(module, [&] { return fact_finder.attr("is_library_module")(py::handle(module)).cast<bool>(); });
}

void add_power(py::handle function, Power power) { powers[function.inc_ref().ptr()] = power; }

std::optional<Power> power_of(PyObject* function) {
  const auto found = powers.find(function);
  return found == powers.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace fb
