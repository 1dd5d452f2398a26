// Interprets a translated kernel, one thread at a time. The driver double switches threads where they meet.
// The headers define the other instructions, and no other file includes them.
#include "floats.h"
#include "integers.h"
#include "memory.h"

namespace ptx {

constexpr unsigned kWarp = 32;

// What a kernel finds where it has not written yet. As a float of any width it is a NaN.
constexpr unsigned char kUnwritten = 0xff;

void run(const Program& program, Device& device, const void* parameter) {
  // The driver double starts each block with its first thread.
  if (device.thread.x == 0) shared_memory.assign(program.block_bytes, kUnwritten);
  Thread thread{program,
                device,
                parameter,
                std::vector<Word>(program.registers, kUnwritten * 0x0101010101010101),
                std::vector<unsigned char>(program.thread_bytes, kUnwritten),
                program.code + program.start};
  thread.registers[kZero] = 0;
  thread.registers[kThreadIndex] = device.thread.x;
  thread.registers[kBlockIndex] = device.block.x;
  while (const Operand* const head = thread.next) {
    const Step step{thread, program.forms[head->index], head + 1, int(head->constant)};
    thread.next = step.operands + step.count;
    step.form.run(step);
  }
}

// The target may be followed by a predicate, and the value that this must have.
void branch(const Step& step) {
  if (step.count == 1 || step.word(1) % 2 == step.word(2)) step.thread.next = step.thread.program.code + step.word(0);
}

void stop(const Step& step) { step.thread.next = nullptr; }
void trap(const Step& step) { step.fail("stops the kernel"); }

// Every thread sees a write at once here.
void fence(const Step&) {}

void sync_block(const Step& step) {
  if (step.word(0) != 0) step.fail("names a barrier that the driver double does not have");
  step.thread.device.sync_block();
}

static void require_whole_warp(const Step& step, int at) {
  if (uint32_t(step.word(at)) != 0xffffffff) step.fail("names part of a warp, which the driver double cannot gather");
}

void sync_warp(const Step& step) {
  require_whole_warp(step, 0);
  step.thread.device.sync_warp();
}

static unsigned own_lane(const Step& step) { return step.thread.registers[kThreadIndex] % kWarp; }

// Operand 3 cuts the warp into segments, and sets the last lane of each. A thread that asks for a later lane keeps its
// own value, and its predicate, which the translator has moved to the end, is false.
static void shuffle(const Step& step, unsigned source) {
  require_whole_warp(step, 4);
  const unsigned lane = own_lane(step), segment_mask = (step.word(3) >> 8) % kWarp;
  const bool in_range = source <= ((lane & segment_mask) | (step.word(3) % kWarp & ~segment_mask));
  step.give(step.thread.device.shuffle(step.word(1), in_range ? source : lane));
  step.write(5, in_range, {kUnsigned, 1});
}

void shuffle_down(const Step& step) { shuffle(step, own_lane(step) + step.word(2) % kWarp); }
void shuffle_butterfly(const Step& step) { shuffle(step, own_lane(step) ^ step.word(2) % kWarp); }

}  // namespace ptx
