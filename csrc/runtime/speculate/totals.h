// Totals over the rows of an optimizer: each takes like terms from the rows shown, and is widened to all rows.
//
// A running total starts as ordinary ops of its first row. Once a second row adds to it, it is *open*: its steps are
// only noted. Its first use closes it, which records a gather of all terms and one op that adds them up in order.
#pragma once

#include "speculate/rows.h"
#include "speculate/speculation.h"

namespace fb {

// All of this needs the trace's lock.
class Totals {
 public:
  Totals(Speculation& speculation, const std::vector<Cohort>& cohorts) : speculation_(speculation), cohorts_(cohorts) {}

  // For an op that can form a running total. `as_it_is` records it like any other.
  const Reason* record_step(const Signature& signature, c10::ArrayRef<Argument> args, at::Tensor& result,
                            c10::function_ref<const Reason*()> as_it_is);
  void close(Speculation::Memory& open);
  void close_all();  // that anything still holds

  // Each of the tensors has one element, and belongs to a row.
  at::Tensor gather(c10::ArrayRef<at::Tensor> terms, c10::ScalarType dtype);

  void clear() { steps_.clear(); }

 private:
  // A number, or one element as it was after so many writes.
  struct Operand {
    Number number;
    c10::Storage storage;
    int64_t offset = 0;
    c10::ScalarType dtype = c10::kBool;
    int writes = 0;
  };
  // The first step of a total has no previous one, and its operand is the start.
  struct Step {
    int previous;
    const char* op;
    c10::ScalarType dtype;
    Operand operand;
    Number alpha;
  };

  int owner_of(const Argument& arg) const;
  Operand operand_for(const Argument& arg) const;
  at::Tensor tensor_for(const Operand& operand) const;
  int add_step(int previous, const Signature& signature, Operand operand, Number alpha = {});
  int first_step(const Signature& signature, const Argument& total);
  void open_in_place(const at::Tensor& total, int steps);

  Speculation& speculation_;
  const std::vector<Cohort>& cohorts_;
  std::vector<Step> steps_;
};

// Records an op of the runtime's own in the speculation, and gives its result. A null signature fails it.
at::Tensor record_own(const Signature* signature, c10::ArrayRef<Argument> args);
at::Tensor record_scalar_copy(const at::Tensor& element, c10::ScalarType dtype);

}  // namespace fb
