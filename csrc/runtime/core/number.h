// Python numbers on their way into a kernel.
#pragma once

#include "shared.h"

namespace fb {

using Word = unsigned long long;

inline Word word_of(const void* pointer) { return reinterpret_cast<Word>(pointer); }

inline Word mixed(Word hash, Word word) {
  hash = (hash ^ word) * 0x9e3779b97f4a7c15u;
  return hash ^ hash >> 32;
}

// Quick and weak, for tables that compare their keys too.
inline Word hash_of(c10::ArrayRef<Word> words) {
  Word hash = 0;
  for (Word word : words) hash = (std::rotl(hash, 7) ^ word) + word;
  return mixed(hash, 0);
}

inline int64_t divided_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Slot {
  int position;
  Part part;
  double low, high;
  bool floating;
};

struct Number {
  c10::ScalarType type = c10::ScalarType::Undefined;  // Bool, Long, Double or ComplexDouble
  int64_t integer = 0;
  double real = 0, imag = 0;

  static Number of_integer(int64_t value, c10::ScalarType type = c10::kLong) { return {type, value, double(value)}; }
  static Number of_real(double value) { return {c10::kDouble, 0, value}; }

  // Undefined for what no kernel takes: symbols, and integers past 63 bits.
  static Number of(const c10::Scalar& scalar) {
    if (scalar.isSymbolic()) return {};
    switch (scalar.type()) {
      case c10::kDouble:
        return of_real(scalar.toDouble());
      case c10::kLong:
      case c10::kBool:
        return of_integer(scalar.toLong(), scalar.type());
      case c10::kComplexDouble:
        return {c10::kComplexDouble, 0, scalar.toComplexDouble().real(), scalar.toComplexDouble().imag()};
      default:
        return {};
    }
  }

  bool defined() const { return type != c10::ScalarType::Undefined; }

  c10::Scalar scalar() const {
    if (type == c10::kBool) return integer != 0;
    if (type == c10::kLong) return integer;
    if (type == c10::kDouble) return real;
    return c10::complex<double>(real, imag);
  }

  Word word(Part part) const {
    if (part == Part::Integer) return integer;
    const double value = part == Part::Real ? real : imag;
    return std::bit_cast<Word>(std::isnan(value) ? std::copysign(double(NAN), value) : value);
  }

  bool fits(const Slot& slot) const {
    const double value = slot.part == Part::Imag ? imag : real;
    return (slot.low <= value && value <= slot.high) || (slot.floating && !std::isfinite(value));
  }
};

}  // namespace fb
