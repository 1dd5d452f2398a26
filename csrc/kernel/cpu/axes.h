// For CPU kernels with slices: cuts a piece into tiles, spreads results over a tile, and reduces a tile into results.
// The order in which one result meets its elements does not depend on which others share its piece.
#pragma once

#include "cpu/abi.h"
#include "cpu/kernel.h"
#include "reduce.h"

namespace fb {

constexpr int kSpan = 512, kSlack = 64;

// Several whole lines of a piece, or a part of one. A line is a slice or, across, one element of each result.
struct Tile {
  FB_INLINE explicit Tile(const Piece& piece)
      : across(piece.across),
        base_(piece.first),
        all_lines_(across ? piece.length : piece.results),
        whole_(across ? piece.results : piece.length),
        most_lines_(whole_ < kSpan ? kSpan / whole_ : 1) {}

  FB_INLINE bool advance() {
    start += size();
    if ((column_ += width) == whole_) column_ = 0, line_ += lines;
    lines = minimum(most_lines_, all_lines_ - line_);
    width = minimum(kSpan, whole_ - column_);
    first = base_ + (across ? column_ : line_);
    return lines > 0;
  }
  FB_INLINE int size() const { return lines * width; }
  FB_INLINE bool has_wide_slices() const { return !across && width >= 32; }
  FB_INLINE int column() const { return column_; }

  const bool across;
  int start = 0, first = 0, lines = 0, width = 0;

 private:
  const int base_, all_lines_, whole_, most_lines_;
  int line_ = 0, column_ = 0;
};

// Goes through a tile's slices in runs that are short enough for prefetches and arithmetic to overlap.
struct Run {
  FB_INLINE explicit Run(const Tile& tile) : lines_(tile.lines), width_(tile.width), left_(width_) {}

  FB_INLINE bool advance() {
    offset += length;
    if ((left_ -= length) == 0) left_ = width_, ++line;
    length = minimum(left_, kTile);
    return line < lines_;
  }

  int line = 0, offset = 0, length = 0;

