// A step may stack one element from each row, as `torch.stack([p.grad.norm() for p in params])` does.
//
// The step is given a tensor with an element for each representative, so that it can take the stack apart again. An
// elementwise op on that tensor is recorded for each row, and any other op is given the gathered vector of all rows.
#pragma once

#include "speculate/ir/record.h"

namespace fb {

class Recorder;

// None of this may be called with the trace's lock.
class Stacks {
 public:
  explicit Stacks(Recorder& recorder) : recorder_(recorder) {}

  // True if no tensor is a stack any more, so that calls may take the fast paths again.
  bool empty() {
    while (!held_.empty() && held_.back().use_count() <= 1) held_.pop_back();
    return held_.empty();
  }
  void clear() {
    stacks_.clear();
    held_.clear();
  }

  // True if it has ended the call. Otherwise the call has no stack left among its arguments, unless it is a view.
  bool run(const Operator& op, BoxedCall& call);
  // If the tensor is a view of one element of a stack, this makes it a view of that row's own value. It gives false
  // for any other view of a stack.
  bool settle(const at::Tensor& tensor) const;

 private:
  struct Stack {
    std::vector<at::Tensor> elements;
    at::Tensor gathered;
    int gathered_writes = 0;  // How often the elements and the vector had been written when that was gathered.
  };

  bool begin(const Operator& op, BoxedCall& call);
  int find_whole(const c10::IValue& argument) const;  // Gives the number of the stack that it is all of, or kNone.
  void run_for_each_row(const Operator& op, BoxedCall& call, const at::Tensor& model);
  at::Tensor add(std::vector<at::Tensor> elements, int64_t rank);
  at::Tensor gather(const at::Tensor& whole);

  Recorder& recorder_;
  std::vector<Stack> stacks_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>>
      held_;  // The stacks' storages, each of which the record holds once.
};

}  // namespace fb
