// The proxies of a ragged class have stand-in sizes, which nothing but the recorder may learn. So their `TensorImpl`
// takes over the functions that give sizes. Whoever calls one, from Python or from C++, fails the speculation, and it
// is tried again with a class for each shape.
#pragma once

#include "ops/call.h"

namespace fb {

class ProxyImpl final : public c10::TensorImpl {
 public:
  using TensorImpl::TensorImpl;

  // Only for a tensor that has this class.
  static void set_ragged(const at::Tensor& tensor, bool is_ragged) {
    tensor.unsafeGetTensorImpl()->set_custom_sizes_strides(is_ragged ? SizesStridesPolicy::CustomSizes
                                                                     : SizesStridesPolicy::Default);
  }
  // Gives a tensor that is like this one in all but its autograd facts, and that guards its sizes.
  static at::Tensor ragged_copy(const c10::TensorImpl& model, const c10::VariableVersion& version,
                                bool may_change = true);

  // These two serve `detach` and `.data`.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(version, may_change);
  }

 private:
  template <class Answer>
  static Answer guarded(Answer answer);

  IntArrayRef sizes_custom() const override;
  IntArrayRef strides_custom() const override;
  int64_t dim_custom() const override;
  int64_t numel_custom() const override;
  c10::SymIntArrayRef sym_sizes_custom() const override;
  c10::SymIntArrayRef sym_strides_custom() const override;
  c10::SymInt sym_numel_custom() const override;
  bool is_strides_like_custom(at::MemoryFormat format) const override;
  c10::SymBool sym_is_contiguous_custom(at::MemoryFormat format) const override;
};

}  // namespace fb
