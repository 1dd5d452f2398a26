// How CUDA threads and blocks merge their accumulators, always in the same order.
#pragma once

#include "cuda/abi.h"
#include "cuda/access.h"
#include "reduce.h"

namespace fb {

using table::kThreads;

// A Partial as whole words, which can be shuffled and read past the cache.
template <class Partial>
struct Packed {
  static constexpr int kWords = (sizeof(Partial) + 3) / 4;
  u32 words[kWords];

  static FB_INLINE Packed of(const Partial& partial) {
    Packed packed = {};
    FB_LIBM(memcpy)(packed.words, &partial, sizeof(Partial));
    return packed;
  }
  FB_INLINE Partial partial() const { return bit_cast<Partial>(words); }

  FB_INLINE void write(volatile u32* to) const {
    FB_CHECK_ACCESS(const_cast<u32*>(to + kWords - 1));
    for (int k = 0; k < kWords; ++k) to[k] = words[k];
  }
  static FB_INLINE Partial read(const volatile u32* from) {
    Packed packed;
    for (int k = 0; k < kWords; ++k) packed.words[k] = from[k];
    return packed.partial();
  }
};

// A thread's Partials for N neighbouring results.
template <class Partial, int N>
struct Several {
  Partial items[N];

  FB_INLINE Partial& operator[](int at) { return items[at]; }
  FB_INLINE void merge(const Several& other) {
#pragma unroll
    for (int at = 0; at < N; ++at) items[at].merge(other.items[at]);
  }
};

// Leaves the result of each `size` neighbours in the first of them. A whole warp must call it.
template <class Partial>
FB_INLINE void merge_neighbours(Partial& partial, int size) {
  for (int distance = size / 2; distance > 0; distance /= 2) {
    auto other = Packed<Partial>::of(partial);
#pragma unroll
    for (u32& word : other.words) word = __shfl_down_sync(0xffffffffu, word, distance);
    partial.merge(other.partial());
  }
}

// Gives each of `size` threads, which lie `distance` apart, the result of them all. A whole block must call it.
template <class Partial>
FB_INLINE void merge_across_team(Partial& partial, int rank, int size, int distance) {
  __shared__ Packed<Partial> all[kThreads];
  for (int half = size / 2; half > 0; half /= 2) {
    if (rank >= half && rank < 2 * half) all[threadIdx.x] = Packed<Partial>::of(partial);
    __syncthreads();
    if (rank < half) partial.merge(all[threadIdx.x + half * distance].partial());
  }
  if (rank == 0) all[threadIdx.x] = Packed<Partial>::of(partial);
  __syncthreads();
  partial = all[threadIdx.x - rank * distance].partial();
  __syncthreads();
}

// True in the last of `blocks` to get here, which then sees all that the others have written. The counter starts at 0.
FB_INLINE bool arrives_last(u32* counter, u32 blocks) {
  __shared__ bool last;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    last = atomicAdd(counter, 1u) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return last;
}

}  // namespace fb