 private:
  const int lines_, width_;
  int left_;
};

// Asks for what a later block of slices will need, while this one's passes keep the processor busy.
template <class T>
FB_INLINE void prefetch_block(const T* tile, int n) {
  const char* const next = reinterpret_cast<const char*>(tile + 2 * kBlock);
  for (i64 byte = 0; byte < n * i64(sizeof(T)); byte += 64) __builtin_prefetch(next + byte, 0, 2);
}

// May write kSlack elements past the tile.
template <class T>
FB_INLINE void spread(T* __restrict__ out, const T* results, const Tile& tile) {
  constexpr int kStep = 64 / sizeof(T);
  for (i64 line = 0; line < tile.lines; ++line, out += tile.width) {
    if (tile.across) {
      __builtin_memcpy(out, results + tile.first, tile.width * sizeof(T));
      continue;
    }
    const T value = results[tile.first + line];
    _Pragma("GCC unroll 1") for (T* at = out; at < out + tile.width; at += kStep) {
      for (int lane = 0; lane < kStep; ++lane) at[lane] = value;
    }
  }
}

constexpr int kSliceLanes = 16;

template <class T, int kBytes>
struct Vector {
  typedef T Type __attribute__((vector_size(kBytes)));
};

template <class Key, int kBytes, class Pick>
FB_INLINE Key join_by_halves(const typename Vector<Key, kBytes>::Type& keys, Pick pick) {
  if constexpr (kBytes == 2 * sizeof(Key)) {
    return pick(keys[0], keys[1]);
  } else {
    typename Vector<Key, kBytes / 2>::Type low, high;
    __builtin_memcpy(&low, &keys, kBytes / 2);
    __builtin_memcpy(&high, reinterpret_cast<const char*>(&keys) + kBytes / 2, kBytes / 2);
    return join_by_halves<Key, kBytes / 2>(pick(low, high), pick);
  }
}

template <class Narrow>
FB_INLINE auto widened(Narrow floats) {
#if defined(__AVX512F__) && !defined(__clang__)  // GCC would convert each half by itself
  return __builtin_ia32_cvtps2pd512_mask(floats, Vector<double, 64>::Type{}, -1, 4);
#elif defined(__AVX2__) && !defined(__clang__)
  return __builtin_ia32_cvtps2pd256(floats);
#else
  return __builtin_convertvector(floats, typename Vector<double, 2 * sizeof(Narrow)>::Type);
#endif
}

template <bool kPositive>
FB_INLINE Sum<float, kPositive> reduce_run(Sum<float, kPositive>, const float* x, i64 n) {
  constexpr i64 kLanes = kVectorBytes / sizeof(double), kVectors = kSliceLanes / kLanes;
  using Narrow = float __attribute__((vector_size(kVectorBytes / 2), aligned(4)));
  using Pair = float __attribute__((vector_size(kVectorBytes), aligned(4)));
  using Wide = Vector<double, kVectorBytes>::Type;
  double total = 0;
  i64 i = 0;
  if (n >= kSliceLanes) {
    Wide lanes[kVectors] = {};
    const Narrow* at = reinterpret_cast<const Narrow*>(x);
    for (; kPositive && i + 4 * kSliceLanes <= n; i += 4 * kSliceLanes, at += 4 * kVectors) {
      _Pragma("GCC unroll 8") for (int k = 0; k < kVectors; k += 2) {
        const auto pair = [&](int slice) { return *reinterpret_cast<const Pair*>(at + k + slice * kVectors); };
        const Pair sums = (pair(0) + pair(1)) + (pair(2) + pair(3));
        Narrow halves[2];
        __builtin_memcpy(halves, &sums, sizeof(halves));
        lanes[k] += widened(halves[0]), lanes[k + 1] += widened(halves[1]);
      }
    }
    for (; i + kSliceLanes <= n; i += kSliceLanes, at += kVectors) {
      _Pragma("GCC unroll 8") for (int k = 0; k < kVectors; ++k) lanes[k] += widened(at[k]);
    }
    _Pragma("GCC unroll 8") for (int k = kVectors - 1; k > 0; --k) lanes[k - (1 << (31 - __builtin_clz(k)))] +=
        lanes[k];
    total = join_by_halves<double, kVectorBytes>(lanes[0], [](auto a, auto b) { return a + b; });
  }
  _Pragma("GCC unroll 1") for (; i < n; ++i) total += x[i];
  return {total, 0};
}

template <class T, bool kPositive>
FB_INLINE Sum<T, kPositive> reduce_run(Sum<T, kPositive> total, const T* x, i64 n) {
  i64 i = 0;
  if (kFloating<T> && n >= 2 * kSliceLanes) {
    T high[kSliceLanes] = {}, low[kSliceLanes] = {};
    for (; i + kSliceLanes <= n; i += kSliceLanes) {
      _Pragma("GCC unroll 1") for (int lane = 0; lane < kSliceLanes; ++lane)
          add_exactly(high[lane], low[lane], x[i + lane]);
    }
    for (int lane = 0; lane < kSliceLanes; ++lane) total.merge({high[lane], low[lane]});
  }
  for (; i < n; ++i) total.add(x[i]);
  return total;
}

i32 integer_like(float);
i64 integer_like(double);

// Floats go as integers of the same order with NaN beyond all, whose extreme takes one instruction.
template <class T, bool kLargest>
FB_INLINE Extreme<T, kLargest> reduce_run(Extreme<T, kLargest> extreme, const T* x, i64 n) {
  constexpr i64 kLanes = kVectorBytes / sizeof(T);
  if constexpr (kFloating<T>) {
    if (n >= kLanes) {
      using Key = decltype(integer_like(T()));
      using Keys = typename Vector<Key, kVectorBytes>::Type;
      const Key magnitude = Min<Key>::start(), nan = Extreme<Key, !kLargest>::start();
      const auto flipped = [&](auto bits) { return bits ^ (bits >> (8 * sizeof(Key) - 1) & magnitude); };
      const auto pick = [](auto a, auto b) { return kLargest ? (a > b ? a : b) : (a < b ? a : b); };
      const auto keys_at = [&](i64 i) {
        typename Vector<T, kVectorBytes>::Type values;
        __builtin_memcpy(&values, x + i, kVectorBytes);
        return values != values ? Keys{} + nan : flipped(Keys(values));
      };
      Keys best = keys_at(n - kLanes);
      for (i64 i = 0; i < n - kLanes; i += kLanes) best = pick(best, keys_at(i));
      return {bit_cast<T>(flipped(join_by_halves<Key, kVectorBytes>(best, pick)))};
    }
  }
  for (i64 i = 0; i < n; ++i) extreme.add(x[i]);
  return extreme;
}

template <class T>
Deviation<T> reduce_run(Deviation<T>, const T* x, i64 n) {
  const T mean = reduce_run(Sum<T>(), x, n).value() / n;
  T squares[kSpan];
  for (i64 i = 0; i < n; ++i) squares[i] = (x[i] - mean) * (x[i] - mean);
  return {T(n), mean, reduce_run(Sum<T>(), squares, n).value()};
}

// One accumulator for each result, with an array for each of its fields.
template <class Accumulator>
struct Fields;

template <class T, bool kPositive>
struct Fields<Sum<T, kPositive>> {
  using Total = typename Sum<T>::Total;
  static constexpr bool kCompensated = Sum<T>::kCompensated;
  alignas(64) Total high[kResults], low[kCompensated ? kResults : 1];

