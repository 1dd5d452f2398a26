// Element types, and how they move between memory and registers. Needs no system header, for NVRTC's sake.
#pragma once

#ifdef __CUDACC_RTC__
#define FB_INLINE __forceinline__
#define FB_LIBM(name) ::name
#else
#define FB_INLINE inline __attribute__((always_inline))
#define FB_LIBM(name) __builtin_##name
#endif

// A hook for running kernels under a checker.
#ifndef FB_CHECK_ACCESS
#define FB_CHECK_ACCESS(pointer)
#endif

namespace fb {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using Word = unsigned long long;

template <class To, class From>
FB_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) <= sizeof(From));
  To to;
  FB_LIBM(memcpy)(&to, &from, sizeof(To));
  return to;
}

FB_INLINE float infinity() { return bit_cast<float>(0x7f800000u); }

// Enums, because compilers vectorise integers more readily than structs.
enum class Bool : u8 {};
enum class Half : u16 {};
enum class BFloat16 : u16 {};
enum class E4M3 : u8 {};
enum class E5M2 : u8 {};

template <class T>
FB_INLINE T decode(T stored) {
  return stored;
}

FB_INLINE bool decode(Bool stored) { return u8(stored) != 0; }

FB_INLINE float decode(BFloat16 stored) { return bit_cast<float>(u32(stored) << 16); }

// The value must already be rounded to the stored type.
template <class Stored, class T>
FB_INLINE Stored encode(T value) {
  return Stored(value);
}

template <>
FB_INLINE BFloat16 encode<BFloat16, float>(float value) {
  return BFloat16(bit_cast<u32>(value) >> 16);
}

// For a value that, if it is a NaN, has 16 low bits of zero.
FB_INLINE float round_clear_BFloat16(float value) {
  const u32 bits = bit_cast<u32>(value);
  return bit_cast<float>((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000u);
}

FB_INLINE float round_BFloat16(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return decode(BFloat16(bits));
#else
  return value != value ? bit_cast<float>(0xffff0000u) : round_clear_BFloat16(value);
#endif
}

#ifdef __CUDA_ARCH__

FB_INLINE float decode(Half stored) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(stored)));
  return value;
}

template <>
FB_INLINE Half encode<Half, float>(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return Half(bits);
}

FB_INLINE float round_Half(float value) { return decode(encode<Half>(value)); }

#else

// Compilers do not vectorise the half-precision instructions, so these are branch-free arithmetic.
constexpr i32 kHalfExponentShift = (127 - 15) << 23;

FB_INLINE float decode(Half stored) {
  const i32 magnitude = i32(stored) & 0x7fff;
  const i32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kHalfExponentShift : kHalfExponentShift);
  const i32 subnormal = bit_cast<i32>(float(magnitude) * 0x1p-24f);
  return bit_cast<float>(u32(magnitude < 0x400 ? subnormal : normal) | (u32(stored) & 0x8000) << 16);
}

template <>
FB_INLINE Half encode<Half, float>(float value) {
  const u32 bits = bit_cast<u32>(value);
  const i32 magnitude = bits & 0x7fffffff;
  const i32 subnormal = bit_cast<i32>(bit_cast<float>(magnitude) + 0.5f) & 0x3ff;  // an ulp of 0.5 is 2^-24
  const i32 finite = magnitude < 0x38800000 ? subnormal : (magnitude - kHalfExponentShift) >> 13;
  const i32 special = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  return Half(u32(magnitude >= 0x7f800000 ? special : finite) | (bits >> 16 & 0x8000));
}

FB_INLINE float round_Half(float value) {
  // Adding a number 2^13 times larger leaves 11 significant bits, rounded to nearest even.
  const i32 exponent = bit_cast<i32>(value) & 0x7f800000;
  const i32 floored = exponent < 0x38800000 ? 0x38800000 : exponent;
  const float shifter = bit_cast<float>((floored > 0x47800000 ? 0x47800000 : floored) + (13 << 23));
  const float rounded = (__builtin_fabsf(value) + shifter) - shifter;
  return __builtin_copysignf(rounded > 65504.0f ? infinity() : rounded, value);
}

#endif

