// A translated kernel: the tables that translator.py writes and machine.cpp runs.
#pragma once

#include "../abi.h"

namespace ptx {

using Word = unsigned long long;

// Its value is a register's plus the constant, which covers immediates, labels and addresses too. In the code, an
// instruction is one of these that holds the index of its form and the number of its operands, and then those operands.
struct Operand {
  Word index, constant;
};

enum Register { kZero, kSink, kThreadIndex, kBlockIndex };

enum Kind { kUnsigned, kSigned, kFloat, kBrainFloat };

struct Type {
  Kind kind;
  int bits;
};

enum Space { kGeneric, kGlobal, kConst, kParam, kLocal, kShared };
enum Rounding { kNearest, kTowardZero, kDownward, kUpward };
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

struct Step;
using Semantics = void(const Step& step);

// An opcode with its modifiers.
struct Form {
  Semantics* run;
  const char* spelling;
  Type type;
  Type result;  // of a conversion
  Space space;
  Rounding rounding;
  int outcomes;  // those for which a comparison is true
  bool ftz, saturates, takes_carry, gives_carry;
};

// Who has a copy of a variable.
enum Storage { kModule, kLaunch, kBlock, kThread };

struct Variable {
  Space space;
  Storage storage;
  Word offset, bytes;
};

// A variable's address in its own space is its index, followed by this many bits for the offset into it. So each access
// is checked against one variable's bounds. Its generic address also has a bit that no address of the host has.
constexpr int kVariableBits = 16;
constexpr Word kGenericBit = Word(1) << 62;

struct Program {
  const Form* forms;
  const Operand* code;
  const Variable* variables;
  const unsigned char* data;
  Word start, variable_count, registers, thread_bytes, block_bytes;
};

// Runs the device's current thread to its end.
void run(const Program& program, Device& device, const void* parameter);

}  // namespace ptx
