// How a CUDA block works on a body with slices. Each result has a team of threads. Along a slice a team's threads are
// neighbours, and down columns the teams are, so that both read memory side by side.
#pragma once

#include "cuda/merge.h"

namespace fb {

// With N above 1, a team has that many neighbouring columns, which a thread reads in one access.
template <class Body, int N>
class Team {
 public:
  static constexpr int kResults = N;

  FB_INLINE Team(const Word* data, const Word* extra, const Word* words, u32 block, u32* scratch, table::Stage)
      : slices(*reinterpret_cast<const table::Slices*>(words)),
        data_(data),
        extra_(extra),
        layout_(words + sizeof(table::Slices) / sizeof(Word)),
        scratch_(scratch),
        size_(slices.team),
        slots_(kThreads / size_),
        slot_(slices.inner == 1 ? threadIdx.x / size_ : threadIdx.x % slots_),
        rank_(slices.inner == 1 ? threadIdx.x % size_ : threadIdx.x / slots_),
        group_(block / slices.segments),
        segment_(block % slices.segments),
        is_idle_((i64(group_) * slots_ + slot_) * N >= slices.results),
        result(is_idle_ ? slices.results - N : (i64(group_) * slots_ + slot_) * N) {}

  template <class Fetch>
  FB_INLINE void for_each(Fetch fetch) const {
    const i64 begin = segment_ * slices.length, end = is_idle_ ? 0 : minimum(begin + slices.length, slices.reduced);
    const i64 inner = slices.inner, outer = quotient(result, inner),
              first = result + outer * inner * (slices.reduced - 1);
    if constexpr (N > 1) {
      const auto across = [&](i64 r) { return fetch(DenseCursor<N>{data_, extra_, first + r * inner}); };
      walk<Body::kDepth>(across, begin + rank_, end, size_);
    } else if (slices.wide) {
      const auto dense = [&](i64 r) { return fetch(DenseCursor<Body::kLanes>{data_, extra_, first + r}); };
      walk<Body::kDepth>(dense, begin + rank_ * Body::kLanes, end, size_ * Body::kLanes);
    } else {
      using Cursor = StridedCursor<1, Body::kOperands>;
      const auto strided = [&](i64 r) { return fetch(Cursor(data_, extra_, layout_, first + r * inner)); };
      walk<Body::kDepth>(strided, begin + rank_, end, size_);
    }
  }

  // Gives every thread its results' totals. Of several segments, only the block that arrives last gets them, and true.
  template <class Partial>
  FB_INLINE bool merge(Partial& partial) const {
    const int distance = slices.inner == 1 ? 1 : slots_;
    merge_across_team(partial, rank_, size_, distance);
    if (slices.segments == 1) return true;
    constexpr int kWords = Packed<Partial>::kWords;
    u32* const counter = scratch_ + Word(group_) * (1 + slices.segments * slots_ * kWords);
    const auto words_of = [&](u32 segment) { return counter + 1 + (segment * slots_ + slot_) * kWords; };
    if (rank_ == 0) Packed<Partial>::of(partial).write(words_of(segment_));
    if (!arrives_last(counter, slices.segments)) return false;
    partial = Partial();
#pragma unroll 1
    for (u32 segment = rank_; segment < slices.segments; segment += size_)
      partial.merge(Packed<Partial>::read(words_of(segment)));
    merge_across_team(partial, rank_, size_, distance);
    return true;
  }

  // Waits until the rest of the team has loaded what is about to be overwritten.
  FB_INLINE bool stores_result() const {
    __syncthreads();
    return rank_ == 0 && !is_idle_;
  }

  const table::Slices& slices;

 private:
  const Word *const data_, *const extra_, *const layout_;
  u32* const scratch_;
  const int size_, slots_, slot_, rank_;
  const u32 group_, segment_;
  const bool is_idle_;  // past the last result. It takes part in barriers only.

 public:
  const i64 result;  // the first
};

}  // namespace fb
