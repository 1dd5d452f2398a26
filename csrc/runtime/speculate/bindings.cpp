// What Python sees of speculations.
#include "core/collector.h"
#include "intercept/block.h"
#include "speculate/coverage.h"
#include "speculate/mapping.h"
#include "speculate/numbers.h"
#include "speculate/traps.h"
#include "watch/frames.h"
#include "watch/modes.h"
#include "watch/signals.h"

namespace fb {
namespace {

// The state of each parameter, or Ellipsis, and the entries that belong to no tensor. No tensor's `__hash__` is called.
py::tuple read_table(const py::dict& table, const py::list& parameters) {
  py::list states(parameters.size());
  py::dict others;
  std::vector<std::pair<PyObject*, PyObject*>> entries;
  entries.reserve(table.size());
  for (const auto [key, value] : table) {
    if (PyObject_TypeCheck(key.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
      entries.emplace_back(key.ptr(), value.ptr());
    } else {
      others[key] = value;
    }
  }
  ska::flat_hash_map<PyObject*, PyObject*> index;
  for (size_t row = 0; row < parameters.size(); ++row) {
    PyObject* const parameter = PyList_GET_ITEM(parameters.ptr(), row);
    PyObject* state = row < entries.size() && entries[row].first == parameter ? entries[row].second : nullptr;
    if (!state) {
      if (index.empty()) index.insert(entries.begin(), entries.end());
      const auto found = index.find(parameter);
      state = found == index.end() ? Py_Ellipsis : found->second;
    }
    PyList_SET_ITEM(states.ptr(), row, Py_NewRef(state));
  }
  return py::make_tuple(states, others);
}

std::shared_ptr<Rows> read_rows(const py::list& columns, std::optional<std::vector<size_t>> groups,
                                const py::tuple& tags, bool has_lazy_floats) {
  if (!Trace::idle()) {  // counters are read here
    const py::gil_scoped_release released;
    lock_and_flush_all();
  }
  const events::Stopwatch recording;
  const CollectorPause pause;
  return std::make_shared<Rows>(columns, std::move(groups), tags, has_lazy_floats);
}

// Gives None for a clean record. Otherwise: the reason if it has failed, its line, the changes and the code that ran.
py::object findings_of(Mapping& mapping) {
  if (!mapping.speculation.reason && !mapping.changes) return py::none();
  const py::object changes = mapping.changes ? std::move(mapping.changes) : py::make_tuple(py::list(), py::list());
  return py::make_tuple(to_python(mapping.speculation.reason), to_python(mapping.speculation.site)) + changes;
}

py::object record_step(Mapping& mapping, py::handle body, py::handle roots, py::handle originals) {
  mapping.record([&](const py::list& rows, auto) { return py::list(body(rows)); }, roots, originals);
  mapping.check_guards();
  return findings_of(mapping);
}

py::object record_function(Mapping& mapping, py::handle function, const py::dict& shared) {
  py::list roots = owned(PyDict_Values(shared.ptr()));
  roots.append(function);
  const auto call = [&](const py::list& rows, c10::function_ref<bool()> is_unchanged) {
    py::list results;
    for (py::handle row : rows) {
      if (!results.empty() && !is_unchanged()) break;  // the next row might change it back
      mapping.speculation.running_row = results.size();
      results.append(owned(PyObject_Call(function.ptr(), row.ptr(), shared.ptr())));
    }
    return results;
  };
  mapping.record(call, roots, py::tuple());
  mapping.check_guards();
  return findings_of(mapping);
}

// For each class the distinct fingerprints of its rows, and then that of the kept tensors.
std::vector<std::set<Word>> fingerprints(const Mapping& mapping) {
  const std::vector<Fingerprint>& prints = mapping.fingerprinter->prints;
  std::vector<std::set<Word>> by_class(mapping.rows->classes.size());
  for (size_t cohort = 0; cohort < mapping.cohorts.size(); ++cohort) {
    by_class[mapping.rows->class_of(mapping.cohorts[cohort].rows[0])].insert(prints[cohort].whole);
  }
  by_class.push_back({prints.back().whole});
  return by_class;
}

bool treats_classes_alike(const Mapping& mapping) {
  const std::vector<Fingerprint>& prints = mapping.fingerprinter->prints;
  std::vector<std::optional<Word>> by_class(mapping.rows->classes.size());
  for (size_t cohort = 0; cohort < mapping.cohorts.size(); ++cohort) {
    std::optional<Word>& known = by_class[mapping.rows->class_of(mapping.cohorts[cohort].rows[0])];
    if (std::exchange(known, prints[cohort].whole).value_or(prints[cohort].whole) != prints[cohort].whole) return false;
  }
  return true;
}

py::tuple coverage_for_python(Mapping& mapping) {
  const Coverage coverage = coverage_of(mapping);
  py::dict counts;
  for (const auto& [what, count] : coverage.counts) counts[py::int_(what)] = count;
  return py::make_tuple(coverage.kind, counts, coverage.branches);
}

std::optional<Word> identify(const Mapping& mapping, py::handle given) {
  const at::Tensor& tensor = THPVariable_Unpack(given.ptr());
  return is_ordinary(tensor) ? std::optional(mapping.fingerprinter->identify(tensor.storage())) : std::nullopt;
}

// Runs a function for real. Gives why it was stopped, if it was, and the changes to what can be reached from `roots`.
py::tuple run_watched(py::handle function, py::handle roots, py::handle on_instance) {
  Watcher watcher({}, [&](PyObject* object) { on_instance(py::handle(object)); });
  const Modes modes;  // code that is stopped may not get to leave its own
  try {
    for (py::handle root : roots) watcher.add_root(root.ptr());
    const FrameWatch frames(watcher);
    function();
  } catch (const Refusal& why) {
    watcher.stopped_by = why.reason;
  }
  if (modes.have_changed()) modes.restore();
  return py::make_tuple(to_python(watcher.stopped_by), watcher.changes(), watcher.codes());
}

void forget_other_threads() {
  CollectorPause::forget_other_threads();
  FrameWatch::forget_other_threads();
  forget_held_signals();
}

struct SignalHold {};

}  // namespace

void bind_map(py::module_& module) {
  find_library_types();
  py::class_<Rows, std::shared_ptr<Rows>>(module, "Rows", py::module_local())
      .def(py::init(&read_rows))
      .def_readwrite("is_stock", &Rows::is_stock)
      .def("regroup", &Rows::regroup)
      .def("has_enough_alike", &Rows::has_enough_alike);
  py::class_<Paths>(module, "Paths", py::module_local());
  py::class_<Stages>(module, "Stages", py::module_local())
      .def_property_readonly("devices",
                             [](const Stages& stages) {
                               py::list devices;
                               for (c10::Device device : stages.devices) devices.append(to_python(device));
                               return devices;
                             })
      .def_readonly("digest", &Stages::digest)
      .def_readonly("need_waves", &Stages::need_waves)
      .def_readwrite("shares", &Stages::shares)
      .def_readwrite("label", &Stages::label);
  bind_numbers(module);
  py::class_<Mapping>(module, "Mapping", py::module_local())
      .def(py::init([](std::shared_ptr<Rows> rows) { return new Mapping(std::move(rows), nullptr); }))
      .def("new_audit", [](const Mapping& mapping) { return std::make_unique<Mapping>(mapping.rows, &mapping); })
      .def("record_step", &record_step)
      .def("record_function", &record_function)
      .def("swap_kept_values", &Mapping::swap_kept_values)
      .def("commit", &Mapping::commit)
      .def("findings", &findings_of)
      .def("fingerprints", &fingerprints)
      .def("treats_classes_alike", &treats_classes_alike)
      .def("coverage", &coverage_for_python)
      .def("check_guards", &Mapping::check_guards)
      .def_property_readonly("guessed_wrong", [](const Mapping& mapping) { return mapping.evaluator.guessed_wrong; })
      .def("paths",
           [](const Mapping& mapping) {
             return mapping.evaluator.paths.outcomes.empty() ? std::nullopt : std::optional(mapping.evaluator.paths);
           })
      .def("has_lazy_numbers", [](const Mapping& mapping) { return bool(mapping.speculation.number_mark); })
      .def("order", &Mapping::order)
      .def("communicates", [](const Mapping& mapping) { return mapping.stages.has_value(); })
      .def("process_groups", [](const Mapping& mapping) { return mapping.speculation.groups; })
      .def(
          "stages", [](Mapping& mapping) { return &mapping.stages.value(); },
          py::return_value_policy::reference_internal)
      .def("wanted_attribute",
           [](const Mapping& mapping) {
             return mapping.speculation.wanted_attribute ? mapping.speculation.wanted_attribute : py::none();
           })
      .def("has_room_for_an_audit", &has_room_for_an_audit)
      .def("identify", &identify)
      .def("add_copies",
           [](Mapping& mapping, const py::list& copies, const py::list& originals) {
             for (size_t at = 0; at < copies.size(); ++at)
               mapping.speculation.copies.emplace_back(copies[at].ptr(), originals[at].ptr());
           })
      .def("changes_kept_values",
           [](const Mapping& mapping) {
             return std::ranges::any_of(mapping.speculation.memories,
                                        [](const Speculation::Memory& x) { return bool(x.other_value); });
           })
      .def("groups",
           [](const Mapping& mapping) {
             py::list groups;
             for (const Cohort& cohort : mapping.cohorts) groups.append(cohort.kind->group);
             return groups;
           })
      .def_readonly("lacks_room", &Mapping::lacks_room)
      .def_readonly("reached_an_original", &Mapping::reached_an_original);
  module.def("run_watched", &run_watched);
  // A KeyboardInterrupt can strike at the start of any Python function, so `with` is given native ones.
  py::class_<SignalHold>(module, "SignalHold", py::module_local())
      .def(py::init<>())
      .def("__enter__", [](py::handle) { hold_signals(); })
      .def("__exit__", [](py::handle, py::handle, py::handle, py::handle) { release_signals(); });
  module.def("prepare_speculation", [](py::object facts, py::object dropped, py::object attribute_trap) {
    fact_finder = facts.release(), dropped_speculation = dropped.release(),
    trap_for_attribute = attribute_trap.release();
  });
  module.def("prepare_dtensors",
             [](py::object type, py::object name_of_field, py::object propagation, py::object masking) {
               sharding_propagation = propagation.release(), mask_keeping = masking.release();
               prepare_dtensors(std::move(type), std::move(name_of_field));
             });
  module.def("add_power", [](py::handle function, int power) { add_power(function, Power(power)); });
  module.def("add_trap", [](py::handle function, py::handle why, int trigger) {
    add_trap(function, to_reason(why), Trigger(trigger));
  });
  module.def("add_replacement", &add_replacement);
  module.def("allow_tensor_hash", &allow_tensor_hash);
  module.def("add_property_trap", [](py::handle descriptor, py::handle why, int trigger) {
    add_property_trap(descriptor, to_reason(why), Trigger(trigger));
  });
  module.def("forget_other_threads", &forget_other_threads);
  module.def("read_table", &read_table);
  // A step calls it for each use of `state`, and pybind11 would cost more than the lookup.
  static PyMethodDef address = {"address", [](PyObject*, PyObject* object) { return PyLong_FromVoidPtr(object); },
                                METH_O};
  module.attr("address") = owned(PyCFunction_New(&address, nullptr));
  module.def("in_speculation", [] { return speculation != nullptr; });
  module.def("want_attribute", [](py::object name) {
    if (speculation && !speculation->reason) speculation->wanted_attribute = std::move(name);
  });
  module.def("fail_speculation", [](py::handle why) {
    if (speculation) speculation->fail(to_reason(why));
  });
}

}  // namespace fb
