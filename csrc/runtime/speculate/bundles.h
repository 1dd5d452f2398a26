// A stack of one element from each row. The step sees one element for each row that is shown, so it can take the stack
// apart again. Elementwise ops on it are done for each row, and any other op gets the stack of all rows.
#pragma once

#include "intercept/call.h"
#include "speculate/totals.h"

namespace fb {

// None of this may be called with the trace's lock.
class Bundles {
 public:
  explicit Bundles(Speculation& speculation) : speculation_(speculation) {}

  // True if no tensor is a bundle any more, so that calls may take the fast paths again.
  bool empty() {
    while (!held_.empty() && held_.back().use_count() <= 1) held_.pop_back();
    return held_.empty();
  }
  void clear() { bundles_.clear(), held_.clear(); }

  // True if it has ended the call. Otherwise the call has no bundle left among its arguments, unless it is a view.
  bool run(const Operator& op, BoxedCall& call);
  // Moves a view of one element to that row's own memory. False for any other view of a bundle.
  bool settle(const at::Tensor& tensor) const;

 private:
  struct Bundle {
    std::vector<at::Tensor> elements;
    at::Tensor gathered;
    int gathered_writes = 0;  // of the elements and the vector together, when that was made
  };

  bool stack(const Operator& op, BoxedCall& call);
  int find_whole(const c10::IValue& value) const;
  void run_for_each_row(const Operator& op, BoxedCall& call, const at::Tensor& model);
  at::Tensor add(std::vector<at::Tensor> elements, int64_t rank);
  at::Tensor gather(const at::Tensor& whole);

  Speculation& speculation_;
  std::vector<Bundle> bundles_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> held_;  // the speculation itself holds each once
};

}  // namespace fb
