// Drives one speculation: makes the proxies, calls the user's code under the watcher, and completes the record.
#include "speculate/recording.h"

#include "core/collector.h"
#include "intercept/block.h"
#include "speculate/passes/passes.h"
#include "speculate/recorder/outcome_reader.h"
#include "speculate/recorder/traps.h"
#include "watch/frames.h"
#include "watch/modes.h"
#include "watch/signals.h"

namespace fb {
namespace {

// A row's tensor that the step also reads by another way needs a proxy of its own, as it had in the audited record.
Borrowing borrowing_for(const Record& audited) {
  ska::flat_hash_set<const c10::StorageImpl*> shared;
  for (const SharedUse& read : audited.shared_reads) shared.insert(read.storage.unsafeGetStorageImpl());
  for (const Value& value : audited.values) {
    if (value.origin == Value::kCounter && value.is_used) shared.insert(value.storage.unsafeGetStorageImpl());
  }
  return [shared = std::move(shared), rebinds = audited.rebinds_state](const c10::Storage& storage) {
    return !rebinds && !shared.count(storage.unsafeGetStorageImpl());
  };
}

// A generator that the user's code has made for one row would start afresh for each.
void check_generators(const Record& record) {
  ska::flat_hash_map<const void*, size_t> uses;
  for (const Event& draw : record.events<Draw>()) {
    const c10::IValue& given = record.instructions[draw.subject].as<Draw>()->arguments.back();
    if (given.isGenerator() && ++uses[given.internalToPointer()] == given.use_count())
      throw Refusal{reasons::kMakesGenerator};
  }
}

// Merged groups run as one, so nothing may depend on where one of them ends, or on their order among the others.
void check_merged_groups(const Record& record) {
  if (record.has<Gather, Collective>() || record.has_uniform_ops() || !record.rounds.empty() ||
      sweeps_of(record.events<Draw>()).size() > 1)
    throw Refusal{reasons::kTellsGroupsApart};
  for (const auto [cohort, at] : record.events<Compute>()) {
    const Op& op = record.trace.ops[record.instructions[at].op];
    if (op.listed != kNone && record.group_number_of(op).leader != record.cohorts[cohort].kind->group)
      throw Refusal{reasons::kTellsGroupsApart};
  }
}

// Runs the passes, and refuses a record that a commit could not run as the plain loop would.
void prepare_for_commit(Record& record, const Watcher& watcher, bool compares_identity) {
  check_generators(record);
  record.rounds = find_rounds(record, watcher, compares_identity);
  // These look at all rows before any row has run, but a later round must see what an earlier one has written.
  const auto may_raise = [](const Instruction& x) { return x.as<Solution>() && x.as<Solution>()->may_raise; };
  if (!record.rounds.empty() && (record.has<Guard, Requirement, Collective>() ||
                                 std::ranges::any_of(record.instructions, may_raise) || record.has_uniform_ops()))
    throw Refusal{reasons::kRowsOverlap};
  if (record.rows.merges_groups) check_merged_groups(record);
  // Ranks must agree on their classes, and their shapes may differ.
  if (record.rows.merges_shapes && !record.process_groups.empty()) throw Refusal{reasons::kReadsSize};
  if (!record.process_groups.empty()) record.collective_plan = plan_collectives(record);
}

// Keeps what the work raises as the recording's error. An interruption takes the place of an earlier error.
void catch_error(Recording& recording, c10::function_ref<void()> work) {
  try {
    work();
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    const py::error_already_set raised;
    if (raised.trace()) PyException_SetTraceback(raised.value().ptr(), raised.trace().ptr());
    if (!std::exchange(recording.has_raised, true) || raised.matches(PyExc_KeyboardInterrupt))
      recording.error = raised.value();
  }
}

}  // namespace

class Recording::Run {
 public:
  Run(Recording& recording, Record& record, const Subject& subject, Borrowing may_borrow)
      : recording_(recording), record_(record), subject_(subject), may_borrow_(std::move(may_borrow)) {
    for (size_t at = 0; at < subject.copies.size(); ++at)
      recorder_.copies.emplace_back(subject.copies[at].ptr(), subject.originals[at].ptr());
    watcher_.is_for_stock_code = record.rows.runs_only_torch;
  }

