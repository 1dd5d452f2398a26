#include "map/mapping.h"

#include <c10/util/ScopeExit.h>

#include "core/collector.h"
#include "core/tensors.h"
#include "eager/block.h"
#include "map/tripwires.h"

namespace fb {
namespace {

constexpr size_t kMostKeptBytes = 1024;

// A trace keeps its forms and its capacity, which makes the next trial cheaper. Guarded by the GIL.
std::vector<std::unique_ptr<Trace>>& spare_traces = *new std::vector<std::unique_ptr<Trace>>;

std::unique_ptr<Trace> take_trace() {
  if (spare_traces.empty()) return std::make_unique<Trace>(/*for_trials=*/true);
  std::unique_ptr<Trace> trace = std::move(spare_traces.back());
  spare_traces.pop_back();
  trace->forms.trim();
  return trace;
}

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

py::object failure_of(const Mapping& mapping) {
  const Trial& trial = mapping.trial;
  if (trial.reason.empty()) return py::none();
  return py::make_tuple(trial.reason, to_python(trial.site));
}

// The fingerprint of each class and of the kept tensors, or None if two of its rows differ. Then the distinct outlines.
py::tuple compare_shares(Mapping& mapping) {
  std::vector<std::optional<Word>> by_class(mapping.rows->classes.size());
  std::set<Word> outlines;
  bool alike = true;
  const std::vector<Fingerprint> found = fingerprints(mapping);
  for (size_t share = 0; share < mapping.shares.size(); ++share) {
    std::optional<Word>& known = by_class[mapping.rows->class_of(mapping.shares[share].rows[0])];
    alike &= known.value_or(found[share].whole) == found[share].whole;
    known = found[share].whole;
    outlines.insert(found[share].outline);
  }
  by_class.push_back(found.back().whole);
  outlines.insert(found.back().outline);
  return py::make_tuple(alike ? py::cast(by_class) : py::none(), outlines);
}

}  // namespace

Mapping::Mapping(std::shared_ptr<Rows> given, bool every_row)
    : rows(std::move(given)), trace(take_trace()), trial(*trace) {
  trial.reason = rows->refusal;
  if (trial.reason.empty()) shares = every_row ? rows->a_share_per_row() : rows->few_shares();
}

Mapping::~Mapping() {
  trace->drop();
  // One that a failed trial has seen may have joined an autograd graph.
  if (is_spent_) keep_spares(std::move(spares_));
  spare_traces.push_back(std::move(trace));
  for (const Trial::Memory& memory : trial.memories) {
    if (memory.has_value || memory.storage.use_count() <= 1u + memory.spares) continue;
    hide_memory(
        memory.storage,
        "This tensor has no value: it was made for foreach_map or independent=True in a recording that was dropped, "
        "and kept where that could not be undone. Return it, or keep it in its row.");
  }
}

py::list Mapping::run_body(const py::object& body, std::vector<StandIns>& stand_ins) {
  py::list shown;
  stand_ins.reserve(shares.size());
  for (const Share& share : shares)
    shown.append(stand_ins.emplace_back(trial, *rows, share, stand_ins.size()).arguments());
  open_block(this, /*record=*/true);
  fb::trial = &trial;
  arm_tripwires();
  const auto close = c10::make_scope_exit([&] {
    disarm_tripwires();
    close_block(this);
    fb::trial = nullptr;
  });
  return body(shown);
}

void Mapping::record(const py::object& body) {
  if (!trial.reason.empty()) return;
  const events::Stopwatch recording;
  // A finalizer would take the trial's tensors and rules for its own.
  const CollectorPause pause;
  for (py::handle object : rows->of_optimizer ? rows->reachable : py::list()) {
    if (!THPVariable_CheckExact(object.ptr())) continue;
    const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
    if (is_ordinary(tensor) && tensor.is_cpu() && tensor.storage().nbytes() <= kMostKeptBytes) {
      trial.add({tensor.storage(), Trial::Memory::kKept});
    }
  }
  std::vector<StandIns> stand_ins;
  const auto release = [&] {
    return std::ranges::count_if(stand_ins, [&](StandIns& row) { return !row.release(spares_); }) == 0;
  };
  const auto tidy = c10::make_scope_exit(release);
  try {
    {
      const py::list results = run_body(body, stand_ins);
      if (!trial.reason.empty()) return;
      TORCH_INTERNAL_ASSERT(results.size() == shares.size());
      for (size_t share = 0; share < shares.size(); ++share) {
        outcomes.push_back(
            read_outcome(trial, stand_ins[share], share, rows->atoms, PyList_GET_ITEM(results.ptr(), share)));
      }
    }
    kept_stand_ins = !release();
    if (kept_stand_ins && rows->of_optimizer) throw Refusal{"it keeps a parameter or its state in another place"};
    check_nothing_is_kept();
    check_rows_are_apart(*this);
    lacks_room = !memory_suffices(*this);
    if (lacks_room) throw Refusal{"it makes or replaces more tensors at once than the memory allowance has room for"};
  } catch (const Refusal& why) {
    trial.reason = why.reason;
  }
}

void Mapping::drop() {
  for (Trial::Memory& memory : trial.memories) {
    if (const c10::Storage original = std::move(memory.original)) {
      std::memcpy(memory.storage.mutable_data(), original.data(), std::min(original.nbytes(), memory.storage.nbytes()));
    }
  }
}

// A tensor that outlives the trial must be one that all rows would agree on.
void Mapping::check_nothing_is_kept() {
  for (const py::object& spare : spares_) ++trial.find(THPVariable_Unpack(spare.ptr()))->spares;
  for (const Trial::Memory& memory : trial.memories) {
    const bool per_row = memory.owner != kNone || (memory.changed && !rows->of_optimizer);
    const size_t own = 1 + (trace->find_buffer(memory.storage) != kNone);
    if (per_row && memory.storage.use_count() > own + memory.spares)
      throw Refusal{"it keeps a tensor of one row outside that row"};
  }
}

void bind_map(py::module_& module) {
  find_library_types();
  bind_snapshot(module);
  py::class_<Rows, std::shared_ptr<Rows>>(module, "Rows", py::module_local())
      .def(py::init([](const py::list& columns, std::optional<std::vector<size_t>> groups, const py::list& reachable,
                       bool compares) {
        if (!Trace::idle()) {  // counters are read here
          const py::gil_scoped_release released;
          settle_everything();
        }
        const events::Stopwatch recording;
        const CollectorPause pause;
        return std::make_shared<Rows>(columns, std::move(groups), reachable, compares);
      }));
  py::class_<Mapping>(module, "Mapping", py::module_local())
      .def(py::init<std::shared_ptr<Rows>, bool>())
      .def("record", &Mapping::record)
      .def("drop", &Mapping::drop)
      .def("size", [](const Mapping& mapping) { return mapping.shares.size(); })
      .def_readonly("lacks_room", &Mapping::lacks_room)
      .def_readonly("kept_stand_ins", &Mapping::kept_stand_ins)
      .def("sizes",
           [](const Mapping& mapping) {
             Word hash = 0;
             for (const Share& share : mapping.shares) hash = mixed(hash, share.rows.size());
             return hash;
           })
      .def("commit", &Mapping::commit)
      .def("failure", &failure_of)
      .def("compare_shares", &compare_shares)
      .def("groups", [](const Mapping& mapping) {
        py::list groups;
        for (const Share& share : mapping.shares) groups.append(share.kind->group);
        return groups;
      });
  module.def("read_table", &read_table);
  module.def("address", [](py::handle object) { return word_of(object.ptr()); });
  module.def("in_trial", [] { return trial != nullptr; });
  module.def("fail_trial", [](const std::string& why) {
    if (trial) trial->fail(why);
  });
  module.def("set_attribute_trap", [](py::object make) { trap_for_attribute = make.release(); });
  module.def("add_tripwire", &add_tripwire);
  module.def("add_property_tripwire", &add_property_tripwire);
}

}  // namespace fb
