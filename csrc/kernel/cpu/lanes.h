// Feeds tiles to accumulators: in interleaved lanes, as many on every machine, which are then joined as a tree.
#pragma once

#include "cpu/kernel.h"
#include "reduce.h"

namespace fb {

constexpr int kRunning = 32;

// Fills the tile's last slice with `neutral` first.
template <class T, class Step>
FB_INLINE void for_each_lane(T* x, int n, T neutral, Step step) {
  for (int i = n; i % kRunning != 0; ++i) x[i] = neutral;
  for (int slice = 0; slice < n; slice += kRunning) {
    const T* const values = x + slice;
    _Pragma("GCC unroll 4") for (int lane = 0; lane < kRunning; ++lane) step(lane, values[lane]);
  }
}

template <int kWidth = kRunning / 2, class Join>
FB_INLINE void join_lanes(Join join) {
  _Pragma("GCC unroll 1") for (int lane = 0; lane < kWidth; ++lane) join(lane, lane + kWidth);
  if constexpr (kWidth > 1) join_lanes<kWidth / 2>(join);
}

template <class Accumulator>
struct Lanes;

template <class T, bool kPositive>
struct Lanes<Sum<T, kPositive>> {
  using Total = typename Sum<T>::Total;
  static constexpr bool kCompensated = Sum<T>::kCompensated;
  Total high[kRunning] = {}, low[kCompensated ? kRunning : 1] = {};

  FB_INLINE void add(T* __restrict__ x, int n) {
    if (kPositive && !kCompensated && n == 4 * kRunning) {
      for (int lane = 0; lane < kRunning; ++lane) {
        high[lane] += (x[lane] + x[lane + kRunning]) + (x[lane + 2 * kRunning] + x[lane + 3 * kRunning]);
      }
      return;
    }
    for_each_lane(x, n, T(0), [&](int lane, T value) {
      if constexpr (kCompensated) {
        add_exactly(high[lane], low[lane], value);
      } else {
        high[lane] += value;
      }
    });
  }

  FB_INLINE Sum<T, kPositive> join() {
    join_lanes([&](int lane, int other) {
      if constexpr (kCompensated) {
        low[lane] += low[other];
        add_exactly(high[lane], low[lane], high[other]);
      } else {
        high[lane] += high[other];
      }
    });
    return {high[0], low[0]};
  }
};

template <class T, bool kLargest>
struct Lanes<Extreme<T, kLargest>> {
  using Result = Extreme<T, kLargest>;
  T best[kRunning];

  FB_INLINE Lanes() {
    for (T& lane : best) lane = Result::start();
  }

  FB_INLINE void add(T* __restrict__ x, int n) {
    for_each_lane(x, n, Result::start(), [&](int lane, T value) { best[lane] = Result::pick(best[lane], value); });
  }

  FB_INLINE Result join() {
    join_lanes([&](int lane, int other) { best[lane] = Result::pick(best[lane], best[other]); });
    return {best[0]};
  }
};

// Two passes over a few tiles at a time.
template <class T>
struct Lanes<Deviation<T>> {
  static constexpr int kHeld = 4 * kTile;
  Deviation<T> result;
  int count = 0;
  alignas(64) T held[kHeld];

  FB_INLINE void add(const T* __restrict__ x, int n) {
    T* const free = held + count;
    for (int i = 0; i < n; ++i) free[i] = x[i];
    if ((count += n) > kHeld - kTile) join();
  }

  Deviation<T> join() {
    if (count == 0) return result;
    const T mean = sum() / count;
    for (int i = 0, n = count; i < n; ++i) held[i] = (held[i] - mean) * (held[i] - mean);
    result.merge({T(count), mean, sum()});
    count = 0;
    return result;
  }

  T sum() {
    Lanes<Sum<T>> lanes;
    lanes.add(held, count);
    return lanes.join().value();
  }
};

}  // namespace fb
