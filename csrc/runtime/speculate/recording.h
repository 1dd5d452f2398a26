// Runs the user's code once on proxies, and gives what came of that: a record, or the reason why there is none.
#pragma once

#include "speculate/audit/names.h"
#include "speculate/recorder/counters.h"
#include "speculate/run/commit.h"
#include "speculate/run/guards.h"

namespace fb {

// The user's code, with all that it can reach.
struct Subject {
  // Gives a result for each proxy row, unless it stops early. `is_unchanged` says whether Python's state and torch's
  // modes are still as they were.
  std::function<py::list(const py::list& representatives, c10::function_ref<bool()> is_unchanged)> body;
  py::handle roots;  // The watcher follows names from these objects.
  // For a step: the parts of the optimizer's shadow, and the real parts that they stand for, which it must not reach.
  py::list copies, originals;
};

// The changes to Python's state and to the counters stay made, until the front end undoes them.
class Recording {
 public:
  // With `audited`, it is an audit of that record: every row is its own representative, and only fingerprints are
  // kept. It raises nothing that the user's code has raised.
  static std::unique_ptr<Recording> of(const Subject& subject, std::shared_ptr<Rows> rows, const Record* audited);
  ~Recording();

  // Null if the speculation has failed.
  const Record* record() const { return reason || has_raised ? nullptr : record_.get(); }
  py::list commit(py::handle finish, const Agreement& agreement);
  // See `run_trial`.
  bool try_shared_work(const Agreement& agreement);
  const Placement& placement() const { return placement_; }

 private:
  class Run;

  Recording(std::shared_ptr<Rows> rows, std::unique_ptr<const Record> record)
      : rows_(std::move(rows)), record_(std::move(record)) {}

  const std::shared_ptr<Rows> rows_;
  const std::unique_ptr<const Record> record_;
  Placement placement_{*record_, *rows_};
  std::vector<py::object> spare_proxies_;
  bool is_committed_ = false;

 public:
  Names names{*record_};
  Counters counters;
  GuardChecker checker{placement_};

  const Reason* reason = nullptr;  // Why the speculation has failed, and at which of the user's lines.
  events::Site site;
  py::object error;             // What the user's code has raised, until Python takes it.
  py::object wanted_attribute;  // If it failed for want of a tensor's attribute: its name.
  py::list changes;             // What the watcher has found changed.
  bool has_lone_stack = false, has_raised = false, lacks_room = false, reached_an_original = false;
};

// An audit has proxies for all rows, and this says whether those fit the allowance.
bool has_room_for_an_audit(const Record& audited);

}  // namespace fb
