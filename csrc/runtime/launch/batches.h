// What the batching rules share: gathering rows' matrices into a batch, running it in parts, and cutting it.
#pragma once

#include "core/memory.h"
#include "launch/opaque.h"

namespace fb {

using CallRows = std::span<const CallRow* const>;

// Copies between the rows' matrices and a batch. A device makes them all in one launch.
class Copies {
 public:
  Copies(c10::ScalarType dtype, c10::Device device) : dtype_(dtype), device_(device) {}

  // The copies that are added next have these sizes and strides.
  void describe(IntArrayRef sizes, IntArrayRef to_strides, IntArrayRef from_strides);
  void add(char* to, char* from);
  void run();

 private:
  struct Block {
    char *to, *from;
    size_t bytes;
  };

  const c10::ScalarType dtype_;
  const c10::Device device_;
  Geometry to_, from_;
  size_t block_bytes_ = 0;  // It is 0 unless the host can copy each as one block of memory.
  std::vector<Block> blocks_;
  std::vector<at::Tensor> targets_, sources_;
};

// Calls `run` with the first and the count of each part of a batch. The parts follow from the sizes alone, so the bits
// do not depend on how many threads share them.
void run_in_parts(c10::Device device, int64_t count, double work_of_each,
                  c10::function_ref<void(int64_t, int64_t)> run);

// Runs the rows as few batches as have room, and gives how many. `bytes_for` gives what a batch of some rows allocates.
// `run` must throw Shortage only before its first write.
int64_t run_in_batches(CallRows rows, Delivery deliver, c10::function_ref<size_t(CallRows)> bytes_for,
                       c10::function_ref<void(CallRows)> run);

// A batch's size decides its bits, so the user must hear when a shortage has decided it.
void warn_of_a_cut_batch();

}  // namespace fb
