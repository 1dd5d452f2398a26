// The multi-tensor CUDA kernel. Each block finds its tensor in the table and runs a Body over one chunk of it.
#pragma once

#define FB_CUDA_SOURCE

#include "cuda/axes.h"
#include "cuda/bands.h"
#include "cuda/philox.h"

namespace fb {

// One block's elements. `fetch` loads the operands at a cursor, and returns the rest of the work on them.
template <class Body>
struct Chunk {
  static constexpr int kLanes = Body::kLanes, kStep = kThreads * kLanes;
  const Word *data, *extra;
  unsigned short layout;
  i64 begin, size, count;  // the first two are multiples of kStep

  template <class Fetch>
  FB_INLINE void for_each(Fetch fetch) const {
    if (Body::kIndexed || layout < table::kDense) return for_each_strided(fetch);
    if constexpr (!Body::kIndexed) for_each_dense(fetch);
  }

 private:
  template <class Fetch>
  FB_INLINE void for_each_dense(Fetch fetch) const {
    // Chunks move up by the elements that come before the first aligned one.
    const int head = layout & table::kHeadMask;
    const i64 from = begin ? begin + head : 0, end = minimum(begin + size + head, count);
    i64 first = minimum(begin + head, end), last;
    if (!Body::kAlwaysWide && (layout & table::kShifted)) {
      first = last = from;
    } else if (Body::kAlwaysWide && (layout & table::kShifted)) {
      first = minimum(begin ? first : first + kLanes, end);
      last = first + maximum<i64>(minimum(end, count - kLanes) - first, 0) / (kWarp * kLanes) * (kWarp * kLanes);
#pragma unroll 1
      for (i64 i = first + threadIdx.x * kLanes; i < last; i += kStep) {
        if constexpr (Body::kAlwaysWide) fetch(ShiftedCursor<kLanes>{{data, extra, i}})();
      }
    } else {
      last = end - (end - first) % kLanes;
      for_each_aligned(fetch, first, last);
    }
    const int before = int(maximum<i64>(first - from, 0)), loose = before + int(end - last);
#pragma unroll 1
    for (int k = threadIdx.x; k < loose; k += kThreads) {
      fetch(DenseCursor<1>{data, extra, k < before ? from + k : last + (k - before)})();
    }
  }

  template <class Fetch>
  FB_INLINE void for_each_aligned(Fetch fetch, i64 first, i64 last) const {
    const auto fetch_at = [&](i64 index) {
      if constexpr (Body::kRandomOperand >= 0) {
        return fetch(RandomCursor<kLanes>(data, extra, index, data[Body::kRandomOperand], first == begin ? count : 0));
      } else {
        return fetch(DenseCursor<kLanes>{data, extra, index});
      }
    };
    walk<Body::kDepth>(fetch_at, first + threadIdx.x * kLanes, last, kStep);
  }

  template <class Fetch>
  FB_INLINE void for_each_strided(Fetch fetch) const {
    const i64 end = minimum(begin + size, count);
    if (Body::kAlwaysWide && kLanes > 1 && extra[layout + 1] % kLanes == 0) {
#pragma unroll 1
      for (i64 i = begin + threadIdx.x * kLanes; i < end; i += kStep) {
        if constexpr (Body::kAlwaysWide)
          fetch(StridedCursor<kLanes, Body::kOperands>(data, extra, extra + layout, i))();
      }
    } else {
#pragma unroll 1
      for (i64 i = begin + threadIdx.x; i < end; i += kThreads) {
        fetch(StridedCursor<1, Body::kOperands>(data, extra, extra + layout, i))();
      }
    }
  }
};

// Leaves the whole block's result in thread 0.
template <class Partial>
FB_INLINE void merge_block(Partial& partial) {
  __shared__ Packed<Partial> warps[kThreads / kWarp];
  merge_neighbours(partial, kWarp);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = Packed<Partial>::of(partial);
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) partial.merge(warps[warp].partial());
  }
  __syncthreads();
}

// Scratch holds a zeroed counter per tensor, then a Partial per block. The last of a tensor's blocks
// to arrive merges them in block order, and alone returns true.
template <class Partial>
FB_INLINE bool merge_tensor(Partial& partial, const Word* words, int member, u32 first_block, u32 end_block) {
  u32* const counters = reinterpret_cast<u32*>(words[table::kScratch]);
  const auto words_of = [&](Word block) { return counters + words[table::kMembers] + block * Packed<Partial>::kWords; };
  if (threadIdx.x == 0) Packed<Partial>::of(partial).write(words_of(blockIdx.x));
  if (!arrives_last(counters + member, end_block - first_block)) return false;
  partial = Partial();
  for (u32 block = first_block + threadIdx.x; block < end_block; block += kThreads) {
    partial.merge(Packed<Partial>::read(words_of(block)));
  }
  merge_block(partial);
  return true;
}

