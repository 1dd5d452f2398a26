// The multi-tensor CUDA kernel. Each block finds its tensor in the table and runs a Body over one chunk of it.
#pragma once

#define FB_CUDA_SOURCE

#include "cuda_table.h"
#include "reduce.h"

namespace fb {

using table::kThreads;
constexpr int kWarp = 32;

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Lanes {
  T values[N];
  FB_INLINE T& operator[](int i) { return values[i]; }
};

// N neighbouring elements of operands that all have one dense layout.
template <int N>
struct DenseCursor {
  static constexpr int kLanes = N;
  const Word *data, *extra;
  i64 index;
  FB_INLINE i64 offset(int) const { return index; }
};

// One element of operands that have strides of their own.
template <int kOperands>
struct StridedCursor {
  static constexpr int kLanes = 1;
  const Word *data, *extra;
  i64 index;
  i64 offsets[kOperands];

  FB_INLINE StridedCursor(const Word* data, const Word* extra, const Word* layout, i64 index)
      : data(data), extra(extra), index(index), offsets{} {
    const int ndim = int(layout[0]);
    Word rest = index;
    for (int dim = 0; dim < ndim; ++dim) {
      const Word size = layout[1 + dim];
      const Word outer = (rest | size) >> 32 ? rest / size : u32(rest) / u32(size);  // 64-bit division is slow
      const i64 position = rest - outer * size;
      rest = outer;
#pragma unroll
      for (int operand = 0; operand < kOperands; ++operand) {
        offsets[operand] += position * i64(layout[1 + ndim * (1 + operand) + dim]);
      }
    }
  }
  FB_INLINE i64 offset(int operand) const { return offsets[operand]; }
};

template <class T, class Cursor>
FB_INLINE Lanes<T, Cursor::kLanes>* address(const Cursor& at, int operand) {
  auto* lanes =
      reinterpret_cast<Lanes<T, Cursor::kLanes>*>(reinterpret_cast<T*>(at.data[operand]) + at.offset(operand));
#ifdef __CUDACC_RTC__
  __builtin_assume(__isGlobal(lanes));
#endif
  FB_CHECK_ACCESS(lanes);
  return lanes;
}

// Copies whole 16-byte words where it can: the compiler would split lanes of narrow types.
template <class T, int N>
FB_INLINE void copy_lanes(Lanes<T, N>& to, const Lanes<T, N>& from) {
  if constexpr (sizeof(to) % 16 == 0) {
    using Words = Lanes<u32, sizeof(to) / 4>;
    *reinterpret_cast<Words*>(&to) = *reinterpret_cast<const Words*>(&from);
  } else {
    to = from;
  }
}

template <class T, class Cursor>
FB_INLINE Lanes<T, Cursor::kLanes> blank(const Cursor&, int) {
  return {};
}

template <class T, class Cursor>
FB_INLINE Lanes<T, Cursor::kLanes> load(const Cursor& at, int operand) {
  Lanes<T, Cursor::kLanes> lanes;
  copy_lanes(lanes, *address<T>(at, operand));
  return lanes;
}

template <class T, class Cursor>
FB_INLINE Lanes<T, Cursor::kLanes> gather(const Cursor& at, int operand) {
  Lanes<T, Cursor::kLanes> lanes;
  const Word* items = list_at(at.extra, at.data[operand]) + 1 + at.index;
  for (int i = 0; i < Cursor::kLanes; ++i) {
    const T* const item = reinterpret_cast<const T*>(items[i]);
    FB_CHECK_ACCESS(item);
    lanes[i] = *item;
  }
  return lanes;
}

template <class T, int N, class Cursor>
FB_INLINE void store(const Cursor& at, int operand, const Lanes<T, N>& lanes) {
#ifdef __CUDA_ARCH__
  // Left to itself, the compiler stores pairs of halves for some architectures.
  if constexpr (sizeof(T) < 4 && sizeof(lanes) == 16) {
    const auto words = bit_cast<Lanes<u32, 4>>(lanes);
    const auto global = __cvta_generic_to_global(address<T>(at, operand));
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words.values[0]), "r"(words.values[1]),
                 "r"(words.values[2]), "r"(words.values[3])
                 : "memory");
    return;
  }
