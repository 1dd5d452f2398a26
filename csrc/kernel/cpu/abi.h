// What the runtime hands to a CPU kernel with slices. Shared by both.
#pragma once

namespace fb {

// The most results that a kernel works on at once.
constexpr int kResults = 2048;

// About how many elements of short slices it takes through all its passes at once.
constexpr int kBlock = 2048;

// Contiguous elements, `length` of them for each of some results.
struct Piece {
  int first, results, length;
  bool across;              // neighbours in memory belong to different results, as in a column sum
  void* columns = nullptr;  // the state of crossing reductions, from the piece's first column
};

}  // namespace fb
