// The instructions on floats, and conversions. The host's own arithmetic runs them, in the instruction's rounding mode.
#pragma once

#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdint>

#include "integers.h"

namespace ptx {

// Holds while it lives. The compiler keeps arithmetic inside, since that reads and writes the thread's registers.
class RoundingMode {
 public:
  explicit RoundingMode(const Step& step) : rounding_(step.form.rounding) {
    constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
    if (rounding_ != kNearest) std::fesetround(kModes[rounding_]);
  }
  ~RoundingMode() {
    if (rounding_ != kNearest) std::fesetround(FE_TONEAREST);
  }

 private:
  const Rounding rounding_;
};

// A float of 16 bits. This is written from the format's definition, and shares nothing with the kernels' conversions.
struct HalfFormat {
  explicit HalfFormat(Kind kind) : fraction(kind == kFloat ? 10 : 7), bias(kind == kFloat ? 15 : 127) {}

  double decode(Word bits) const {
    const int magnitude = bits & 0x7fff, exponent = std::max(magnitude >> fraction, 1);
    const double finite = std::ldexp(magnitude - ((exponent - 1) << fraction), exponent - bias - fraction);
    const double value = magnitude < infinity() ? finite : magnitude == infinity() ? INFINITY : NAN;
    return bits & 0x8000 ? -value : value;
  }

  // Rounds to the nearest. A significand that rounds up to a power of two carries into the exponent.
  Word encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    const int exponent = std::clamp(std::ilogb(value), 1 - bias, bias);
    const double significand = std::nearbyint(std::ldexp(std::fabs(value), fraction - exponent));
    const double magnitude = std::min<double>(((exponent + bias - 1) << fraction) + significand, infinity());
    return Word(magnitude) | Word(std::signbit(value)) << 15;
  }

  int infinity() const { return (2 * bias + 1) << fraction; }

  const int fraction, bias;
};

template <class F>
static F flushed(F value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(F(0), value) : value;
}

static float read_single(const Step& step, int at) {
  const float value = std::bit_cast<float>(uint32_t(step.word(at)));
  return step.form.ftz ? flushed(value) : value;
}

// A double holds every float of every type.
static double read_float(const Step& step, int at) {
  const Type type = step.form.type;
  if (type.bits == 16) return HalfFormat(type.kind).decode(step.word(at));
  return type.bits == 32 ? read_single(step, at) : std::bit_cast<double>(step.word(at));
}

// Below double precision a GPU gives one NaN, which has every bit set but the sign, and passes on no operand's.
static void write_float(const Step& step, double value, Type type) {
  if (step.form.saturates) value = value > 0 ? std::min(value, 1.0) : 0.0;
  if (type.bits == 16) return step.write(0, HalfFormat(type.kind).encode(value), type);
  if (type.bits == 64) return step.write(0, std::bit_cast<Word>(value), type);
  const float single = step.form.ftz ? flushed(float(value)) : float(value);
  step.write(0, std::isnan(single) ? 0x7fffffff : std::bit_cast<uint32_t>(single), type);
}

// `formula` is given a function that reads an operand, as a float or a double.
template <class Formula>
static void compute(const Step& step, Formula formula) {
  const RoundingMode mode(step);
  if (step.form.type.bits == 32) {
    write_float(step, formula([&](int at) { return read_single(step, at); }), step.form.type);
  } else {
    write_float(step, formula([&](int at) { return read_float(step, at); }), step.form.type);
  }
}

void add_floats(const Step& step) {
  compute(step, [](auto x) { return x(1) + x(2); });
}
void subtract_floats(const Step& step) {
  compute(step, [](auto x) { return x(1) - x(2); });
}
void multiply_floats(const Step& step) {
  compute(step, [](auto x) { return x(1) * x(2); });
}
void fused_multiply_add(const Step& step) {
  compute(step, [](auto x) { return std::fma(x(1), x(2), x(3)); });
}
void divide_floats(const Step& step) {
  compute(step, [](auto x) { return x(1) / x(2); });
}
void reciprocal(const Step& step) {
  compute(step, [](auto x) { return 1 / x(1); });
}
void square_root(const Step& step) {
  compute(step, [](auto x) { return std::sqrt(x(1)); });
}

