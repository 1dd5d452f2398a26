// What Python sees of speculations. foreach_backend/jit/native.pyi has the types.
#include "core/collector.h"
#include "intercept/block.h"
#include "speculate/audit/coverage.h"
#include "speculate/ir/ranks.h"
#include "speculate/recorder/numbers.h"
#include "speculate/recorder/proxies.h"
#include "speculate/recorder/traps.h"
#include "speculate/recording.h"
#include "watch/frames.h"
#include "watch/modes.h"
#include "watch/signals.h"

namespace fb {
namespace {

// Splits an optimizer's `state`. It gives the entry of each parameter, or Ellipsis where there is none, and then the
// entries that belong to no tensor. It calls no tensor's `__hash__`, which is Python.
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
                                const py::tuple& tags, bool has_lazy_floats, bool runs_only_torch) {
  if (!Trace::idle()) {  // Reading the rows looks at the values of counters.
    const py::gil_scoped_release released;
    lock_and_flush_all();
  }
  const events::Stopwatch recording;
  const CollectorPause pause;
  return std::make_shared<Rows>(columns, std::move(groups), tags, has_lazy_floats, runs_only_torch);
}

std::unique_ptr<Recording> record_step(std::shared_ptr<Rows> rows, py::handle step, py::handle roots, py::list copies,
                                       py::list originals, const Recording* audited) {
  const auto body = [&](const py::list& representatives, auto) {
    py::list groups;
    for (const Cohort& cohort : recorder()->record.cohorts)
      groups.append(recorder()->record.rows.group_of(cohort.rows[0]));
    return py::list(step(representatives, groups));
  };
  return Recording::of({body, roots, copies, originals}, std::move(rows), audited ? audited->record() : nullptr);
}

std::unique_ptr<Recording> record_function(std::shared_ptr<Rows> rows, py::handle function, const py::dict& shared) {
  py::list roots = owned(PyDict_Values(shared.ptr()));
  roots.append(function);
  const auto body = [&](const py::list& representatives, c10::function_ref<bool()> is_unchanged) {
    py::list results;
    for (py::handle row : representatives) {
      if (!results.empty() && !is_unchanged()) break;  // The next row might change it back, which would hide it.
      recorder()->running_row = Owner::of(results.size());
      results.append(owned(PyObject_Call(function.ptr(), row.ptr(), shared.ptr())));
    }
    return results;
  };
  return Recording::of({body, roots, py::list(), py::list()}, std::move(rows), nullptr);
}

py::tuple coverage_for_python(const Record& record) {
  const Coverage coverage = coverage_of(record);
  py::dict counts;
  for (const auto& [what, count] : coverage.counts) counts[py::int_(what)] = count;
  return py::make_tuple(coverage.kind, counts, coverage.branches, coverage.paths);
}

std::optional<Word> identify(Recording& recording, py::handle given) {
  const at::Tensor& tensor = THPVariable_Unpack(given.ptr());
  return is_ordinary(tensor) ? std::optional(recording.names.identify(tensor.storage())) : std::nullopt;
}

py::object or_none(const py::object& object) { return object ? object : py::none(); }

Agreement to_agreement(py::handle given) {
  if (given.is_none()) return {};
  return {given.attr("shares").cast<std::vector<int64_t>>(), given.attr("shares_work").cast<bool>(),
          given.attr("keeps_trial").cast<bool>(), given.attr("label").cast<int>()};
}

void bind_records(py::module_& module) {
  py::class_<Paths>(module, "Paths", py::module_local());
  py::class_<Rows, std::shared_ptr<Rows>>(module, "Rows", py::module_local())
      .def(py::init(&read_rows))
      .def("sort",
           [](Rows& rows, int shapes, int groups, bool has_lone_totals, const Paths* paths, const py::list& dicts) {
             rows.sort({Merging(shapes), Merging(groups), has_lone_totals}, paths, dicts);
           })
      .def_readonly("group_kinds", &Rows::group_kinds)
      .def_readonly("merges_shapes", &Rows::merges_shapes)
      .def_readonly("merges_groups", &Rows::merges_groups)
      .def("has_enough_alike", &Rows::has_enough_alike);
  py::class_<CollectivePlan::Waves>(module, "Waves", py::module_local())
      .def_readonly("shares", &CollectivePlan::Waves::shares)
      .def_readonly("are_several", &CollectivePlan::Waves::are_several);
  py::class_<CollectivePlan>(module, "CollectivePlan", py::module_local())
      .def_readonly("digest", &CollectivePlan::digest)
      .def_readonly("waves", &CollectivePlan::waves)
      .def_readonly("shared_digest", &CollectivePlan::shared_digest)
      .def_readonly("shared_waves", &CollectivePlan::shared_waves)
      .def_property_readonly("has_trial", [](const CollectivePlan& plan) { return !plan.tried.empty(); })
      .def_readonly("can_keep_trial", &CollectivePlan::can_keep_trial);
  py::class_<Record>(module, "Record", py::module_local())
      .def("__str__", &to_text)
      .def("verify", &verify)
      .def("fingerprints", &fingerprints_by_class)
      .def("treats_classes_alike", &treats_classes_alike)
      .def("coverage", &coverage_for_python)
      .def("order", &order_of)
      .def("has_room_for_an_audit", &has_room_for_an_audit)
      .def_property_readonly("process_groups",
                             [](const Record& record) {
                               py::list groups;
                               for (const auto& [name, device] : record.process_groups)
                                 groups.append(py::make_tuple(name, to_python(device)));
                               return groups;
                             })
      .def_readonly("collective_plan", &Record::collective_plan);
  py::class_<Recording>(module, "Recording", py::module_local())
      .def_property_readonly("record", &Recording::record)
      // The error leads to frames that hold the recording, and the collector could not see that cycle.
      .def("take_error", [](Recording& x) { return or_none(std::exchange(x.error, {})); })
      .def_property_readonly("reason", [](const Recording& x) { return to_python(x.reason); })
      .def_property_readonly("site", [](const Recording& x) { return to_python(x.site); })
      .def_property_readonly("wanted_attribute", [](const Recording& x) { return or_none(x.wanted_attribute); })
      .def_property_readonly("guessed_wrong", [](const Recording& x) { return x.checker.guessed_wrong; })
      .def_property_readonly("paths",
                             [](const Recording& x) {
                               return x.checker.paths.outcomes.empty() ? py::none() : py::cast(Paths(x.checker.paths));
                             })
      .def_property_readonly("changes_counters", [](const Recording& x) { return x.counters.have_changed(); })
      .def_readonly("changes", &Recording::changes)
      .def_readonly("has_lone_stack", &Recording::has_lone_stack)
      .def_readonly("lacks_room", &Recording::lacks_room)
      .def_readonly("reached_an_original", &Recording::reached_an_original)
      .def("swap_counters", [](Recording& x) { x.counters.swap(); })
      .def("identify", &identify)
      .def_property_readonly(
          "owned_and_shared",
          [](const Recording& x) { return std::pair(x.placement().owned_rows, x.placement().shared_rows); })
      .def("try_shared_work",
           [](Recording& x, py::handle agreement) { return x.try_shared_work(to_agreement(agreement)); })
      .def("commit", [](Recording& x, py::handle finish, py::handle agreement) {
        return x.commit(finish, to_agreement(agreement));
      });
  module.def("record_step", &record_step);
  module.def("record_function", &record_function);
}

// Runs a function for real, under a watcher. It gives why the watcher stopped it, if it did, and the changes to what
// can be reached from `roots`.
py::tuple run_watched(py::handle function, py::handle roots, py::handle on_instance) {
  Watcher watcher({}, [&](PyObject* object) { on_instance(py::handle(object)); });
  const Modes modes;  // Code that is stopped may not get to leave the modes that it has entered.
  try {
    for (py::handle root : roots) watcher.add_root(root.ptr());
    const FrameWatch frames(watcher);
    function();
  } catch (const Refusal& why) {
    watcher.stopped_by = why.reason;
  }
  if (modes.have_changed()) modes.restore();
  return py::make_tuple(to_python(watcher.stopped_by), watcher.changes());
}

// The step of a stock optimizer is trusted, and has no watcher to speak of. An audit compares all changes at its end.
void watch_loop(c10::function_ref<void(Watcher&)> watch) {
  if (!speculation || speculation->reason || recorder()->record.is_audit || recorder()->record.rows.runs_only_torch)
    return;
  Watcher* const watcher = std::exchange(frame_watcher, nullptr);  // It runs Python of its own.
  const auto resume = c10::make_scope_exit([&] { frame_watcher = watcher; });
  try {
    if (!watcher) throw Refusal{};
    watch(*watcher);
  } catch (const Refusal&) {
    speculation->fail(reasons::kTellsGroupsApart);
  }
}

void bind_group_loops(py::module_& module) {
  module.def("begin_group_loop", [](py::handle variables, py::handle groups) {
    watch_loop([&](Watcher& watcher) {
      watcher.begin_loop(variables, groups);
      recorder()->loop_start = recorder()->record.values.size();
    });
  });
  module.def("end_group_turn", [](bool is_last) {
    watch_loop([&](Watcher& watcher) {
      watcher.end_turn();
      if (is_last) recorder()->loop_start = 0;
    });
  });
}

// These serve foreach_backend/frontends/chains.py.
void bind_chains(py::module_& module) {
  module.def("chains", [] { return or_none(speculation ? recorder()->chains : py::object()); });
  module.def("note_process_group", [](const std::string& name, py::handle tensor) {
    recorder()->note_process_group(name, THPVariable_Unpack(tensor.ptr()).device());
  });
  module.def("has_process_group", [](const std::string& name) {
    return std::ranges::count(recorder()->record.process_groups, name, &ProcessGroup::first) > 0;
  });
  module.def("name_contents", [](py::handle given) -> py::object {
    const at::Tensor& tensor = THPVariable_Unpack(given.ptr());
    const Value* const value = is_ordinary(tensor) ? recorder()->find(tensor) : nullptr;
    if (!value || !value->is_symbolic || value->is_ragged || value->owner.is_uniform()) return py::none();
    return py::str(c10::str(recorder()->index_of(*value), ' ', value->writes, ' ', tensor.storage_offset(),
                            tensor.sizes(), tensor.strides(), tensor.scalar_type()));
  });
  module.def("add_to_chain_digest", [](py::handle tensor, const std::string& text) {
    Word& digest = recorder()->record.chain_digests[recorder()->find(THPVariable_Unpack(tensor.ptr()))->owner];
    return digest = mixed(digest + 1, std::hash<std::string>()(text));
  });
  module.def("call_with_optional_collectives", [](py::handle function) {
    const auto restore =
        c10::make_scope_exit([&flag = recorder()->makes_optional_collectives = true] { flag = false; });
    return function();
  });
  module.def("call_unrecorded", [](py::handle function) {
    const NotRecording plain;
    const Suspension suspension;
    return function();
  });
}

void forget_other_threads() {
  CollectorPause::forget_other_threads();
  FrameWatch::forget_other_threads();
  forget_held_signals();
}

struct SignalHold {};

// A context manager that gives a step room for its batches.
struct StepRoom {
  explicit StepRoom(py::handle groups) {
    static PyObject* const kParams = PyUnicode_InternFromString("params");
    for (Py_ssize_t group = 0; PyList_CheckExact(groups.ptr()) && group < PyList_GET_SIZE(groups.ptr()); ++group) {
      PyObject* const settings = PyList_GET_ITEM(groups.ptr(), group);
      PyObject* const listed = PyDict_Check(settings) ? PyDict_GetItem(settings, kParams) : nullptr;
      for (Py_ssize_t at = 0; listed && PyList_CheckExact(listed) && at < PyList_GET_SIZE(listed); ++at)
        bytes += bytes_on_a_rank(PyList_GET_ITEM(listed, at));
    }
  }

