// ATen's random numbers on CUDA. Its kernels run a grid of threads over the tensor in passes, and one Philox4x32-10
// call serves a thread for four of them. A position is a thread, with the number of its pass above 32 bits.
#pragma once

#include "scalar.h"

namespace fb {

struct Block {
  u32 x, y, z, w;
};

FB_INLINE Block philox(Word seed, Word offset, Word position) {
  const Word counter = offset / 4 + (position >> 34);
  Block block = {u32(counter), u32(counter >> 32), u32(position), 0};
  u32 low = u32(seed), high = u32(seed >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round, low += 0x9e3779b9u, high += 0xbb67ae85u) {
    const Word first = Word(0xd2511f53u) * block.x, second = Word(0xcd9e8d57u) * block.z;
    block = {u32(second >> 32) ^ block.y ^ low, u32(second), u32(first >> 32) ^ block.w ^ high, u32(first)};
  }
  return block;
}

FB_INLINE bool is_odd_pass(Word position) { return position >> 32 & 1; }
FB_INLINE bool is_late_pass(Word position) { return position >> 33 & 1; }

// Above 0, and at most 1.
FB_INLINE float to_unit(u32 bits) { return FB_LIBM(fmaf)(float(bits), 0x1p-32f, 0x1p-33f); }

FB_INLINE u32 draw_bits(Word seed, Word offset, Word position) {
  const Block block = philox(seed, offset, position);
  const bool odd = is_odd_pass(position);
  return is_late_pass(position) ? (odd ? block.w : block.z) : (odd ? block.y : block.x);
}

FB_INLINE float draw_uniform(Word seed, Word offset, Word position) {
  return to_unit(draw_bits(seed, offset, position));
}

// Box and Muller's method gives two passes their numbers.
FB_INLINE float draw_normal(Word seed, Word offset, Word position) {
  constexpr float kTurn = 0x1p-32f * 6.2831855f;
  const Block block = philox(seed, offset, position);
  const bool late = is_late_pass(position);
  const float radius = fb::sqrt(-2.0f * FB_LIBM(logf)(to_unit(late ? block.z : block.x)));
  const float angle = FB_LIBM(fmaf)(float(late ? block.w : block.y), kTurn, kTurn / 2);
#ifdef __CUDA_ARCH__
  return radius * (is_odd_pass(position) ? __cosf(angle) : __sinf(angle));
#else
  return radius * (is_odd_pass(position) ? FB_LIBM(cosf)(angle) : FB_LIBM(sinf)(angle));
#endif
}

}  // namespace fb