// The 8-bit floats, as branch-free arithmetic. E4M3 has no infinity, and what is too large for it becomes NaN.
template <int kFraction, int kBias, int kLargest, bool kHasInfinity>
struct Float8 {
  static constexpr i32 kShift = 23 - kFraction, kRebias = (127 - kBias) << 23, kLeastNormal = kRebias + (1 << 23);
  static constexpr i32 kMost = (kLargest << kShift) + kRebias, kInfinity = 0x7f800000, kNan = 0x7fc00000;

  static FB_INLINE float decode(u32 bits) {
    const i32 magnitude = bits & 0x7f;
    const i32 subnormal = bit_cast<i32>(float(magnitude) * bit_cast<float>(kLeastNormal - (kFraction << 23)));
    const i32 finite = magnitude < (1 << kFraction) ? subnormal : (magnitude << kShift) + kRebias;
    const i32 special = kHasInfinity && magnitude == kLargest + 1 ? kInfinity : kNan;
    return bit_cast<float>(u32(magnitude > kLargest ? special : finite) | (bits & 0x80) << 24);
  }

  static FB_INLINE u32 encode(float value) {
    const i32 magnitude = bit_cast<i32>(value) & 0x7fffffff;
    const float shifter = bit_cast<float>(kLeastNormal + (kShift << 23));
    const i32 subnormal = bit_cast<i32>(bit_cast<float>(magnitude) + shifter) & 0x7f;
    const i32 finite = magnitude < kLeastNormal ? subnormal : (magnitude - kRebias) >> kShift;
    const i32 special = magnitude == kInfinity ? kLargest + 1 : 0x7f;
    return u32(magnitude >= kInfinity ? special : finite) | (bit_cast<u32>(value) >> 24 & 0x80);
  }

  static FB_INLINE float round(float value) {
    const i32 exponent = bit_cast<i32>(value) & kInfinity;
    const i32 floored = exponent < kLeastNormal ? kLeastNormal : exponent;
    const float shifter = bit_cast<float>((floored > 0x47800000 ? 0x47800000 : floored) + (kShift << 23));
    const float rounded = (FB_LIBM(fabsf)(value) + shifter) - shifter;
    const float beyond = bit_cast<float>(kHasInfinity ? i32(kInfinity) : i32(kNan));
    return FB_LIBM(copysignf)(rounded > bit_cast<float>(i32(kMost)) ? beyond : rounded, value);
  }
};

#define FB_FLOAT8(Name, ...)                                                               \
  FB_INLINE float decode(Name stored) { return Float8<__VA_ARGS__>::decode(u32(stored)); } \
  FB_INLINE float round_##Name(float value) { return Float8<__VA_ARGS__>::round(value); }  \
  template <>                                                                              \
  FB_INLINE Name encode<Name, float>(float value) {                                        \
    return Name(Float8<__VA_ARGS__>::encode(value));                                       \
  }
FB_FLOAT8(E4M3, 3, 7, 0x7e, false)
FB_FLOAT8(E5M2, 2, 15, 0x7b, true)

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T re, im;
  Complex() = default;
  FB_INLINE Complex(T real, T imag = 0) : re(real), im(imag) {}
};

template <class Stored>
FB_INLINE auto uniform(Word address) {
  const Stored* const pointer = reinterpret_cast<const Stored*>(address);
  FB_CHECK_ACCESS(pointer);
  return decode(*pointer);
}

template <class Stored>
FB_INLINE auto by_value(Word bits) {
  return decode(bit_cast<Stored>(bits));
}

// A list is its length, then addresses. It lies at an offset into `extra` or, if long, at an address of its own.
FB_INLINE const Word* list_at(const Word* extra, Word word) {
#ifdef FB_CUDA_SOURCE
  if (word > 0xffff) return reinterpret_cast<const Word*>(word);
#endif
  return extra + word;
}

// A null address means that this tensor's result is not wanted.
template <class Stored, class T>
FB_INLINE void store_uniform(Word address, T value) {
  if (!address) return;
  Stored* const pointer = reinterpret_cast<Stored*>(address);
  FB_CHECK_ACCESS(pointer);
  *pointer = encode<Stored>(value);
}

}  // namespace fb
