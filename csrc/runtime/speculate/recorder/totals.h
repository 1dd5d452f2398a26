// Totals over the rows of an optimizer. Each takes like terms from the representatives, and is widened to all rows.
//
// A running total such as `norm += p.grad.square().sum()` starts as ordinary ops of its first row. Once a second row
// adds to it, it is *open*: each such addition, which is called a step here, is only noted, and no op is recorded. Its
// first use closes it, which records a gather of all terms and one op that adds them up in the order of the plain loop.
#pragma once

#include "speculate/ir/record.h"

namespace fb {

class Recorder;

// All of this needs the trace's lock.
class Totals {
 public:
  explicit Totals(Recorder& recorder) : recorder_(recorder) {}

  // For an op that can form a running total. `as_it_is` records it like any other.
  const Reason* record_step(const Signature& signature, c10::ArrayRef<Argument> args, at::Tensor& result,
                            c10::function_ref<const Reason*()> as_it_is);
  // Gives true if the value was an open total. Closing one adds values and instructions.
  bool close_if_open(int value);
  // Closes the open totals that anything still holds.
  void close_all();
  // The value is no running total any more.
  void forget(size_t value) {
    if (value < running_.size()) running_[value] = {};
  }
  // Lets go of the terms.
  void clear() { steps_.clear(); }

  // Gives the vector of these terms for all rows. Each of the tensors has one element, and belongs to a row.
  at::Tensor gather(c10::ArrayRef<at::Tensor> terms, c10::ScalarType dtype);

 private:
  // A number, or one element of a storage as it was after so many writes.
  struct Operand {
    Number number;
    c10::Storage storage;
    int64_t offset = 0;
    c10::ScalarType dtype = c10::kBool;
    int writes = 0;
  };
  // The first step of a total has no previous one, and its operand is what the total starts from.
  struct Step {
    int previous;
    const char* op;
    c10::ScalarType dtype;
    Operand operand;
    Number alpha;
  };
  struct Running {
    int last_step = kNone;
    bool is_open = false;
  };

  Running running(const Value* value) const;
  void set_running(const c10::Storage& storage, Running running);
  Operand operand_for(const Argument& arg) const;
  at::Tensor tensor_for(const Operand& operand) const;
  int add_step(int previous, const Signature& signature, Operand operand, Number alpha = {});
  int first_step(const Signature& signature, const Argument& total);
  void open_in_place(const at::Tensor& total, int step);

  Recorder& recorder_;
  std::vector<Step> steps_;
  int gathers_ = 0;
  std::vector<Running> running_;  // By value. It reaches only as far as the last value that has been a total.
};

// Records an op of the runtime's own in the speculation, and gives its result. A null signature fails it.
at::Tensor record_own(const Signature* signature, c10::ArrayRef<Argument> args);
at::Tensor record_scalar_copy(const at::Tensor& element, c10::ScalarType dtype);

}  // namespace fb
