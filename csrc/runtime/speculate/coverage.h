// What an audit of one step would vouch for in later ones.
#pragma once

#include "speculate/mapping.h"

namespace fb {

struct Coverage {
  Word kind;                                // the code that ran, and its switches
  ska::flat_hash_map<Word, size_t> counts;  // of the rows, for each thing that was done to some
  std::vector<Word> branches;               // the places where a branch could affect rows that were not shown
};

Coverage coverage_of(Mapping& mapping);

}  // namespace fb
