// What the front end asks of a record to decide whether it needs an audit, and to compare it with one.
#pragma once

#include "speculate/ir/record.h"

namespace fb {

// What an audit of one step would vouch for in later ones.
struct Coverage {
  Word kind;                                // A hash of the code that ran, and of the flags that it could read.
  ska::flat_hash_map<Word, size_t> counts;  // For each thing that was done to some rows: to how many.
  std::vector<Word> branches;               // The places where a branch could affect rows other than representatives.
  std::set<Word> paths;  // The ways that the cohorts' guards went, with 0 for a cohort that has none.
};

Coverage coverage_of(const Record& record);

// For each class the distinct exact fingerprints of its cohorts, and last that of the optimizer's counters.
std::vector<std::set<Word>> fingerprints_by_class(const Record& record);

// False if two representatives of one class were treated differently.
bool treats_classes_alike(const Record& record);

// A hash of the order in which the rows have their draws and terms, as a commit would have it. In an audit each row is
// a cohort, so there it is the order that the step really has.
Word order_of(const Record& record);

}  // namespace fb
