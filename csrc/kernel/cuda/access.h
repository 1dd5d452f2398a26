// How a CUDA thread reaches its elements. A cursor says where they lie; `load` and `store` move them in as few
// 16-byte accesses as that allows.
#pragma once

#include "types.h"

#ifndef FB_ASSERT
#define FB_ASSERT assert  // NVRTC has it without a header
#endif

namespace fb {

constexpr int kWarp = 32;

// 64-bit division is slow.
FB_INLINE Word quotient(Word a, Word b) { return (a | b) >> 32 ? a / b : u32(a) / u32(b); }

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Lanes {
  T values[N];
  FB_INLINE T& operator[](int i) { return values[i]; }
};

// N neighbouring elements of operands that have one dense layout, and are all aligned there.
template <int N>
struct DenseCursor {
  static constexpr int kLanes = N;
  const Word *data, *extra;
  i64 index;
};

// The same, but any operand may be misaligned. A whole warp takes neighbouring runs, none at an end of the tensor.
template <int N>
struct ShiftedCursor : DenseCursor<N> {};

// N neighbouring elements of one slice, in operands that have strides of their own.
template <int N, int kOperands>
struct StridedCursor : DenseCursor<N> {
  const Word* layout;
  i64 offsets[kOperands];

  FB_INLINE StridedCursor(const Word* data, const Word* extra, const Word* layout, i64 index)
      : DenseCursor<N>{data, extra, index}, layout(layout), offsets{} {
    Word rest = index;
#pragma unroll 1
    for (int dim = 0; dim < int(layout[0]); ++dim) {
      const Word size = layout[1 + dim];
      const Word outer = rest < size ? 0 : quotient(rest, size);
      const i64 position = rest - outer * size;
      rest = outer;
#pragma unroll
      for (int operand = 0; operand < kOperands; ++operand) offsets[operand] += position * stride(operand, dim);
    }
  }
  FB_INLINE i64 stride(int operand, int dim) const { return layout[1 + int(layout[0]) * (1 + operand) + dim]; }
};

template <class T>
FB_INLINE T* global(Word address) {
#ifdef __CUDA_ARCH__
  T* const pointer = static_cast<T*>(__cvta_global_to_generic(address));
#else
  T* const pointer = reinterpret_cast<T*>(address);
#endif
  FB_CHECK_ACCESS(pointer);
  return pointer;
}

// The 32-bit words that make up some lanes. The compiler would split accesses to lanes of narrow types.
template <class Values>
using WordsOf = Lanes<u32, sizeof(Values) / 4>;

template <class Values>
FB_INLINE Values load_aligned(Word address) {
  if constexpr (sizeof(Values) % 16 == 0) {
    const WordsOf<Values> words = *global<WordsOf<Values>>(address);
    return bit_cast<Values>(words);
  } else {
    return *global<Values>(address);
  }
}

template <class Values>
FB_INLINE void store_aligned(Word address, const Values& values) {
  if constexpr (sizeof(Values) % 16 == 0) {
    const auto words = bit_cast<WordsOf<Values>>(values);
#ifdef __CUDA_ARCH__
    // Left to itself, the compiler narrows some of these stores.
#pragma unroll
    for (int k = 0; k < int(sizeof(Values) / 4); k += 4) {
      const auto to = __cvta_generic_to_global(global<u32>(address) + k);
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.values[k]), "r"(words.values[k + 1]),
                   "r"(words.values[k + 2]), "r"(words.values[k + 3])
                   : "memory");
    }
#else
    *global<WordsOf<Values>>(address) = words;
#endif
  } else {
    *global<Values>(address) = values;
  }
}

template <class T, int N>
FB_INLINE Lanes<T, N> load_each(Word address, i64 stride) {
  Lanes<T, N> lanes;
#pragma unroll
  for (int i = 0; i < N; ++i) lanes[i] = *global<T>(address + i * stride * sizeof(T));
  return lanes;
}

template <class T, int N>
FB_INLINE void store_each(Word address, i64 stride, const Lanes<T, N>& lanes) {
#pragma unroll
  for (int i = 0; i < N; ++i) *global<T>(address + i * stride * sizeof(T)) = lanes.values[i];
}

// The lanes that start `bytes` into `first` and run on into `next`. Constant indices keep it all in registers.
template <class T, int N>
FB_INLINE Lanes<T, N> shifted(const Lanes<T, N>& first, const Lanes<u32, 4>& next, int bytes) {
  constexpr int kWords = sizeof(first) / 4;
  auto own = bit_cast<WordsOf<Lanes<T, N>>>(first);
  u32 words[kWords + 4];
#pragma unroll
  for (int k = 0; k < kWords + 4; ++k) words[k] = k < kWords ? own[k] : next.values[k - kWords];
#pragma unroll
  for (int k = 0; k < kWords + 2; ++k) words[k] = bytes & 8 ? words[k + 2] : words[k];
#pragma unroll
  for (int k = 0; k < kWords + 1; ++k) words[k] = bytes & 4 ? words[k + 1] : words[k];
#pragma unroll
  for (int k = 0; k < kWords; ++k) {
    own[k] = sizeof(T) < 4 ? u32((Word(words[k + 1]) << 32 | words[k]) >> (8 * (bytes & 3))) : words[k];
  }
  return bit_cast<Lanes<T, N>>(own);
}

template <class T, int N>
FB_INLINE Lanes<T, N> load(const DenseCursor<N>& at, int operand) {
  return load_aligned<Lanes<T, N>>(at.data[operand] + at.index * sizeof(T));
}

template <class T, int N>
FB_INLINE void store(const DenseCursor<N>& at, int operand, const Lanes<T, N>& lanes) {
  store_aligned(at.data[operand] + at.index * sizeof(T), lanes);
}