  size_t bytes = 0;
  std::unique_ptr<BatchRoom> room;
};

}  // namespace

void bind_speculation(py::module_& module) {
  find_library_types();
  bind_records(module);
  bind_numbers(module);
  bind_group_loops(module);
  bind_chains(module);
  py::class_<StepRoom>(module, "StepRoom", py::module_local())
      .def(py::init<py::handle>())
      .def("__enter__", [](StepRoom& x) { x.room = std::make_unique<BatchRoom>(x.bytes); })
      .def("__exit__", [](StepRoom& x, py::handle, py::handle, py::handle) { x.room.reset(); });
  module.def("run_watched", &run_watched);
  // A KeyboardInterrupt can strike at the start of any Python function, so `with` is given native ones.
  py::class_<SignalHold>(module, "SignalHold", py::module_local())
      .def(py::init<>())
      .def("__enter__", [](py::handle) { hold_signals(); })
      .def("__exit__", [](py::handle, py::handle, py::handle, py::handle) { release_signals(); });
  module.def("prepare_speculation",
             [](py::object facts, py::object dropped, py::object attribute_trap, py::object ranks) {
               ranks_helper = ranks.release();
               fact_finder = facts.release();
               dropped_speculation = dropped.release();
               trap_for_attribute = attribute_trap.release();
             });
  module.def("prepare_dtensors",
             [](py::object type, py::object name_of_field, py::object propagation, py::object masking) {
               sharding_propagation = propagation.release();
               mask_keeping = masking.release();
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
    if (speculation && !speculation->reason) recorder()->wanted_attribute = std::move(name);
  });
  module.def("fail_speculation", [](py::handle why) {
    if (speculation) speculation->fail(to_reason(why));
  });
}

}  // namespace fb
