// For CPU kernels with rows: cuts a piece into tiles, spreads results over a tile, and reduces a tile into results.
// The order in which one result meets its elements does not depend on which others share its piece.
#pragma once

#include "cpu_kernel.h"
#include "cpu_piece.h"
#include "reduce.h"

namespace fb {

constexpr int kSpan = 512, kSlack = 64;

// Several whole lines of a piece, or a part of one. A line is a row or, across, one element of each result.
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

  const bool across;
  int start = 0, first = 0, lines = 0, width = 0;

 private:
  const int base_, all_lines_, whole_, most_lines_;
  int line_ = 0, column_ = 0;
};

// May write kSlack elements past the tile.
template <class T>
FB_INLINE void spread(T* __restrict__ out, const T* results, const Tile& tile) {
  constexpr int kStep = 64 / sizeof(T);
  for (int line = 0; line < tile.lines; ++line, out += tile.width) {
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

constexpr int kRowLanes = 16;

FB_INLINE Sum<float> reduce_run(Sum<float>, const float* x, int n) {
  using Eight = float __attribute__((vector_size(32), aligned(4)));
  using Wide = double __attribute__((vector_size(64)));
  using Four = double __attribute__((vector_size(32)));
  double total = 0;
  int i = 0;
  if (n >= kRowLanes) {
    Wide even = {}, odd = {};
    for (; i + kRowLanes <= n; i += kRowLanes) {
      even += __builtin_convertvector(*reinterpret_cast<const Eight*>(x + i), Wide);
      odd += __builtin_convertvector(*reinterpret_cast<const Eight*>(x + i + 8), Wide);
    }
    even += odd;
    const Four four = Four{even[0], even[1], even[2], even[3]} + Four{even[4], even[5], even[6], even[7]};
    total = (four[0] + four[2]) + (four[1] + four[3]);
  }
  _Pragma("GCC unroll 1") for (; i < n; ++i) total += x[i];
  return {total, 0};
}

template <class T>
FB_INLINE Sum<T> reduce_run(Sum<T> total, const T* x, int n) {
  int i = 0;
  if (kFloating<T> && n >= 2 * kRowLanes) {
    T high[kRowLanes] = {}, low[kRowLanes] = {};
    for (; i + kRowLanes <= n; i += kRowLanes) {
      _Pragma("GCC unroll 1") for (int lane = 0; lane < kRowLanes; ++lane)
          add_exactly(high[lane], low[lane], x[i + lane]);
    }
    for (int lane = 0; lane < kRowLanes; ++lane) total.merge({high[lane], low[lane]});
  }
  for (; i < n; ++i) total.add(x[i]);
  return total;
}

i32 integer_like(float);
i64 integer_like(double);

// Compilers vectorise the extreme of integers, so floats go as integers of the same order, with NaN beyond all.
template <class T, bool kLargest>
FB_INLINE Extreme<T, kLargest> reduce_run(Extreme<T, kLargest> extreme, const T* x, int n) {
  if constexpr (kFloating<T>) {
    using Key = decltype(integer_like(T()));
    using Keys = Extreme<Key, kLargest>;
    const Key magnitude = Min<Key>::start(), nan = Extreme<Key, !kLargest>::start();
    const auto flipped = [&](Key bits) { return bits ^ (bits >> (8 * sizeof(Key) - 1) & magnitude); };
    Key best = Keys::start();
    for (int i = 0; i < n; ++i) best = Keys::pick(best, x[i] != x[i] ? nan : flipped(bit_cast<Key>(x[i])));
    return {bit_cast<T>(flipped(best))};
  } else {
    for (int i = 0; i < n; ++i) extreme.add(x[i]);
    return extreme;
  }
}

template <class T>
Deviation<T> reduce_run(Deviation<T>, const T* x, int n) {
  const T mean = reduce_run(Sum<T>(), x, n).value() / n;
  T squares[kSpan];
  for (int i = 0; i < n; ++i) squares[i] = (x[i] - mean) * (x[i] - mean);
  return {T(n), mean, reduce_run(Sum<T>(), squares, n).value()};
}

// One accumulator for each result, with an array for each of its fields.
template <class Accumulator>
struct Fields;

template <class T>
struct Fields<Sum<T>> {
  using Total = typename Sum<T>::Total;
  static constexpr bool kCompensated = kFloating<T> && sizeof(T) == sizeof(Total);
  alignas(64) Total high[kResults], low[kCompensated ? kResults : 1];

  FB_INLINE Sum<T> get(int k) const { return {high[k], kCompensated ? low[k] : Total(0)}; }
  FB_INLINE void set(int k, const Sum<T>& sum) {
    high[k] = sum.high;
    if constexpr (kCompensated) low[k] = sum.low;
  }
};

template <class T, bool kLargest>
struct Fields<Extreme<T, kLargest>> {
  alignas(64) T best[kResults];

  FB_INLINE Extreme<T, kLargest> get(int k) const { return {best[k]}; }
  FB_INLINE void set(int k, const Extreme<T, kLargest>& extreme) { best[k] = extreme.best; }
};

template <class T>
struct Fields<Deviation<T>> {
  alignas(64) T count[kResults], mean[kResults], squares[kResults];

  FB_INLINE Deviation<T> get(int k) const { return {count[k], mean[k], squares[k]}; }
  FB_INLINE void set(int k, const Deviation<T>& x) { count[k] = x.count, mean[k] = x.mean, squares[k] = x.squares; }
};

template <class Accumulator>
struct Results : Fields<Accumulator> {
  FB_INLINE void clear(int results) {
    for (int k = 0; k < results; ++k) this->set(k, Accumulator());
  }

  FB_INLINE auto value(int k) const { return this->get(k).value(); }

  FB_INLINE void merge(int k, const Accumulator& other) {
    Accumulator own = this->get(k);
    own.merge(other);
    this->set(k, own);
  }

  void merge(const Results& other, int results) {
    for (int k = 0; k < results; ++k) merge(k, other.get(k));
  }

  template <class T>
  __attribute__((noinline)) void add(const T* __restrict__ x, const Tile& tile) {
    const int first = tile.first, lines = tile.lines, width = tile.width;
    if (!tile.across) {
      for (int line = 0; line < lines; ++line) merge(first + line, reduce_run(Accumulator(), x + line * width, width));
      return;
    }
    for (int line = 0; line < lines; ++line, x += width) {
      FB_INDEPENDENT for (int i = 0; i < width; ++i) {
        Accumulator own = this->get(first + i);
        own.add(x[i]);
        this->set(first + i, own);
      }
    }
  }
};

}  // namespace fb