  void run() {
    const auto report = c10::make_scope_exit([&] {
      release_proxies();
      recording_.reason = recorder_.reason;
      recording_.site = recorder_.site;
      recording_.wanted_attribute = recorder_.wanted_attribute;
      recording_.has_lone_stack = recorder_.has_lone_stack;
    });
    try {
      if (record_and_read_outcomes()) check();
    } catch (const Refusal& why) {
      recorder_.reason = why.reason;
    } catch (const Shortage&) {
      recorder_.reason = reasons::kCommitTooLarge;
    }
  }

 private:
  // The results hold proxies, so they must be gone before `check` counts who holds those.
  bool record_and_read_outcomes() {
    add_roots();
    py::list results;
    try {
      results = call_body();
    } catch (...) {
      read_watcher();
      throw;
    }
    read_watcher();
    if (!recorder_.reason && results.size() < record_.cohorts.size()) recorder_.reason = reasons::kChangesState;
    if (!recorder_.reason) read_outcomes(results);
    return !recorder_.reason;
  }

  void add_roots() {
    for (py::handle root : subject_.roots) watcher_.add_root(root.ptr());
    for (PyObject* root : record_.rows.atoms.shared) watcher_.add_root(root);
    using Modes = at::impl::PythonTorchFunctionTLS;
    for (int64_t at = 0; at < Modes::stack_len(); ++at)
      watcher_.add_root(Modes::get_stack_at(at)->ptr(getPyInterpreter()));
  }