// These results are exact as doubles, or else approximate by definition.
static void give_float(const Step& step, double value) { write_float(step, value, step.form.type); }

void absolute_float(const Step& step) { give_float(step, std::fabs(read_float(step, 1))); }
void negate_float(const Step& step) { give_float(step, -read_float(step, 1)); }
void reciprocal_root(const Step& step) {
  give_float(step, 1 / std::sqrt(static_cast<long double>(read_float(step, 1))));
}
void power_of_two(const Step& step) { give_float(step, std::exp2(read_float(step, 1))); }
void binary_logarithm(const Step& step) { give_float(step, std::log2(read_float(step, 1))); }
void sine(const Step& step) { give_float(step, std::sin(read_float(step, 1))); }
void cosine(const Step& step) { give_float(step, std::cos(read_float(step, 1))); }

// It multiplies by the reciprocal, which is zero for a divisor above 2^126.
void divide_approximately(const Step& step) {
  const double divisor = read_float(step, 2);
  // A subnormal divisor is scaled first, so its reciprocal does not overflow.
  const double factor = std::fabs(divisor) < 0x1p-126 ? 1 / divisor : flushed(float(1 / divisor));
  give_float(step, read_float(step, 1) * factor);
}

// These read and write only the high word of a double. Library code refines such a first guess.
template <class Formula>
static void compute_coarsely(const Step& step, Formula formula) {
  constexpr Word kHighWord = 0xffffffff00000000, kNan = 0x7fffffff00000000;
  const double value = flushed(formula(flushed(std::bit_cast<double>(step.word(1) & kHighWord))));
  step.give(std::isnan(value) ? kNan : std::bit_cast<Word>(value) & kHighWord);
}

void coarse_reciprocal(const Step& step) {
  compute_coarsely(step, [](double x) { return 1 / x; });
}
void coarse_reciprocal_root(const Step& step) {
  compute_coarsely(step, [](double x) { return 1 / std::sqrt(x); });
}

// A NaN loses to a number, and -0 lies below +0.
static double least(double a, double b) { return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? a : b; }

void minimum_float(const Step& step) { give_float(step, least(read_float(step, 1), read_float(step, 2))); }
void maximum_float(const Step& step) { give_float(step, -least(-read_float(step, 1), -read_float(step, 2))); }

// The sign is the first operand's, which is the other way round than in C.
void copy_sign(const Step& step) {
  const Word sign = Word(1) << (step.form.type.bits - 1);
  step.give((step.word(1) & sign) | (step.word(2) & ~sign));
}

void compare_floats(const Step& step) { give_comparison(step, read_float(step, 1), read_float(step, 2)); }

void convert_float(const Step& step) {
  const RoundingMode mode(step);
  write_float(step, read_float(step, 1), step.form.result);
}

void round_to_integral(const Step& step) {
  const RoundingMode mode(step);
  write_float(step, std::nearbyint(read_float(step, 1)), step.form.result);
}

// A long double holds the integer exactly, so it is rounded once.
void integer_to_float(const Step& step) {
  const RoundingMode mode(step);
  const long double value = step.integer(1);
  write_float(step, step.form.result.bits == 32 ? float(value) : double(value), step.form.result);
}

// It clamps to the result's range. A NaN gives 0, or only the highest bit if either type has 64 bits.
void float_to_integer(const Step& step) {
  const RoundingMode mode(step);
  const Type type = step.form.result;
  const double value = std::nearbyint(read_float(step, 1));
  const Integer half = Integer(1) << (type.bits - 1), low = type.kind == kSigned ? -half : 0;
  if (std::isnan(value)) return step.write(0, type.bits == 64 || step.form.type.bits == 64 ? half : 0, type);
  step.write(0, std::clamp(Integer(std::clamp(value, -0x1p64, 0x1p64)), low, low + 2 * half - 1), type);
}

}  // namespace ptx
