// The tensors of one kernel call. An executable fills one of these and launches it.
#pragma once

#include "core/geometry.h"
#include "launch/kernel.h"

namespace fb {

struct BoundTensor {
  const void* data = nullptr;
  Strided geometry;
  bool canonical = true;
  bool unwanted = false;      // a result that this member has no use for
  c10::ArrayRef<Word> items;  // for a listed operand: the addresses
};

// The sizes that a kernel with slices runs over.
struct SliceShape {
  IntArrayRef sizes;
  uint32_t reduced = 0;  // a bit for each dimension
};

class Batch {
 public:
  static constexpr int64_t kDense = -1;

  struct Member {
    int64_t count;   // of elements
    int64_t layout;  // kDense, or where `extra` holds ndim, the sizes and each operand's strides, innermost first
  };

  // Of a member, if the kernel has slices. Its layout runs over (outer, reduced, inner), and its results over the ends.
  struct Slices {
    int64_t results, reduced, inner;
  };

  Batch(const Kernel& kernel, size_t expected_members);

  // Members must be independent of one another.
  void add(c10::ArrayRef<BoundTensor> operands, c10::ArrayRef<Word> numbers, SliceShape shape);

  // `ops` is how many of the user's ops this stands for. It may continue a launch, for the report. Needs no GIL.
  void launch(int64_t ops, bool continues = false) const;

  const Word* data(size_t member) const { return words_.data() + member * width_; }
  const Word* numbers(size_t member) const { return data(member) + kernel.operands.size(); }

  const Kernel& kernel;
  std::vector<Member> members;
  std::vector<Slices> slices;
  int64_t elements = 0;  // of all members
  // A trial is launched as a large batch would be, and with its numbers and layouts beyond a small table's end.
  bool acts_large = false;
  // A trial gives its own grid for draws, since only a large tensor would fill the device's several times over.
  int64_t drawing_threads = 0;
  // Layouts, and lists as a length and addresses.
  std::vector<Word> extra;

 private:
  Member lay_out(c10::ArrayRef<BoundTensor> operands);
  Member lay_out_strided(c10::ArrayRef<BoundTensor> operands);
  Member lay_out_indexed(c10::ArrayRef<BoundTensor> operands, c10::ArrayRef<Word> numbers);
  Member lay_out_slices(c10::ArrayRef<BoundTensor> operands, SliceShape shape);

  size_t width_;
  std::vector<Word> words_;
};

}  // namespace fb