  // The watcher calls this for each object that the code can reach. `isinstance` would ask a trap for its `__class__`.
  void adopt_if_counter(PyObject* object) {
    if (!record_.rows.of_optimizer || !PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass)))
      return;
    const at::Tensor& tensor = THPVariable_Unpack(object);
    if (is_ordinary(tensor) && tensor.is_cpu() && tensor.storage().nbytes() <= policy::kMaxCounterBytes &&
        !recorder_.find(tensor))
      recorder_.add({.storage = tensor.storage(), .origin = Value::kCounter, .has_contents = true});
  }

  bool has_changed_precision() const {
    return recorder_.outer_precision && recorder_.outer_precision != current_precision();
  }

  py::list call_body() {
    py::list representatives;
    proxies_.reserve(record_.cohorts.size());
    while (proxies_.size() < record_.cohorts.size())
      representatives.append(proxies_.emplace_back(recorder_, proxies_.size(), may_borrow_).arguments());
    const FrameWatch frames(watcher_);
    const at::DisableRecordFunctionGuard unprofiled;  // A profiler would ask each proxy for its address.
    open_block(this, /*record=*/true);
    std::optional<Modes> modes;
    if (!watcher_.is_empty()) modes.emplace();  // Otherwise the body is a method of tensors, which changes no mode.
    speculation = &recorder_;
    arm_traps();
    if (holds_signals) is_interruptible = true;
    const auto close = c10::make_scope_exit([&] {
      if (holds_signals) is_interruptible = false;
      recorder_.stop_unwinding();
      recorder_.chains = {};
      disarm_traps();
      const bool changes_modes = modes && modes->have_changed(), changes_precision = has_changed_precision();
      if (changes_modes) modes->restore();
      if (changes_precision) set_precision(*recorder_.outer_precision);
      if ((changes_modes || changes_precision) && !recorder_.reason) recorder_.reason = reasons::kChangesMode;
      close_block(this);
      speculation = nullptr;
    });
    py::list results = subject_.body(representatives, [&] {
      frame_watcher = nullptr;  // Comparing the snapshot may run Python, to hash the keys of a dict.
      const auto resume = c10::make_scope_exit([&] { frame_watcher = &watcher_; });
      return !has_changed_precision() && (!modes || !(modes->have_changed() || watcher_.has_changes()));
    });
    if (recorder_.takes_totals() && !recorder_.reason) {
      const TraceLock lock;
      recorder_.totals.close_all();
    }
    return results;
  }

  void read_watcher() {
    recording_.changes = watcher_.changes();
    record_.switches = watcher_.switches;
    for (py::handle original : subject_.originals)
      recording_.reached_an_original |= watcher_.has_reached(original.ptr());
  }

  void read_outcomes(const py::list& results) {
    const auto read = [&](size_t cohort) {
      return read_outcome(recorder_, proxies_[cohort], recording_.rows_->atoms, PyList_GET_ITEM(results.ptr(), cohort));
    };
    // A draw that is only stored, and that no op uses, learns its row from this first reading.
    for (size_t cohort = 0; cohort < proxies_.size() && !recorder_.knows_all_owners(); ++cohort) read(cohort);
    if (!recorder_.knows_all_owners()) throw Refusal{reasons::kDrawsForNoRow};
    recorder_.finish_ops();
    const bool is_audited = record_.rows.is_audited();
    if (is_audited) recorder_.fingerprinter.add_counters();
    if (!record_.is_audit) record_.outcomes.reserve(proxies_.size());
    for (size_t cohort = 0; cohort < proxies_.size(); ++cohort) {
      Outcome outcome = read(cohort);
      if (is_audited) recorder_.fingerprinter.add_outcome(cohort, outcome);
      if (!record_.is_audit) record_.outcomes.push_back(std::move(outcome));
    }
    if (is_audited) record_.fingerprints = recorder_.fingerprinter.finish();
  }

  // False if the user's code has kept one.
  bool release_proxies() {
    std::vector<py::object>* const spares = record_.is_audit ? nullptr : &recording_.spare_proxies_;
    return std::ranges::count_if(proxies_, [&](RowProxies& row) { return !row.release(spares); }) == 0;
  }

  void check() {
    recorder_.totals.clear();
    recorder_.stacks.clear();
    if (recorder_.has_group_numbers() && (watcher_.asks_type || watcher_.compares || watcher_.sums))
      throw Refusal{reasons::kNeedsRealNumber};
    if (recorder_.number_mark && watcher_.asks_type) throw Refusal{reasons::kAsksType};
    if (!release_proxies() && record_.rows.of_optimizer) throw Refusal{reasons::kKeepsParameter};
    check_nothing_has_escaped();
    if (record_.is_audit) return;
    if (!record_.rows.of_optimizer && !record_.trace.calls.empty()) record_.written_bytes = written_bytes(record_);
    const BatchRoom room(record_.written_bytes);
    prepare_for_commit(record_, watcher_, watcher_.compares || recorder_.hashes_proxies);
    recording_.lacks_room =
        !memory_suffices(record_) || (record_.collective_plan && !record_.collective_plan->has_room);
    if (recording_.lacks_room) throw Refusal{reasons::kCommitTooLarge};
  }

  // A tensor that outlives the speculation outside its row must be one that all rows would agree on.
  void check_nothing_has_escaped() const {
    if (recorder_.number_mark && recorder_.number_mark.ref_count() > 1) throw Refusal{reasons::kKeepsNumber};
    std::vector<size_t> spares(record_.values.size());
    for (const py::object& spare : recording_.spare_proxies_)
      ++spares[record_.find(THPVariable_Unpack(spare.ptr()).storage())];
    for (size_t at = 0; at < spares.size(); ++at) {
      const Value& value = record_.values[at];
      const bool differs_by_row = (value.owner.is_cohort() && !value.is_borrowed) || value.origin == Value::kStack ||
                                  (value.is_changed && !record_.rows.of_optimizer);
      if (differs_by_row && record_.other_holders(value) > spares[at]) throw Refusal{reasons::kKeepsTensor};
    }
  }

  Recording& recording_;
  Record& record_;
  const Subject& subject_;
  const Borrowing may_borrow_;
  const events::Stopwatch stopwatch_;
  const CollectorPause pause_;  // A finalizer that ran now would be recorded as if it were part of the step.
  Recorder recorder_{record_, recording_.names, recording_.counters, recording_.checker};
  Watcher watcher_{record_.rows.group_sizes, [this](PyObject* object) { adopt_if_counter(object); }};
  std::vector<RowProxies> proxies_;
};