  FB_INLINE Sum<T, kPositive> get(i64 k) const { return {high[k], kCompensated ? low[k] : Total(0)}; }
  FB_INLINE void set(i64 k, const Sum<T, kPositive>& sum) {
    high[k] = sum.high;
    if constexpr (kCompensated) low[k] = sum.low;
  }
};

template <class T, bool kLargest>
struct Fields<Extreme<T, kLargest>> {
  alignas(64) T best[kResults];

  FB_INLINE Extreme<T, kLargest> get(i64 k) const { return {best[k]}; }
  FB_INLINE void set(i64 k, const Extreme<T, kLargest>& extreme) { best[k] = extreme.best; }
};

template <class T>
struct Fields<Deviation<T>> {
  alignas(64) T count[kResults], mean[kResults], squares[kResults];

  FB_INLINE Deviation<T> get(i64 k) const { return {count[k], mean[k], squares[k]}; }
  FB_INLINE void set(i64 k, const Deviation<T>& x) { count[k] = x.count, mean[k] = x.mean, squares[k] = x.squares; }
};

template <class Accumulator>
struct Results : Fields<Accumulator> {
  FB_INLINE void clear(int results) {
    for (i64 k = 0; k < results; ++k) this->set(k, Accumulator());
  }

  FB_INLINE auto value(i64 k) const { return this->get(k).value(); }

  FB_INLINE void merge(i64 k, const Accumulator& other) {
    Accumulator own = this->get(k);
    own.merge(other);
    this->set(k, own);
  }

  void merge(const Results& other, int results) {
    for (i64 k = 0; k < results; ++k) merge(k, other.get(k));
  }

  template <class T>
  __attribute__((noinline)) void add(const T* __restrict__ x, const Tile& tile) {
    const i64 first = tile.first, lines = tile.lines, width = tile.width;
    if (tile.across) return add_across(x, first, tile);
    for (i64 line = 0; line < lines; ++line) merge(first + line, reduce_run(Accumulator(), x + line * width, width));
  }

  template <class T>
  __attribute__((noinline)) void add_across(const T* __restrict__ x, i64 first, const Tile& tile) {
    const i64 lines = tile.lines, width = tile.width;
    for (i64 line = 0; line < lines; ++line, x += width) {
      FB_INDEPENDENT for (i64 i = 0; i < width; ++i) {
        Accumulator own = this->get(first + i);
        own.add(x[i]);
        this->set(first + i, own);
      }
    }
  }
};

}  // namespace fb
