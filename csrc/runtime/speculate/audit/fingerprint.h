// Works out the fingerprints of a record. An audit passes if those of every row equal those of its representative.
#pragma once

#include "speculate/audit/names.h"

namespace fb {

// It follows the record as that grows, since an audit drops its older ops.
class Fingerprinter {
 public:
  Fingerprinter(const Record& record, Names& names) : record_(record), names_(names) {
    if (record.rows.is_audited()) pairs_.reserve(16 * record.rows.classes.size());
  }

  // Adds the instructions that are new since the last call. None of them may have an undecided owner.
  void add_instructions();
  // Call this when instructions have been erased, all of which it had added.
  void skip_to_end() { added_ = record_.instructions.size(); }

  // These three come last, in this order.
  void add_counters();
  void add_outcome(size_t cohort, const Outcome& outcome);
  std::vector<Fingerprint> finish() const { return {hashes_.begin(), hashes_.end()}; }

 private:
  struct Hashes : Fingerprint {
    Word previous = 0;  // The coarse hash of the latest op or edit.
    Word of_draws = 0;
    int draws = 0, new_values = 0;
  };

  Hashes& hashes_of(Owner owner) { return hashes_[owner.slot(record_.cohorts.size())]; }
  Word name_of(int value);
  Word add_op(const Op& op, Word& exact);  // Gives the op's coarse hash.
  void name_results(const Instruction& instruction);
  void add_draw(const Draw& draw, Hashes& hashes);
  void add_coarse(Hashes& hashes, Word word);

  const Record& record_;
  Names& names_;
  std::vector<Hashes> hashes_{record_.cohorts.size() + 1};
  size_t added_ = 0;
  Word uniform_collectives_ = 0;
  ska::flat_hash_set<Word> pairs_;  // Those that the coarse hashes have already.
  std::vector<Word> constants_;     // The names of the buffers that are not symbolic.
};

}  // namespace fb