std::unique_ptr<Recording> Recording::of(const Subject& subject, std::shared_ptr<Rows> rows, const Record* audited) {
  Record* const record = new Record(*rows, /*is_audit=*/audited);
  std::unique_ptr<Recording> made(new Recording(rows, std::unique_ptr<const Record>(record)));
  if ((made->reason = rows->refusal)) return made;
  record->cohorts = audited ? rows->a_cohort_per_row() : rows->few_cohorts();
  if (audited) {
    record->known_totals = audited->known_totals;
    record->rounds = audited->rounds;
  }
  catch_error(*made, [&] { Run(*made, *record, subject, audited ? borrowing_for(*audited) : nullptr).run(); });
  // The guards are checked even after a failure, which may have happened in a branch that no row really takes.
  const bool is_interrupted = made->error && PyErr_GivenExceptionMatches(made->error.ptr(), PyExc_KeyboardInterrupt);
  if (audited || is_interrupted || (!made->record() && !record->has<Guard>())) return made;
  catch_error(*made, [&] {
    try {
      const BatchRoom room(record->written_bytes);
      made->checker.check();
      if (made->record()) made->checker.solve();
    } catch (const Refusal& why) {
      if (!made->reason) made->reason = why.reason;
      made->lacks_room |= made->reason == reasons::kCommitTooLarge;
    }
  });
  return made;
}

py::list Recording::commit(py::handle finish, const Agreement& agreement) {
  TORCH_INTERNAL_ASSERT(record() && !record_->is_audit && !is_committed_);
  is_committed_ = true;
  const BatchRoom room(record_->written_bytes);
  return fb::commit(placement_, finish, agreement);
}

bool Recording::try_shared_work(const Agreement& agreement) {
  const BatchRoom room(record_->written_bytes);
  return run_trial(placement_, agreement);
}

Recording::~Recording() {
  // The proxies of a dropped speculation may have joined an autograd graph, so they are not used again.
  if (is_committed_) {
    keep_spares(std::move(spare_proxies_));
    return;
  }
  spare_proxies_.clear();
  for (const Value& value : record_->values) {
    if (!value.storage || value.has_contents || value.is_borrowed || !record_->other_holders(value)) continue;
    hide_memory(
        value.storage,
        "This tensor has no value: it was made for foreach_map or independent=True in a recording that was dropped, "
        "and kept where that could not be undone. Return it, or keep it in the parameter's state.");
  }
}

bool has_room_for_an_audit(const Record& audited) {
  // These were measured, with the allocator's overhead. Even the smallest allowance has room for a usual model.
  constexpr size_t kRowBytes = 750, kProxyBytes = 620, kOtherNodeBytes = 160;
  const Borrowing may_borrow = borrowing_for(audited);
  size_t bytes = 0;
  for (const RowClass& kind : audited.rows.classes) {
    for (int row : kind.rows) {
      const Node* const nodes = audited.rows.nodes(row);
      bytes += kRowBytes;
      for (size_t node = 0; node < kind.nodes.size(); ++node) {
        const bool is_made =
            kind.nodes[node].is_tensor() && !(can_be_borrowed(kind, nodes, node) && may_borrow(nodes[node].storage));
        bytes += is_made ? kProxyBytes : kOtherNodeBytes;
      }
    }
  }
  return bytes <= std::max<size_t>(allowance, policy::kMinAuditBytes);
}

}  // namespace fb
