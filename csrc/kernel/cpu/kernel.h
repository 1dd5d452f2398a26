// What generated CPU kernels add to the scalar functions: the same work on whole tiles.
#pragma once

#include "scalar.h"

#define FB_EXPORT extern "C" __attribute__((visibility("default")))

// The planner has proved that no two operands of a loop overlap where one is written.
#ifdef __clang__
#define FB_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define FB_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace fb {

// Short enough that the processor overlaps one tile's loads with the last one's arithmetic.
constexpr int kTile = 128;

// The hardware's own prefetcher stops at the end of each page.
template <class T>
FB_INLINE void prefetch_beyond(const T* tile, int n) {
  for (int byte = 0; byte < n * int(sizeof(T)); byte += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(tile) + 2048 + byte);
}

// An operand that has one value for a whole run.
template <class T>
struct Splat {
  const T value;
  FB_INLINE explicit Splat(T value) : value(value) {}
  FB_INLINE T operator[](i64) const { return value; }
};

template <class T>
FB_INLINE void prefetch_beyond(Splat<T>, int) {}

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
constexpr int kVectorBytes = 16;
#endif

FB_SLEEF(pow, u10, 2)

template <class T>
void pow_number_tile(T* __restrict__ out, int n, const T* x, T rounded_exponent, double exponent) {
  const bool special = with_power_formula<T>(exponent, [&](auto formula) {
    for (int i = 0; i < n; ++i) out[i] = formula(x[i]);
  });
  if (!special) pow_tile(out, n, x, rounded_exponent);
}

}  // namespace fb