template <class Body>
FB_INLINE void run_slices(const Word* data, const Word* numbers, const Word* extra, const Word* words, u32 block,
                          u32* scratch, table::Stage stage) {
  const auto& slices = *reinterpret_cast<const table::Slices*>(words);
  if constexpr (table::has_wide_columns(Body::kAccumulatorBytes, Body::kLanes)) {
    using Wide = typename Body::template Walker<Body::kLanes>;
    if (slices.wide && (Body::kCrosses || slices.inner > 1)) {
      return Body::run(data, numbers, extra, slices.reduced, slices.results,
                       Wide(data, extra, words, block, scratch, stage));
    }
  }
  using Narrow = typename Body::template Walker<1>;
  Body::run(data, numbers, extra, slices.reduced, slices.results, Narrow(data, extra, words, block, scratch, stage));
}

template <class Body>
FB_INLINE void run_table(const Word* words) {
  constexpr int kWidth = table::kRecordWords + Body::kOperands;
  const int members = int(words[table::kMembers]);
  const Word* const records = words + table::kHeaderWords;
  const Word* const extra = records + members * kWidth;
  const auto links_of = [&](int member) {
    return bit_cast<table::Links>(Word(records[member * kWidth + table::kLinks]));
  };
  if constexpr (!Body::kLoops) {  // 0-dim work takes one thread per tensor
    const int member = blockIdx.x * kThreads + threadIdx.x;
    if (member >= members) return;
    Body::finish(records + member * kWidth + table::kRecordWords, extra + links_of(member).numbers, extra, 1, {});
  } else {
    int member = 0;
    for (int last = members - 1; member < last;) {
      const int middle = (member + last) / 2;
      if (links_of(middle).end_block > blockIdx.x) {
        last = middle;
      } else {
        member = middle + 1;
      }
    }
    const table::Links links = links_of(member);
    const Word *const data = records + member * kWidth + table::kRecordWords, *const numbers = extra + links.numbers;
    const u32 first_block = member == 0 ? 0 : links_of(member - 1).end_block;
    const i64 count = records[member * kWidth + table::kCount], size = words[table::kChunk];
    if constexpr (Body::kSlices) {
      u32* const scratch = reinterpret_cast<u32*>(words[table::kScratch]) + count;
      const auto stage = table::Stage(words[table::kStage]);
      run_slices<Body>(data, numbers, extra, extra + links.layout, blockIdx.x - first_block, scratch, stage);
    } else {
      typename Body::Partial partial;
      const Chunk<Body> chunk{data, extra, links.layout, (blockIdx.x - first_block) * size, size, count};
      Body::run(data, numbers, extra, count, chunk, partial);
      if constexpr (Body::kReduces) {
        merge_block(partial);
        const bool whole = links.end_block - first_block == 1;
        if (!whole && !merge_tensor(partial, words, member, first_block, links.end_block)) return;
        if (threadIdx.x == 0) Body::finish(data, numbers, extra, count, partial);
      }
    }
  }
}

FB_INLINE void upload(const Word* words) {
  Word* const to = reinterpret_cast<Word*>(words[table::kUploadAddress]);
  for (Word i = threadIdx.x; i < words[table::kUploadCount]; i += kThreads) to[i] = words[table::kUploadWords + i];
}

template <int kWords>
struct Table {
  Word words[kWords];
};

}  // namespace fb

#define FB_ENTRY_POINT(name, Body, kWords)                               \
  extern "C" __global__ void __launch_bounds__(fb::kThreads, 2)          \
      name(const __grid_constant__ fb::Table<fb::table::kWords> table) { \
    fb::run_table<Body>(table.words);                                    \
  }

#define FB_UPLOAD_ENTRY_POINT                                                                                  \
  extern "C" __global__ void foreach_upload(const __grid_constant__ fb::Table<fb::table::kSmallWords> table) { \
    fb::upload(table.words);                                                                                   \
  }

// A launch pays for the size of its parameters, so few tensors take the small table.
#ifdef FB_LARGE_TABLE
#define FB_ENTRY_POINTS(Body) \
  FB_ENTRY_POINT(foreach_small, Body, kSmallWords) FB_ENTRY_POINT(foreach_large, Body, kLargeWords)
#else
#define FB_ENTRY_POINTS(Body) FB_ENTRY_POINT(foreach_small, Body, kSmallWords)
#endif
