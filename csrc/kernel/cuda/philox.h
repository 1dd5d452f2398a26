// ATen's random numbers on CUDA. Its kernels run a grid of threads over the tensor in passes, and one Philox4x32-10
// call serves a thread for a round of four of them.
#pragma once

#include "cuda/access.h"
#include "scalar.h"

namespace fb {

using Block = Lanes<u32, 4>;

FB_INLINE Block philox(Word seed, Word offset, u32 round, u32 thread) {
  const Word counter = offset / 4 + round;
  Block block = {u32(counter), u32(counter >> 32), thread, 0};
  u32 low = u32(seed), high = u32(seed >> 32);
#ifdef __CUDA_ARCH__
  // Or the compiler would work out all twenty keys ahead of the loop, and hold a register for each.
  asm volatile("mov.u32 %0, %0; mov.u32 %1, %1;" : "+r"(low), "+r"(high));
#endif
#pragma unroll
  for (int turn = 0; turn < 10; ++turn, low += 0x9e3779b9u, high += 0xbb67ae85u) {
    const Word first = Word(0xd2511f53u) * block[0], second = Word(0xcd9e8d57u) * block[2];
    block = {u32(second >> 32) ^ block[1] ^ low, u32(second), u32(first >> 32) ^ block[3] ^ high, u32(first)};
  }
  return block;
}

// Above 0, and at most 1.
FB_INLINE float to_unit(u32 bits) { return FB_LIBM(fmaf)(float(bits), 0x1p-32f, 0x1p-33f); }

// Each distribution turns the bits of two neighbouring passes into the bits of their values.
struct Bits {
  static FB_INLINE void shape(u32&, u32&) {}
};

struct Uniform {
  static FB_INLINE void shape(u32& even, u32& odd) {
    even = bit_cast<u32>(to_unit(even)), odd = bit_cast<u32>(to_unit(odd));
  }
};

// By Box and Muller's method.
struct Normal {
  static FB_INLINE void shape(u32& even, u32& odd) {
    constexpr float kTurn = 0x1p-32f * 6.2831855f;
    const float radius = fb::sqrt(-2.0f * FB_LIBM(logf)(to_unit(even))),
                angle = FB_LIBM(fmaf)(float(odd), kTurn, kTurn / 2);
#ifdef __CUDA_ARCH__
    even = bit_cast<u32>(radius * __sinf(angle)), odd = bit_cast<u32>(radius * __cosf(angle));
#else
    even = bit_cast<u32>(radius * FB_LIBM(sinf)(angle)), odd = bit_cast<u32>(radius * FB_LIBM(cosf)(angle));
#endif
  }
};

template <class Distribution>
FB_INLINE u32 draw_one(Word seed, Word offset, u32 pass, u32 thread) {
  Block block = philox(seed, offset, pass / 4, thread);
  u32 even = pass & 2 ? block[2] : block[0], odd = pass & 2 ? block[3] : block[1];
  Distribution::shape(even, odd);
  return pass & 1 ? odd : even;
}

// Within the tensor's whole rounds, four neighbours take the same N threads of ATen's grid, and one pass each. They
// then share those threads' Philox calls. The others take the elements at `position`.
template <int N>
struct RandomCursor : DenseCursor<N> {
  u32 pass, thread;
  bool shares;

  FB_INLINE RandomCursor(const Word* data, const Word* extra, u32 position, u32 threads, u32 count)
      : DenseCursor<N>{data, extra, position}, shares(position < count / (4 * threads) * (4 * threads)) {
    const u32 first = shares ? position / (4 * N) * N : position;
    pass = shares ? first / threads * 4 + threadIdx.x % 4 : first / threads;
    thread = first % threads;
    this->index = pass * threads + thread;
  }
};

// Of four neighbours, each gets word k of the others' blocks, where k is its own place.
FB_INLINE void transpose(Block& block) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = threadIdx.x & bit;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (k & bit) continue;
      const u32 got = __shfl_xor_sync(0xffffffffu, is_upper ? block[k] : block[k + bit], bit);
      block[k] = is_upper ? got : block[k], block[k + bit] = is_upper ? block[k + bit] : got;
    }
  }
}

// The operand's word is the number of threads in ATen's grid. The loops stay rolled, since Philox is long, and move the
// lanes along to keep them in registers.
template <class Distribution, int N>
FB_INLINE Lanes<u32, N> draw(const RandomCursor<N>& at, int operand, Word seed, Word offset) {
  static_assert(N % 4 == 0);
  Lanes<u32, N> lanes = {};
  const auto move_down = [&] {
#pragma unroll
    for (int i = 0; i + 1 < N; ++i) lanes[i] = lanes[i + 1];
  };
  if (at.shares) {
#pragma unroll 1
    for (int call = 0; call < N / 4; ++call) {
      Block block = philox(seed, offset, at.pass / 4, at.thread + at.pass % 4 * (N / 4) + call);
      Distribution::shape(block[0], block[1]), Distribution::shape(block[2], block[3]);
      transpose(block);
      move_down();
#pragma unroll
      for (int k = 0; k < 4; ++k) lanes[(k + 1) * (N / 4) - 1] = block[k];
    }
    return lanes;
  }
  u32 pass = at.pass, thread = at.thread;
#pragma unroll 1
  for (int i = 0; i < N; ++i) {
    move_down();
    lanes[N - 1] = draw_one<Distribution>(seed, offset, pass, thread);
    if (++thread == u32(at.data[operand])) thread = 0, ++pass;
  }
  return lanes;
}

template <class Distribution>
FB_INLINE Lanes<u32, 1> draw(const DenseCursor<1>& at, int operand, Word seed, Word offset) {
  const u32 position = at.index, threads = at.data[operand];
  return {draw_one<Distribution>(seed, offset, position / threads, position % threads)};
}

template <class Distribution, int kOperands>
FB_INLINE Lanes<u32, 1> draw(const StridedCursor<1, kOperands>& at, int operand, Word seed, Word offset) {
  return draw<Distribution>(DenseCursor<1>{at.data, at.extra, at.offsets[operand]}, operand, seed, offset);
}

}  // namespace fb
