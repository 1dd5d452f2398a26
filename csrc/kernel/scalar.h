// The functions that the op table's definitions call. Contraction is off, so an FMA happens only where it is named.
#pragma once

#include "types.h"

#define FB_MATH(name)                             \
  template <class... Rest>                        \
  FB_INLINE float name(float x, Rest... rest) {   \
    return FB_LIBM(name##f)(x, rest...);          \
  }                                               \
  template <class... Rest>                        \
  FB_INLINE double name(double x, Rest... rest) { \
    return FB_LIBM(name)(x, rest...);             \
  }

namespace fb {

FB_MATH(sqrt)
FB_MATH(ceil)
FB_MATH(floor)
FB_MATH(trunc)
FB_MATH(rint)
FB_MATH(copysign)
FB_MATH(fabs)
FB_MATH(pow)

template <class T>
constexpr bool kFloating = T(0.5) != T(0) && T(2) != T(1);

template <class T>
constexpr bool kSigned = T(-1) < T(0);

template <class T>
FB_INLINE T abs(T x) {
  if constexpr (kFloating<T>) {
    return fb::fabs(x);
  } else {
    return x < 0 ? T(Word(0) - Word(x)) : x;
  }
}

template <class T>
FB_INLINE Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.re + b.re, a.im + b.im};
}

template <class T>
FB_INLINE Complex<T> operator-(Complex<T> a, Complex<T> b) {
  return {a.re - b.re, a.im - b.im};
}

template <class T>
FB_INLINE Complex<T> operator-(Complex<T> a) {
  return {-a.re, -a.im};
}

template <class T>
FB_INLINE Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

// Smith's method: scaling by the divisor's larger part avoids overflow.
template <class T>
FB_INLINE Complex<T> operator/(Complex<T> a, Complex<T> b) {
  if (b.re == 0 && b.im == 0) return {a.re / T(0), a.im / T(0)};
  if (abs(b.re) >= abs(b.im)) {
    const T ratio = b.im / b.re, scale = 1 / (b.re + b.im * ratio);
    return {(a.re + a.im * ratio) * scale, (a.im - a.re * ratio) * scale};
  }
  const T ratio = b.re / b.im, scale = 1 / (b.im + b.re * ratio);
  return {(a.re * ratio + a.im) * scale, (a.im * ratio - a.re) * scale};
}

template <class T>
FB_INLINE bool operator==(Complex<T> a, Complex<T> b) {
  return (a.re == b.re) & (a.im == b.im);
}

template <class T>
FB_INLINE bool operator!=(Complex<T> a, Complex<T> b) {
  return !(a == b);
}

template <class T>
FB_INLINE T fma(T a, T b, T c) {
  return T(a * b + c);
}

// ATen fuses only where the hardware does.
#if defined(__CUDACC_RTC__) || defined(__FMA__) || defined(__aarch64__)
FB_INLINE float fma(float a, float b, float c) { return FB_LIBM(fmaf)(a, b, c); }
FB_INLINE double fma(double a, double b, double c) { return FB_LIBM(fma)(a, b, c); }
#endif

#ifdef __CUDACC_RTC__
FB_MATH(rsqrt)
#else
template <class T>
FB_INLINE T rsqrt(T x) {
  return 1 / fb::sqrt(x);
}
#endif

template <class T>
FB_INLINE T sign(T x) {
  return x > 0 ? T(1) : x < 0 ? T(-1) : T(0);
}

// NaN wins, whichever side it is on.
template <class T>
FB_INLINE T maximum(T a, T b) {
  const T larger = a > b ? a : b;
  return a != a ? a : larger;
}

template <class T>
FB_INLINE T minimum(T a, T b) {
  const T smaller = a < b ? a : b;
  return a != a ? a : smaller;
}

// Division by 0, and of the least integer by -1, would trap.
template <class T>
FB_INLINE T trunc_divide(T a, T b) {
  if (kSigned<T> && b == T(-1)) return T(Word(0) - Word(a));
  return b == 0 ? T(0) : T(a / b);
}

template <class T>
FB_INLINE T fmod(T a, T b) {
  return b == 0 || (kSigned<T> && b == T(-1)) ? T(0) : T(a % b);
}

FB_INLINE float fmod(float a, float b) { return FB_LIBM(fmodf)(a, b); }
FB_INLINE double fmod(double a, double b) { return FB_LIBM(fmod)(a, b); }

// True where truncating and flooring division differ.
template <class T>
FB_INLINE bool signs_differ(T rest, T divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

template <class T>
FB_INLINE T remainder(T a, T b) {
  const T rest = fb::fmod(a, b);
  return signs_differ(rest, b) ? T(rest + b) : rest;
}

template <class T>
FB_INLINE T floor_divide(T a, T b) {
  return T(trunc_divide(a, b) - signs_differ(fb::fmod(a, b), b));
}

// Python's float floor division, from (a - rest) / b and a / b.
template <class T>
FB_INLINE T floor_quotient(T whole, T plain, T rest, T b) {
  if (b == 0) return plain;
  const T quotient = signs_differ(rest, b) ? whole - 1 : whole;
  if (quotient == 0) return fb::copysign(T(0), plain);
  const T floored = fb::floor(quotient);
  return quotient - floored > T(0.5) ? floored + 1 : floored;
}

template <class T, class Exponent>
FB_INLINE T int_pow(T base, Exponent exponent) {
  if (exponent < 0) return base == 1 || (base == -1 && exponent % 2 == 0) ? T(1) : base == -1 ? base : T(0);
  Word result = 1;
  for (Word square = Word(base); exponent != 0; exponent /= 2, square *= square) {
    if (exponent % 2) result *= square;
  }
  return T(result);
}

// Calls `apply` with the formula that ATen uses for this exponent. False if it has none.
template <class T, class Apply>
FB_INLINE bool with_power_formula(double exponent, Apply apply) {
  if (exponent == 2) return apply([](T x) { return x * x; }), true;
  if (exponent == 3) return apply([](T x) { return x * x * x; }), true;
  if (exponent == 1) return apply([](T x) { return x; }), true;
  if (exponent == 0.5) return apply([](T x) { return fb::sqrt(x); }), true;
  if (exponent == -0.5) return apply([](T x) { return fb::rsqrt(x); }), true;
  if (exponent == -1) return apply([](T x) { return 1 / x; }), true;
  if (exponent == -2) return apply([](T x) { return 1 / (x * x); }), true;
  return false;
}

template <class T>
FB_INLINE T pow_number(T x, T rounded_exponent, double exponent) {
  T result = 0;
  const bool special = with_power_formula<T>(exponent, [&](auto formula) { result = formula(x); });
  return special ? result : fb::pow(x, rounded_exponent);
}

template <class T>
FB_INLINE T left_shift(T a, T b) {
  return b < 0 || b >= T(8 * sizeof(T)) ? T(0) : T(Word(a) << b);
}

template <class T>
FB_INLINE T right_shift(T a, T b) {
  return b < 0 || b >= T(8 * sizeof(T)) ? T(a < 0 ? -1 : 0) : T(a >> b);
}

}  // namespace fb
