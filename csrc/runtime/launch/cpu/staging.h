// CPU kernels see contiguous runs only. This cuts a piece into runs where its slices are long, and copies any operand
// that does not lie in such runs to and from a buffer.
#pragma once

#include "launch/batch.h"

namespace fb {

// The most elements that are staged at once. Threads divide a tensor at multiples of this, and reductions always do, so
// no result depends on the thread count.
constexpr int64_t kPiece = 4096;

// What a kernel without slices takes: the operands' words for each run, and the lengths, which end with 0.
struct Runs {
  const Word* data;
  const int64_t* lengths;
  bool splats = false;  // the operands of that kind have one value for each run
};

class Stager {
 public:
  explicit Stager(const Batch& batch)
      : batch_(batch),
        kernel_(batch.kernel),
        words_(kernel_.operands.size()),
        repeated_for_(words_.size(), SIZE_MAX),
        in_place_(words_.size()) {}

  bool needs_buffers(size_t member) const {
    for (size_t at = 0; at < words_.size(); ++at) {
      const Kernel::Operand& operand = kernel_.operands[at];
      if (operand.axes == Axes::All && (operand.map == Map::Listed || !batch_.data(member)[at])) return true;
    }
    return batch_.members[member].layout != Batch::kDense;
  }

  // The kernel's `data` for these elements. Operands of one axis point at result `first`.
  const Word* fetch(size_t member, int64_t begin, int64_t count, int64_t first = 0);

  Runs fetch_runs(size_t member, int64_t begin, int64_t count);

  // Takes a whole copy of what the member gathers from memory that it also scatters to.
  void gather_ahead(size_t member);

  // Writes back what the kernel has stored in buffers since then.
  void put_back();

 private:
  void seek(size_t member, int64_t begin, int64_t count);
  bool choose_in_place(size_t member);
  bool is_gathered(size_t operand, size_t member) const {
    return gathered_for_ == member && !gathered_[operand].empty();
  }
  Word buffer(size_t operand);
  Word repeated_slice(size_t operand, size_t member);
  template <bool kGather>
  void copy(size_t operand) const;

  const Batch& batch_;
  const Kernel& kernel_;
  c10::SmallVector<Word, 16> words_;
  c10::SmallVector<size_t, 16> repeated_for_, scattered_;
  c10::SmallVector<bool, 16> in_place_;  // while a piece is cut into runs
  char* buffers_ = nullptr;
  std::vector<std::vector<char>> gathered_;
  size_t gathered_for_ = SIZE_MAX;
  c10::SmallVector<Word, 256> run_words_;
  c10::SmallVector<int64_t, 64> run_lengths_;
  // Of the piece.
  const Word *data_ = nullptr, *layout_ = nullptr;
  int64_t count_ = 0;
  DimVector position_;
};

}  // namespace fb
