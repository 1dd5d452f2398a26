// Loads, stores and atomics in each state space. A variable is checked here, and a tensor by the driver double.
#pragma once

#include <cstdint>
#include <cstring>

#include "thread.h"

namespace ptx {

// Blocks run one at a time.
std::vector<unsigned char> shared_memory;

static const unsigned char* start_of(const Thread& thread, Storage storage) {
  switch (storage) {
    case kModule:
      return thread.program.data;
    case kLaunch:
      return static_cast<const unsigned char*>(thread.parameter);
    case kBlock:
      return shared_memory.data();
    default:
      return thread.memory.data();
  }
}

static unsigned char* locate(const Step& step, Word address, Word bytes, bool writes) {
  const Space space = step.form.space;
  if ((space == kGeneric || space == kGlobal) && address >> 32 != kGenericBit >> 32) {
    step.thread.device.check_access(reinterpret_cast<void*>(address), bytes, bytes);
    return reinterpret_cast<unsigned char*>(address);
  }
  const Word index = uint32_t(address) >> kVariableBits, offset = address % (1 << kVariableBits);
  if (index >= step.thread.program.variable_count) step.fail("reaches no variable");
  const Variable& variable = step.thread.program.variables[index];
  if (offset + bytes > variable.bytes) step.fail("leaves its variable");
  if (space != kGeneric && space != variable.space) step.fail("reaches another state space");
  if (offset % bytes) step.fail("is misaligned");
  if (writes && (variable.storage == kModule || variable.storage == kLaunch)) step.fail("writes to a constant");
  return const_cast<unsigned char*>(start_of(step.thread, variable.storage)) + variable.offset + offset;
}

// The operands are the lanes, and then the address.
void load(const Step& step) {
  const int lanes = step.count - 1, bytes = step.form.type.bits / 8;
  const unsigned char* const from = locate(step, step.word(lanes), lanes * bytes, false);
  for (int lane = 0; lane < lanes; ++lane) {
    Word value = 0;
    for (int at = 0; at < bytes; ++at) value |= Word(from[lane * bytes + at]) << 8 * at;
    step.write(lane, value, step.form.type);
  }
}

// The operands are the address, and then the lanes.
void store(const Step& step) {
  const int lanes = step.count - 1, bytes = step.form.type.bits / 8;
  unsigned char* const to = locate(step, step.word(0), lanes * bytes, true);
  for (int lane = 0; lane < lanes; ++lane) {
    const Word value = step.word(1 + lane);
    std::memcpy(to + lane * bytes, &value, bytes);
  }
}

// Threads take turns only at barriers, so any instruction is atomic.
void add_atomically(const Step& step) {
  const int bytes = step.form.type.bits / 8;
  unsigned char* const place = locate(step, step.word(1), bytes, true);
  Word old = 0;
  std::memcpy(&old, place, bytes);
  const Word sum = old + step.word(2);
  std::memcpy(place, &sum, bytes);
  step.give(old);
}

// A global address is a generic one as it is.
void to_generic(const Step& step) { step.give(step.word(1) + (step.form.space == kGlobal ? 0 : kGenericBit)); }
void from_generic(const Step& step) { step.give(step.word(1) - (step.form.space == kGlobal ? 0 : kGenericBit)); }

}  // namespace ptx
