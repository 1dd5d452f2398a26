// The values and the instructions that a record is made of.
#pragma once

#include "speculate/rows/order.h"
#include "trace/speculation.h"

namespace fb {

// Says for which rows a value exists, or an instruction runs. Cohorts sort in their order, and before `uniform`.
class Owner {
 public:
  // A value without an owner is a constant: it is the same for all rows, and is known while the step is recorded.
  Owner() = default;
  // Each row of the cohort has a value of its own.
  static Owner of(int cohort) { return Owner(cohort); }
  // The value is the same for all rows, but is not known yet, since it follows from a total.
  static Owner uniform() { return Owner(INT_MAX); }
  // `torch.randn(shape)` names no row, so its cohort is open until it meets one. No finished record has such an owner.
  static Owner undecided(int number) { return Owner(kNone - 1 - number); }

  bool is_none() const { return code_ == kNone; }
  bool is_cohort() const { return code_ > kNone && !is_uniform(); }
  bool is_uniform() const { return code_ == INT_MAX; }
  bool is_undecided() const { return code_ < kNone; }

  int cohort() const { return code_; }
  int undecided_number() const { return kNone - 1 - code_; }
  // An index into a table that has an entry for each cohort, and a last one for what is uniform.
  size_t slot(size_t cohorts) const { return std::min<size_t>(code_, cohorts); }

  auto operator<=>(const Owner&) const = default;

 private:
  explicit Owner(int code) : code_(code) {}

  int code_ = kNone;
};

// A storage that belongs to the speculation. Any other storage was there before it, and may only be read.
struct Value {
  enum Origin {
    kRow,      // It stands for a tensor that each row brings along.
    kMade,     // The step has made it.
    kCounter,  // It is a small tensor of the optimizer's own. A drop puts back what it held.
    kNumber,   // It stands for a Python float that each row brings along.
    kStack,    // It stands for a stack of one element from each row, and no op uses it. See recorder/stacks.h.
  };

  c10::Storage storage;
  Origin origin;
  Owner owner;
  bool is_symbolic = false;   // What it holds is not known, so ops on it are recorded. Ops on the rest run at once.
  bool has_contents = false;  // The storage holds what every row's would hold before the recorded ops.
  int node = kNone;           // The first of the row's nodes that lies on it, or the number of a stack.
  int64_t lead = 0;           // How many bytes lie before that node.
  int writes = 0;             // How often it has been written in place, by recorded ops or at once.
  bool is_used = false;       // Some op has read or written it.
  bool is_changed = false;    // An op that ran at once has written it.
  bool is_given = false;      // A tensor on it outlives the step, as a result or in a row's state.
  int64_t index_bound = 0;    // If it is an order that a sort has given: each element lies below this.
  Word recipe = 0;            // For a constant on a device: a name of its contents that all ranks would give, or 0.
  bool is_ragged = false;     // Its size, and those of the tensors on it, are stand-ins. See rows/sizes.h.
  bool is_borrowed = false;   // In an audit: it is the storage of a real tensor that serves as its own proxy.
};

// A Python number that differs among merged groups, such as their rate. An op that takes one has the position of that
// operand in `Op::listed`, and the index of this in place of the number.
struct GroupNumber {
  int leader;                   // The first of those groups.
  std::vector<Number> numbers;  // One for each of them.
  Number least, most;           // Of the finite ones.
  Word name;                    // A hash of all.
};

// An op of the trace that each rank runs by itself.
struct Compute {
  bool may_repeat =
      false;  // How many such ops there are depends on the representatives, so an audit compares only results.
};

// An op of the trace that communicates.
struct Collective {
  int group;         // An index into the record's process groups.
  bool is_optional;  // It serves DTensor's own share of a chain of products, and need not run if that is of no use.
};

// Lays out one vector with an element for each term of each row, in the order of the plain loop. A total is an op that
// reduces such a vector. Each term is a value of one element, which is computed straight into its place.
struct Gather {
  std::vector<Event> terms;
  int result;
};

// Python has branched on this bool of a row's, and was told that it holds `assumed`.
struct Guard {
  int value;
  bool assumed;
};

// Python or PyTorch would have raised unless this lazy number lies in the range.
struct Requirement {
  int value;
  c10::ScalarType dtype;
  Range range;
};

// The results of a factorisation or a solve. If a dry run computes one of them, it keeps all for the commit.
struct Solution {
  std::vector<int> values;
  bool may_raise;  // Then a dry run must compute them, so that nothing has been written if it does.
};

struct Instruction {
  Owner owner;
  int op;  // The index of a Compute or a Collective in the trace, which holds its operands. Otherwise kNone.
  std::variant<Compute, Collective, Draw, Gather, Guard, Requirement, Solution> what;

  // Gives null for an instruction of another kind.
  template <class Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&what);
  }
};

}  // namespace fb
