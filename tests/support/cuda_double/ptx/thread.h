// The state of one thread, and how an instruction reads and writes its registers.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "program.h"

namespace ptx {

// Holds every value of every integer type, signed or not.
using Integer = __int128;

struct Thread {
  const Program& program;
  Device& device;
  const void* parameter;
  std::vector<Word> registers;
  std::vector<unsigned char> memory;
  const Operand* next;  // null once the thread has ended
  bool carry;
};

// The type's low bits of a word, with copies of the sign or with zeros above them.
inline Word extend(Word word, Type type) {
  const int spare = 64 - type.bits;
  return type.kind == kSigned ? Word(static_cast<long long>(word << spare) >> spare) : word << spare >> spare;
}

// One instruction, as one thread runs it. The result is operand 0.
struct Step {
  Thread& thread;
  const Form& form;
  const Operand* operands;
  int count;

  // The bits above the operand's type mean nothing.
  Word word(int at) const { return thread.registers[operands[at].index] + operands[at].constant; }
  Word bits(int at) const { return extend(word(at), {kUnsigned, form.type.bits}); }
  Integer integer(int at) const {
    const Word value = extend(word(at), form.type);
    return form.type.kind == kSigned ? Integer(static_cast<long long>(value)) : Integer(value);
  }

  // A load or a conversion may write a register that is wider than its type, and then extends the value.
  void write(int at, Word value, Type type) const { thread.registers[operands[at].index] = extend(value, type); }
  void give(Word value) const { write(0, value, form.type); }

  // Ends the launch with an illegal address, which is the one fault that a kernel can report to the driver double.
  [[noreturn]] void fail(const char* why) const {
    std::fprintf(stderr, "PTX: `%s` in thread %llu of block %llu %s\n", form.spelling, thread.registers[kThreadIndex],
                 thread.registers[kBlockIndex], why);
    thread.device.check_access(nullptr, 1, 1);
    std::abort();
  }
};

}  // namespace ptx
