// How the work of a CUDA launch is divided among blocks and threads.
#pragma once

#include "../kernel/cuda/abi.h"
#include "launch/batch.h"

namespace fb {

// The elements that a block takes, in a kernel without slices.
int64_t chunk_for(const Batch& batch, int multiprocessors);

// The value of Links::layout for operands that are all dense.
unsigned short dense_layout(const Kernel& kernel, const Word* data);

// One member's part of a kernel with slices.
struct SliceGrid {
  table::Slices slices;
  int64_t blocks, scratch_words;
};

SliceGrid grid_for(const Batch& batch, size_t member, int multiprocessors);

}  // namespace fb
