// Accumulators. They are merged in a fixed order, so a result does not depend on scheduling.
#pragma once

#include "scalar.h"

namespace fb {

// Adds `x` to `high` and gathers the rounding error in `low`.
template <class T>
FB_INLINE void add_exactly(T& high, T& low, T x) {
  const T sum = high + x;
  if constexpr (kFloating<T>) {
    const T fraction = sum - high;
    low += (high - (sum - fraction)) + (x - fraction);
  }
  high = sum;
}

// Most GPUs are slow at double, and a compensated float is nearly as good.
template <class T>
struct Running {
  using Type = T;
};
#ifndef FB_CUDA_SOURCE
template <>
struct Running<float> {
  using Type = double;
};
#endif

template <class T, bool kPositive = false>
struct Sum {
  using Total = typename Running<T>::Type;
  // Whether a run of additions needs its error term too. A total that is wider than its terms does not.
  static constexpr bool kCompensated = kFloating<T> && sizeof(T) == sizeof(Total);
  Total high = 0, low = 0;

  FB_INLINE void add(Total x) { add_exactly(high, low, x); }
  FB_INLINE void merge(const Sum& other) {
    add(other.high);
    low += other.low;
  }
  // Past an infinity the error term is NaN.
  FB_INLINE T value() const { return T(high - high == 0 ? high + low : high); }
};

// With no cancellation, the CPU may add floats in fours before it widens them, which costs more than adding does.
template <class T>
using Magnitudes = Sum<T, true>;

template <class T, bool kLargest>
struct Extreme {
  T best = start();

  static FB_INLINE T start() {
    if constexpr (kFloating<T>) {
      return kLargest ? -infinity() : infinity();
    } else {
      const T least = kSigned<T> ? T(Word(1) << (8 * sizeof(T) - 1)) : T(0);
      return kLargest ? least : T(~least);
    }
  }
  static FB_INLINE T pick(T a, T b) { return kLargest ? maximum(a, b) : minimum(a, b); }
  FB_INLINE void add(T x) { best = pick(best, x); }
  FB_INLINE void merge(const Extreme& other) { add(other.best); }
  FB_INLINE T value() const { return best; }
};

template <class T>
using Max = Extreme<T, true>;
template <class T>
using Min = Extreme<T, false>;

// The sum of squared distances from the mean, by Chan's pairwise update.
template <class T>
struct Deviation {
  T count = 0, mean = 0, squares = 0;

  FB_INLINE void add(T x) { merge({1, x, x - x}); }
  FB_INLINE void merge(const Deviation& other) {
    if (other.count == 0) return;
    const T total = count + other.count, distance = other.mean - mean, fraction = other.count / total;
    squares += other.squares + distance * (distance * count * fraction);
    mean += distance * fraction;
    count = total;
  }
  FB_INLINE T value() const { return squares; }
};

// For GPUs. The mean is kept as a distance from the first value, so a large one does not use up a float's digits.
template <>
struct Deviation<float> {
  float count = 0, origin = 0, mean = 0, squares = 0;

  FB_INLINE void add(float x) { merge({1, x, 0, x - x}); }
  FB_INLINE void merge(const Deviation& other) {
    if (other.count == 0) return;
    if (count == 0) origin = other.origin;
    const float total = count + other.count, distance = (other.origin - origin) + (other.mean - mean);
#ifdef __CUDA_ARCH__
    const float fraction = __fdividef(other.count, total);  // within 2 ulp, and no subroutine
#else
    const float fraction = other.count / total;
#endif
    squares += other.squares + distance * (distance * count * fraction);
    mean += distance * fraction;
    count = total;
  }
  FB_INLINE float value() const { return squares; }
};

}  // namespace fb
