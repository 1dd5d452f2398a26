// Moves, and the instructions on integers, bits and predicates. A predicate is an unsigned integer of one bit.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "thread.h"

namespace ptx {

void move(const Step& step) { step.give(step.word(1)); }
void select(const Step& step) { step.give(step.word(step.word(3) & 1 ? 1 : 2)); }
void convert(const Step& step) { step.write(0, step.integer(1), step.form.result); }

// A move from a vector, whose first part takes the lowest bits.
void pack(const Step& step) {
  const Type part{kUnsigned, step.form.type.bits / (step.count - 1)};
  Word whole = 0;
  for (int at = 1; at < step.count; ++at) whole |= extend(step.word(at), part) << (at - 1) * part.bits;
  step.give(whole);
}

void unpack(const Step& step) {
  const int parts = step.count - 1;
  const Type part{kUnsigned, step.form.type.bits / parts};
  const Word whole = step.word(parts);
  for (int at = 0; at < parts; ++at) step.write(at, whole >> at * part.bits, part);
}

void add(const Step& step) { step.give(step.word(1) + step.word(2)); }
void subtract(const Step& step) { step.give(step.word(1) - step.word(2)); }
void negate(const Step& step) { step.give(-step.word(1)); }
void absolute(const Step& step) { step.give(std::max(step.integer(1), -step.integer(1))); }
void minimum(const Step& step) { step.give(std::min(step.integer(1), step.integer(2))); }
void maximum(const Step& step) { step.give(std::max(step.integer(1), step.integer(2))); }

// PTX leaves a zero divisor's result to the machine.
void divide(const Step& step) { step.give(step.integer(2) ? step.integer(1) / step.integer(2) : -1); }
void remainder(const Step& step) { step.give(step.integer(2) ? step.integer(1) % step.integer(2) : -1); }

static __uint128_t product(const Step& step) { return __uint128_t(step.integer(1)) * __uint128_t(step.integer(2)); }

// What `mad` adds to the product of `mul`.
static Word addend(const Step& step) { return step.count > 3 ? step.word(3) : 0; }

void multiply_low(const Step& step) { step.give(product(step) + addend(step)); }
void multiply_high(const Step& step) { step.give(product(step) >> step.form.type.bits); }
void multiply_wide(const Step& step) {
  step.write(0, product(step) + addend(step), {step.form.type.kind, 2 * step.form.type.bits});
}

// Adds or subtracts two unsigned terms. After a subtraction the thread's carry stands for the borrow.
static void give_with_carry(const Step& step, Word first, int sign, Word second) {
  const Type type{kUnsigned, step.form.type.bits};
  const bool carry = step.form.takes_carry && step.thread.carry;
  const Integer sum = Integer(extend(first, type)) + sign * (Integer(extend(second, type)) + carry);
  if (step.form.gives_carry) step.thread.carry = sum >> type.bits != 0;
  step.give(sum);
}

void add_with_carry(const Step& step) { give_with_carry(step, step.word(1), 1, step.word(2)); }
void subtract_with_carry(const Step& step) { give_with_carry(step, step.word(1), -1, step.word(2)); }
void multiply_low_with_carry(const Step& step) { give_with_carry(step, product(step), 1, step.word(3)); }
void multiply_high_with_carry(const Step& step) {
  give_with_carry(step, product(step) >> step.form.type.bits, 1, step.word(3));
}

void bitwise_and(const Step& step) { step.give(step.word(1) & step.word(2)); }
void bitwise_or(const Step& step) { step.give(step.word(1) | step.word(2)); }
void bitwise_xor(const Step& step) { step.give(step.word(1) ^ step.word(2)); }
void bitwise_not(const Step& step) { step.give(~step.word(1)); }

// A distance beyond the width counts as the width, where the host would take it modulo the width.
static unsigned distance(const Step& step) { return std::min<uint32_t>(step.word(2), step.form.type.bits); }

void shift_left(const Step& step) { step.give(__uint128_t(step.word(1)) << distance(step)); }
void shift_right(const Step& step) { step.give(step.integer(1) >> distance(step)); }

// Operand 1 is the low half, and operand 2 the high one.
static Word joined(const Step& step) { return step.bits(2) << 32 | step.bits(1); }

void funnel_left(const Step& step) { step.give(joined(step) << step.word(3) % 32 >> 32); }
void funnel_right(const Step& step) { step.give(joined(step) >> step.word(3) % 32); }

// Each nibble of the selector picks a byte. With its highest bit set, it gives that byte's sign in all eight bits.
void permute_bytes(const Step& step) {
  Word result = 0;
  for (int at = 0; at < 4; ++at) {
    const Word nibble = step.word(3) >> 4 * at;
    const int8_t byte = joined(step) >> 8 * (nibble & 7);
    result |= Word(uint8_t(nibble & 8 ? byte >> 7 : byte)) << 8 * at;
  }
  step.give(result);
}

void count_leading_zeros(const Step& step) { step.give(step.form.type.bits - std::bit_width(step.bits(1))); }

// A field ends with the operand at the latest.
void extract_field(const Step& step) {
  const int start = std::min<int>(uint8_t(step.word(2)), 64), length = std::min<int>(uint8_t(step.word(3)), 64);
  step.give(length ? extend(step.integer(1) >> start, {step.form.type.kind, length}) : 0);
}

void insert_field(const Step& step) {
  const int start = std::min<int>(uint8_t(step.word(3)), 64), length = std::min<int>(uint8_t(step.word(4)), 64);
  const Word mask = ((__uint128_t(1) << length) - 1) << start;
  step.give((step.word(2) & ~mask) | (__uint128_t(step.word(1)) << start & mask));
}

template <class T>
static void give_comparison(const Step& step, T a, T b) {
  const Outcome outcome = a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
  step.write(0, (step.form.outcomes & outcome) != 0, {kUnsigned, 1});
}

void compare(const Step& step) { give_comparison(step, step.integer(1), step.integer(2)); }

}  // namespace ptx