// Reads the aligned words around the lanes, and drops what belongs to the neighbours.
template <class T, int N>
FB_INLINE Lanes<T, N> load(const ShiftedCursor<N>& at, int operand) {
  const Word address = at.data[operand] + at.index * sizeof(T);
  if constexpr (sizeof(T) * N % 16 == 0) {
    const int shift = address % 16;
    Lanes<u32, 4> next = {};
    if (shift) next = load_aligned<Lanes<u32, 4>>(address - shift + sizeof(T) * N);
    return shifted(load_aligned<Lanes<T, N>>(address - shift), next, shift);
  } else {
    return load_each<T, N>(address, 1);
  }
}

// Writes the aligned words that start within the lanes, with their ends from the next thread. The warp's first and
// last thread write their own lanes one by one.
template <class T, int N>
FB_INLINE void store(const ShiftedCursor<N>& at, int operand, const Lanes<T, N>& lanes) {
  const Word address = at.data[operand] + at.index * sizeof(T);
  if constexpr (sizeof(T) * N % 16 == 0) {
    if (address % 16 == 0) return store_aligned(address, lanes);
    const int gap = 16 - address % 16, thread = threadIdx.x % kWarp;
    auto next = bit_cast<Lanes<u32, 4>>(lanes);
#pragma unroll
    for (u32& word : next.values) word = __shfl_down_sync(0xffffffffu, word, 1);
    __syncwarp();  // the next thread has loaded what this one overwrites
    if (thread < kWarp - 1) store_aligned(address + gap, shifted(lanes, next, gap));
    if (thread == 0 || thread == kWarp - 1) store_each(address, 1, lanes);
  } else {
    store_each(address, 1, lanes);
  }
}

template <class T, int N>
FB_INLINE Lanes<T, N> load_run(Word address, i64 stride) {
  if (N > 1 && stride == 1 && address % alignof(Lanes<T, N>) == 0) return load_aligned<Lanes<T, N>>(address);
  return load_each<T, N>(address, stride);
}

template <class T, int N>
FB_INLINE void store_run(Word address, i64 stride, const Lanes<T, N>& lanes) {
  if (N > 1 && stride == 1 && address % alignof(Lanes<T, N>) == 0) return store_aligned(address, lanes);
  store_each(address, stride, lanes);
}

template <class T, int N, int kOperands>
FB_INLINE Lanes<T, N> load(const StridedCursor<N, kOperands>& at, int operand) {
  return load_run<T, N>(at.data[operand] + at.offsets[operand] * sizeof(T), at.stride(operand, 0));
}

template <class T, int N, int kOperands>
FB_INLINE void store(const StridedCursor<N, kOperands>& at, int operand, const Lanes<T, N>& lanes) {
  store_run(at.data[operand] + at.offsets[operand] * sizeof(T), at.stride(operand, 0), lanes);
}

// N neighbouring elements of an operand whose position along one dimension another operand gives.
template <class Index, int N, int kOperands>
struct IndexedCursor {
  const StridedCursor<N, kOperands>& at;
  int index;
  bool wraps;

  FB_INLINE bool is_slice() const { return N == 1 || at.stride(index, 0) == 0; }

  // Like ATen, it ends the launch at an index that is out of range.
  template <class T>
  FB_INLINE Word address(int operand, int lane) const {
    const Word* const along = at.layout + 1 + int(at.layout[0]) * (1 + kOperands) + 2 * operand;
    i64 position = *global<Index>(at.data[index] + (at.offsets[index] + lane * at.stride(index, 0)) * sizeof(Index));
    if (wraps && position < 0) position += along[1];
    FB_ASSERT(Word(position) < along[1] && "index out of bounds");
    return at.data[operand] + (at.offsets[operand] + lane * at.stride(operand, 0) + position * along[0]) * sizeof(T);
  }
};

template <class Index, int N, int kOperands>
FB_INLINE IndexedCursor<Index, N, kOperands> indexed(const StridedCursor<N, kOperands>& at, int index, bool wraps) {
  return {at, index, wraps};
}

template <class T, class Index, int N, int kOperands>
FB_INLINE Lanes<T, N> load(const IndexedCursor<Index, N, kOperands>& cursor, int operand) {
  if (cursor.is_slice()) return load_run<T, N>(cursor.template address<T>(operand, 0), cursor.at.stride(operand, 0));
  Lanes<T, N> lanes;
#pragma unroll
  for (int i = 0; i < N; ++i) lanes[i] = *global<T>(cursor.template address<T>(operand, i));
  return lanes;
}

template <class T, class Index, int N, int kOperands>
FB_INLINE void store(const IndexedCursor<Index, N, kOperands>& cursor, int operand, const Lanes<T, N>& lanes) {
  if (cursor.is_slice()) return store_run(cursor.template address<T>(operand, 0), cursor.at.stride(operand, 0), lanes);
#pragma unroll
  for (int i = 0; i < N; ++i) *global<T>(cursor.template address<T>(operand, i)) = lanes.values[i];
}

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

// An operand of one axis.
template <class T>
struct Contiguous {
  Word address;
  FB_INLINE T& operator[](i64 i) const { return *global<T>(address + i * sizeof(T)); }
};

template <class T, int N>
FB_INLINE Lanes<T, N> blank(const DenseCursor<N>&, int) {
  return {};
}

template <class T, int N>
FB_INLINE Lanes<T, N> gather(const DenseCursor<N>& at, int operand) {
  Lanes<T, N> lanes;
  const Word* items = list_at(at.extra, at.data[operand]) + 1 + at.index;
  for (int i = 0; i < N; ++i) lanes[i] = *global<T>(items[i]);
  return lanes;
}

}  // namespace fb
