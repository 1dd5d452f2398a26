// Hashes all that a speculation did to each cohort, in terms that are the same for every row of a class.
#pragma once

#include "speculate/outcome.h"
#include "speculate/provenance.h"

namespace fb {

struct Fingerprint {
  Word whole = 0;  // equal for cohorts that are treated alike
  // Of the set of neighbouring pairs of ops or edits, so that it does not grow with a deque. It leaves out sizes, and
  // of numbers all but whether they are 0 or 1.
  Word coarse_hash = 0;
  Word previous = 0;
  Word of_draws = 0;
  int draws = 0;
};

// Call these in the order in which they stand. Ops may come in several parts.
class Fingerprinter {
 public:
  Fingerprinter(Speculation& speculation, size_t cohorts, bool is_audit)
      : prints(cohorts + 1),
        speculation_(speculation),
        trace_(speculation.trace),
        is_audit_(is_audit),
        counts_(cohorts) {}

  void add_ops();
  void forget_ops() { added_ops_ = 0; }  // the trace has been emptied
  void add_counters();
  void add_outcome(size_t cohort, const Outcome& outcome);

  // For memory that is the same for all rows. Equal in two speculations only if the values are.
  Word identify(const c10::Storage& storage) const {
    const Speculation::Memory* const memory = speculation_.find(storage);
    return memory && memory->symbolic && memory->name ? memory->name : name_of_values(speculation_, storage);
  }

  std::vector<Fingerprint> prints;  // one for each cohort, and a last one for the kept tensors

  bool is_in_row_order = true;  // all ops of one row come before the next row's

 private:
  Word name_of(Speculation::Memory& memory);
  void add_view(int at, Fingerprint& print);
  Word add_op(const Op& op, Fingerprint& print);  // gives the op's coarse hash
  void name_results(const Op& op);
  void add_draw(const Speculation::Draw& draw);
  void add_coarse(Fingerprint& print, Word word);

  Speculation& speculation_;
  const Trace& trace_;
  const bool is_audit_;
  size_t added_ops_ = 0, added_draws_ = 0;
  int last_owner_ = 0;
  ska::flat_hash_set<Word> pairs_;  // that the coarse hashes have
  std::vector<int> counts_;         // of each cohort's new memories so far
  std::vector<Word> constants_;     // by buffer
};

}  // namespace fb
