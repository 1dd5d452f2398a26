// CPU kernels see contiguous runs only. This copies a piece of any other operand to and from a buffer.
#pragma once

#include "launch/batch.h"

namespace fb {

// The most elements that are staged at once. Threads divide a tensor at multiples of this, and reductions always do, so
// no result depends on the thread count.
constexpr int64_t kPiece = 4096;

class Stager {
 public:
  explicit Stager(const Batch& batch)
      : batch_(batch), kernel_(batch.kernel), words_(kernel_.operands.size()), repeated_for_(words_.size(), SIZE_MAX) {}

  bool needs_buffers(size_t member) const {
    for (size_t at = 0; at < words_.size(); ++at) {
      const Kernel::Operand& operand = kernel_.operands[at];
      if (operand.axes == Axes::All && (operand.map == Map::Listed || !batch_.data(member)[at])) return true;
    }
    return batch_.members[member].layout != Batch::kDense;
  }

  // The kernel's `data` for these elements. Operands of the kept axis point at result `first`.
  const Word* fetch(size_t member, int64_t begin, int64_t count, int64_t first = 0);

  // Writes back what the kernel has stored in buffers since then.
  void put_back();

 private:
  Word buffer(size_t operand);
  Word repeated_row(size_t operand, size_t member);
  template <bool kGather>
  void copy(size_t operand) const;

  const Batch& batch_;
  const Kernel& kernel_;
  c10::SmallVector<Word, 16> words_;
  c10::SmallVector<size_t, 16> repeated_for_, scattered_;
  char* buffers_ = nullptr;
  // Of the piece.
  const Word *data_ = nullptr, *layout_ = nullptr;
  int64_t count_ = 0;
  DimVector position_;
};

}  // namespace fb
