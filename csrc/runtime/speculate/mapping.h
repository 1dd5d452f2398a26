// One speculation of a function on some rows, which is then either dropped or done for all of them.
#pragma once

#include "speculate/bundles.h"
#include "speculate/evaluation.h"
#include "speculate/fingerprint.h"
#include "speculate/stages.h"
#include "watch/watcher.h"

namespace fb {

class Mapping {
 public:
  // Gives a result for each row, unless it stops early. `is_unchanged` says whether Python's state and torch's modes
  // are still as they were.
  using Body = std::function<py::list(const py::list& rows, c10::function_ref<bool()> is_unchanged)>;

  // Given the speculation that it is to check, it is an audit. That shows every row, keeps only the fingerprints of
  // what it records, and cannot be committed.
  Mapping(std::shared_ptr<Rows> rows, const Mapping* audited);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  // Calls `body` with proxy rows, and watches the Python state that can be reached from `roots`. Afterwards
  // `speculation.reason` says why the record is of no use, if so. It must not reach any of the `originals`.
  void record(const Body& body, py::handle roots, py::handle originals);

  // Checks the guards that are left, even if the speculation has failed: it may have done so in a branch that no row
  // takes. Afterwards `evaluator.guessed_wrong` says if it must be repeated.
  void check_guards();

  // Puts the old values back into the optimizer's own counters. A second call brings back the new ones.
  void swap_kept_values();

  // A hash of the order of the rows, as far as the commit counts on that. An audit must give the same.
  Word order();
  bool has_ops_of_everyone() const;

  // Does for every row what was recorded for its cohort, and gives the results. `finish` is given them first, unless it
  // is None. That happens even if the work was interrupted.
  py::list commit(py::handle finish);

  std::shared_ptr<Rows> rows;
  std::vector<Cohort> cohorts;
  SpareTrace trace;
  Speculation speculation;
  Placement placement{speculation, *rows, cohorts};
  Evaluator evaluator{speculation, placement, cohorts};
  std::vector<Outcome> outcomes;               // by cohort
  std::optional<Fingerprinter> fingerprinter;  // for an optimizer
  std::vector<int> rounds;                     // if rows overlap: for each, how many rounds of rows must run before it
  std::optional<Stages> stages;                // if there are collectives
  bool lacks_room = false, reached_an_original = false;

  // What the watcher found. It is gone by now, since it holds all that it has reached.
  py::object changes;  // if there are any: they, and the code that ran
  Word switches = 0;

 private:
  py::list run_body(const Body& body, Watcher& watcher, std::vector<RowProxies>& proxies);
  void add_roots(Watcher& watcher, py::handle roots) const;
  void read_outcomes(const py::list& results, std::vector<RowProxies>& proxies);
  void read_watcher(const Watcher& watcher, py::handle originals);
  void keep(const at::Tensor& tensor);
  void shed_ops();
  bool assume(int owner);
  Number evaluate(const at::Tensor& wanted);
  void check_nothing_is_kept();
  void check_generators_are_kept() const;

  const bool is_audit_, audits_rounds_;
  Totals totals_{speculation, cohorts};
  Bundles bundles_{speculation};
  std::vector<size_t> guard_counts_;  // by cohort
  std::map<Word, Number> values_;     // of everyone's numbers, by name. An audit is given the same.
  Borrowing may_borrow_;
  std::vector<py::object> spares_;
  bool is_spent_ = false;
};

bool has_room_for_an_audit(const Mapping& audited);

// Gives `Mapping::rounds`. Throws a Refusal if what a row's Python does may depend on the other rows.
std::vector<int> find_rounds(const Mapping& mapping, const Watcher& watcher);

}  // namespace fb
