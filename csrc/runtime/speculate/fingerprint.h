// Hashes all that a trial did to each share, in terms that are the same for every row of a class.
#pragma once

#include "speculate/outcome.h"
#include "speculate/provenance.h"

namespace fb {

struct Fingerprint {
  Word whole = 0;    // equal for shares that are treated alike
  Word outline = 0;  // without sizes, and of numbers only whether they are 0 or 1
};

// Call these in the order in which they stand. Ops may come in several parts, with the trace emptied in between.
class Fingerprinter {
 public:
  Fingerprinter(Trial& trial, size_t shares)
      : prints(shares + 1), trial_(trial), trace_(trial.trace), counts_(shares) {}

  void add_ops();
  void add_counters();
  void add_outcome(size_t share, const Outcome& outcome);

  // For memory that is the same for all rows. Equal in two trials only if the values are.
  Word identify(const c10::Storage& storage) const { return name_of_values(trial_, storage); }

  std::vector<Fingerprint> prints;  // one for each share, and a last one for the kept tensors

 private:
  Word name_of(Trial::Memory& memory);
  void add_place(int at, Fingerprint& print);
  void add_op(const Op& op, Fingerprint& print);

  Trial& trial_;
  const Trace& trace_;
  std::vector<int> counts_;      // of each share's new memories so far
  std::vector<Word> constants_;  // by buffer
};

}  // namespace fb
