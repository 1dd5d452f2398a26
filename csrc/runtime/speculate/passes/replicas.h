// Finds the ops of a record that give the same values on all ranks of a process group, and names them in a way that
// does not depend on the rank. So equal names on two ranks mean equal values.
#pragma once

#include "speculate/ir/record.h"

namespace fb {

struct Replica {
  uint64_t groups = 0;  // A bit for each process group whose ranks agree on it, provided that their names agree.
  Word name = 0;
  bool follows_collective = false;
};

// Gives an entry for each instruction, which describes what it writes. It needs the GIL.
std::vector<Replica> find_replicas(const Record& record, c10::ArrayRef<CollectivePlan::Moment> moments);

// For a call that runs at once, on constants. It gives 0 if the call reads a tensor that may differ between ranks.
Word recipe_of(const Record& record, const Operator& op, c10::ArrayRef<c10::IValue> arguments);

}  // namespace fb
