// Hashes all that a speculation did to each cohort, in terms that are the same for every row of a class.
#pragma once

#include "speculate/outcome.h"
#include "speculate/provenance.h"

namespace fb {

struct Fingerprint {
  Word whole = 0;        // equal for cohorts that are treated alike
  Word coarse_hash = 0;  // without sizes, and of numbers only whether they are 0 or 1
};

// Call these in the order in which they stand. Ops may come in several parts, with the trace emptied in between.
class Fingerprinter {
 public:
  Fingerprinter(Speculation& speculation, size_t cohorts)
      : prints(cohorts + 1), speculation_(speculation), trace_(speculation.trace), counts_(cohorts) {}

  void add_ops();
  void add_counters();
  void add_outcome(size_t cohort, const Outcome& outcome);

  // For memory that is the same for all rows. Equal in two speculations only if the values are.
  Word identify(const c10::Storage& storage) const { return name_of_values(speculation_, storage); }

  std::vector<Fingerprint> prints;  // one for each cohort, and a last one for the kept tensors

 private:
  Word name_of(Speculation::Memory& memory);
  void add_view(int at, Fingerprint& print);
  void add_op(const Op& op, Fingerprint& print);

  Speculation& speculation_;
  const Trace& trace_;
  std::vector<int> counts_;      // of each cohort's new memories so far
  std::vector<Word> constants_;  // by buffer
};

}  // namespace fb
