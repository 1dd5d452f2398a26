// How a CUDA block works on a body with rows. Each result has a team of threads. Along a row a team's threads are
// neighbours, and down columns the teams are, so that both read memory side by side.
#pragma once

#include "cuda_access.h"
#include "cuda_table.h"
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
};

template <int kDepth, class Fetch>
FB_INLINE auto fetch_ahead(Fetch fetch, i64 at, i64 step) {
  auto work = fetch(at);
  if constexpr (kDepth == 1) {
    return work;
  } else {
    return [work, later = fetch_ahead<kDepth - 1>(fetch, at + step, step)]() mutable { work(), later(); };
  }
}

// `fetch` loads the operands at a position, and returns the rest of the work on them. Loads run kDepth steps ahead.
template <int kDepth, class Fetch>
FB_INLINE void walk(Fetch fetch, i64 at, i64 end, i64 step) {
  if constexpr (kDepth > 1) {
#pragma unroll 1
    for (; at + (kDepth - 1) * step < end; at += kDepth * step) fetch_ahead<kDepth>(fetch, at, step)();
  }
#pragma unroll 1
  for (; at < end; at += step) fetch(at)();
}

template <class Body>
class Team {
 public:
  FB_INLINE Team(const Word* data, const Word* extra, const Word* words, u32 block, u32* scratch)
      : rows(*reinterpret_cast<const table::Rows*>(words)),
        data_(data),
        extra_(extra),
        layout_(words + sizeof(table::Rows) / sizeof(Word)),
        scratch_(scratch),
        size_(rows.team),
        slots_(kThreads / size_),
        slot_(rows.inner == 1 ? threadIdx.x / size_ : threadIdx.x % slots_),
        rank_(rows.inner == 1 ? threadIdx.x % size_ : threadIdx.x / slots_),
        group_(block / rows.segments),
        segment_(block % rows.segments),
        is_idle_(i64(group_) * slots_ + slot_ >= rows.results),
        result(is_idle_ ? rows.results - 1 : i64(group_) * slots_ + slot_) {}

  template <class Fetch>
  FB_INLINE void for_each(Fetch fetch) const {
    const i64 begin = segment_ * rows.length, end = is_idle_ ? 0 : minimum(begin + rows.length, rows.reduced);
    const i64 inner = rows.inner, outer = quotient(result, inner), first = result + outer * inner * (rows.reduced - 1);
    if (rows.wide) {
      const auto dense = [&](i64 r) { return fetch(DenseCursor<Body::kLanes>{data_, extra_, first + r}); };
      walk<Body::kDepth>(dense, begin + rank_ * Body::kLanes, end, size_ * Body::kLanes);
    } else {
      using Cursor = StridedCursor<1, Body::kOperands>;
      const auto strided = [&](i64 r) { return fetch(Cursor(data_, extra_, layout_, first + r * inner)); };
      walk<Body::kDepth>(strided, begin + rank_, end, size_);
    }
  }

  // Gives every thread its result's total. Of several segments, only the block that arrives last gets it, and true.
  template <class Partial>
  FB_INLINE bool merge(Partial& partial) const {
    share(partial);
    if (rows.segments == 1) return true;
    constexpr int kWords = Packed<Partial>::kWords;
    u32* const counter = scratch_ + Word(group_) * (1 + rows.segments * slots_ * kWords);
    const auto words_of = [&](u32 segment)->volatile u32* { return counter + 1 + (segment * slots_ + slot_) * kWords; };
    __shared__ bool last;
    if (rank_ == 0) {
      const auto packed = Packed<Partial>::of(partial);
      FB_CHECK_ACCESS(const_cast<u32*>(words_of(segment_) + kWords - 1));
      for (int k = 0; k < kWords; ++k) words_of(segment_)[k] = packed.words[k];
      __threadfence();
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      last = atomicAdd(counter, 1u) == rows.segments - 1;
      __threadfence();
    }
    __syncthreads();
    if (!last) return false;
    partial = Partial();
    for (u32 segment = rank_; segment < rows.segments; segment += size_) {
      Packed<Partial> packed;
      for (int k = 0; k < kWords; ++k) packed.words[k] = words_of(segment)[k];
      partial.merge(packed.partial());
    }
    share(partial);
    return true;
  }

  // Waits until the rest of the team has loaded what is about to be overwritten.
  FB_INLINE bool stores_result() const {
    __syncthreads();
    return rank_ == 0 && !is_idle_;
  }

  const table::Rows& rows;

 private:
  template <class Partial>
  FB_INLINE void share(Partial& partial) const {
    __shared__ Packed<Partial> all[kThreads];
    const int distance = rows.inner == 1 ? 1 : slots_;
    for (int half = size_ / 2; half > 0; half /= 2) {
      if (rank_ >= half && rank_ < 2 * half) all[threadIdx.x] = Packed<Partial>::of(partial);
      __syncthreads();
      if (rank_ < half) partial.merge(all[threadIdx.x + half * distance].partial());
    }
    if (rank_ == 0) all[threadIdx.x] = Packed<Partial>::of(partial);
    __syncthreads();
    partial = all[threadIdx.x - rank_ * distance].partial();
    __syncthreads();
  }

  const Word *const data_, *const extra_, *const layout_;
  u32* const scratch_;
  const int size_, slots_, slot_, rank_;
  const u32 group_, segment_;
  const bool is_idle_;  // past the last result. It takes part in barriers only.

 public:
  const i64 result;
};

}  // namespace fb
