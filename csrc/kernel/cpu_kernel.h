// What generated CPU kernels add to the scalar functions: the same work on whole tiles.
#pragma once

#include "reduce.h"

#define FB_EXPORT extern "C" __attribute__((visibility("default")))

// The planner has proved that no two operands of a loop overlap where one is written.
#ifdef __clang__
#define FB_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define FB_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace fb {

constexpr int kTile = 512;

// An argument of a tile function is a tile, or one value for all elements.
template <class T>
FB_INLINE T element(const T* tile, int i) {
  return tile[i];
}
FB_INLINE float element(float value, int) { return value; }
FB_INLINE double element(double value, int) { return value; }

#define FB_NO_SLEEF(name)                                               \
  template <class T, class... Args>                                     \
  void name##_tile(T* out, int n, Args... args) {                       \
    for (int i = 0; i < n; ++i) out[i] = fb::name(element(args, i)...); \
  }

#ifdef __AVX2__

#ifdef __AVX512F__
#define FB_SLEEF(name, accuracy, arity) \
  FB_SLEEF_AS(name, Sleef_##name##f16_##accuracy, Sleef_##name##d8_##accuracy, arity)
constexpr int kVectorBytes = 64;
#else
#define FB_SLEEF(name, accuracy, arity) \
  FB_SLEEF_AS(name, Sleef_##name##f8_##accuracy, Sleef_##name##d4_##accuracy, arity)
constexpr int kVectorBytes = 32;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));

// Lanes past the end repeat the last element: stale ones could send Sleef down its slow paths.
template <class Vector, class Arg>
FB_INLINE Vector lanes(Arg arg, int i, int n) {
  constexpr int kLanes = sizeof(Vector) / sizeof(element(arg, 0));
  Vector vector;
  if (i + kLanes <= n) {
    for (int lane = 0; lane < kLanes; ++lane) vector[lane] = element(arg, i + lane);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) vector[lane] = element(arg, minimum(i + lane, n - 1));
  }
  return vector;
}

template <class T, class Vector, class... Parameters, class... Args>
FB_INLINE void map_tile(Vector (*function)(Parameters...), T* out, int n, Args... args) {
  for (int i = 0; i < n; i += sizeof(Vector) / sizeof(T)) {
    const Vector result = function(lanes<Vector>(args, i, n)...);
    __builtin_memcpy(out + i, &result, sizeof(result));
  }
}

#define FB_PARAMETERS_1(Vector) Vector
#define FB_PARAMETERS_2(Vector) Vector, Vector
#define FB_SLEEF_AS(name, for_floats, for_doubles, arity)         \
  extern "C" Floats for_floats(FB_PARAMETERS_##arity(Floats));    \
  extern "C" Doubles for_doubles(FB_PARAMETERS_##arity(Doubles)); \
  template <class... Args>                                        \
  void name##_tile(float* out, int n, Args... args) {             \
    map_tile(for_floats, out, n, args...);                        \
  }                                                               \
  template <class... Args>                                        \
  void name##_tile(double* out, int n, Args... args) {            \
    map_tile(for_doubles, out, n, args...);                       \
  }

#else
#define FB_SLEEF(name, accuracy, arity) FB_NO_SLEEF(name)
#endif

FB_SLEEF(pow, u10, 2)

template <class T>
void pow_number_tile(T* __restrict__ out, int n, const T* x, T rounded_exponent, double exponent) {
  const bool special = with_power_formula<T>(exponent, [&](auto formula) {
    for (int i = 0; i < n; ++i) out[i] = formula(x[i]);
  });
  if (!special) pow_tile(out, n, x, rounded_exponent);
}

// A tile is reduced in this many interleaved lanes, on every machine, and then the lanes are joined as a tree.
constexpr int kRunning = 32;

// Fills the tile's last row, and returns the length with it.
template <class T>
FB_INLINE int pad(T* x, int n, T neutral) {
  const int padded = (n + kRunning - 1) / kRunning * kRunning;
  for (int i = n; i < padded; ++i) x[i] = neutral;
  return padded;
}

template <int kWidth = kRunning / 2, class Join>
FB_INLINE void join_lanes(Join join) {
  _Pragma("GCC unroll 1") for (int lane = 0; lane < kWidth; ++lane) join(lane, lane + kWidth);
  if constexpr (kWidth > 1) join_lanes<kWidth / 2>(join);
}

template <class Step>
FB_INLINE void for_each_lane(int n, Step step) {
  for (int row = 0; row < n; row += kRunning) {
    _Pragma("GCC unroll 4") for (int lane = 0; lane < kRunning; ++lane) step(lane, row + lane);
  }
}

template <class T>
void add_tile(Sum<T>& sum, T* __restrict__ x, int n) {
  using Total = typename Sum<T>::Total;
  n = pad(x, n, T(0));
  Total high[kRunning] = {};
  if constexpr (sizeof(T) < sizeof(Total) || !kFloating<T>) {
    for_each_lane(n, [&](int lane, int i) { high[lane] += x[i]; });
    join_lanes([&](int lane, int other) { high[lane] += high[other]; });
    sum.add(high[0]);
  } else {
    Total low[kRunning] = {};
    for_each_lane(n, [&](int lane, int i) { add_exactly(high[lane], low[lane], x[i]); });
    join_lanes([&](int lane, int other) {
      low[lane] += low[other];
      add_exactly(high[lane], low[lane], high[other]);
    });
    sum.merge({high[0], low[0]});
  }
}

template <class T, bool kLargest>
void add_tile(Extreme<T, kLargest>& extreme, T* __restrict__ x, int n) {
  T best[kRunning];
  for (T& lane : best) lane = extreme.best;
  for_each_lane(pad(x, n, extreme.best), [&](int lane, int i) { best[lane] = extreme.pick(best[lane], x[i]); });
  join_lanes([&](int lane, int other) { best[lane] = extreme.pick(best[lane], best[other]); });
  extreme.best = best[0];
}

template <class T>
void add_tile(Deviation<T>& deviation, T* x, int n) {
  Sum<T> sum, squares;
  add_tile(sum, x, n);
  const T mean = sum.value() / n;
  T distances[kTile];
  for (int i = 0; i < n; ++i) distances[i] = (x[i] - mean) * (x[i] - mean);
  add_tile(squares, distances, n);
  deviation.merge({T(n), mean, squares.value()});
}

}  // namespace fb