#endif
  copy_lanes(*address<T>(at, operand), lanes);
}

// One block's elements. `begin` is a multiple of the lane count.
template <class Body>
struct Chunk {
  const Word *data, *extra;
  unsigned short layout;
  i64 begin, end;

  template <class Step>
  FB_INLINE void for_each(Step step) const {
    i64 rest = begin;
    if (layout == table::kAligned) {
      constexpr int kLanes = Body::kLanes;
      rest = end - (end - begin) % kLanes;
      for (i64 i = begin + threadIdx.x * kLanes; i < rest; i += kThreads * kLanes) {
        step(DenseCursor<kLanes>{data, extra, i});
      }
    }
    if (layout == table::kAligned || layout == table::kMisaligned) {
#pragma unroll 1
      for (i64 i = rest + threadIdx.x; i < end; i += kThreads) step(DenseCursor<1>{data, extra, i});
    } else {
#pragma unroll 1
      for (i64 i = begin + threadIdx.x; i < end; i += kThreads) {
        step(StridedCursor<Body::kOperands>(data, extra, extra + layout, i));
      }
    }
  }
};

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

// Leaves the whole block's result in thread 0.
template <class Partial>
FB_INLINE void merge_block(Partial& partial) {
  __shared__ Packed<Partial> warps[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    auto other = Packed<Partial>::of(partial);
#pragma unroll
    for (u32& word : other.words) word = __shfl_down_sync(0xffffffffu, word, distance);
    partial.merge(other.partial());
  }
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
  volatile u32* const partials = counters + words[table::kMembers];
  constexpr int kWords = Packed<Partial>::kWords;
  __shared__ bool last;
  if (threadIdx.x == 0) {
    const auto packed = Packed<Partial>::of(partial);
    FB_CHECK_ACCESS(const_cast<u32*>(partials + Word(blockIdx.x + 1) * kWords - 1));
    for (int k = 0; k < kWords; ++k) partials[Word(blockIdx.x) * kWords + k] = packed.words[k];
    __threadfence();
    last = atomicAdd(counters + member, 1u) == end_block - first_block - 1;
    __threadfence();
  }
  __syncthreads();
  if (!last) return false;
  partial = Partial();
  for (u32 block = first_block + threadIdx.x; block < end_block; block += kThreads) {
    Packed<Partial> packed;
    for (int k = 0; k < kWords; ++k) packed.words[k] = partials[Word(block) * kWords + k];
    partial.merge(packed.partial());
  }
  merge_block(partial);
  return true;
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
  typename Body::Partial partial;

  if constexpr (!Body::kLoops) {  // 0-dim work takes one thread per tensor
    const int member = blockIdx.x * kThreads + threadIdx.x;
    if (member >= members) return;
    Body::finish(records + member * kWidth + table::kRecordWords, extra + links_of(member).numbers, extra, 1, partial);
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
    const Word* const data = records + member * kWidth + table::kRecordWords;
    const u32 first_block = member == 0 ? 0 : links_of(member - 1).end_block;
    const i64 count = records[member * kWidth + table::kCount], size = words[table::kChunk];
    const i64 begin = (blockIdx.x - first_block) * size;
    const Chunk<Body> chunk{data, extra, links.layout, begin, minimum(begin + size, count)};
    Body::run(data, extra + links.numbers, extra, chunk, partial);

    if constexpr (Body::kReduces) {
      merge_block(partial);
      const bool whole = links.end_block - first_block == 1;
      if (!whole && !merge_tensor(partial, words, member, first_block, links.end_block)) return;
      if (threadIdx.x == 0) Body::finish(data, extra + links.numbers, extra, count, partial);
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
