// What ran, tallied for `explain()`. Nothing is counted while no report is open.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace fb::events {

// A line of Python: a code object, which stays alive, and a line number.
struct Site {
  void* code = nullptr;
  int line = 0;
};

struct Tally {
  unsigned long thread;
  int kernel;  // negative for an op left to PyTorch
  const char *op, *reason;
  Site site;
  int64_t calls, tensors, ops;
};

inline std::atomic<bool> listening{false};

// The user's line that is running now.
Site find_site();
inline Site current_site() { return listening.load(std::memory_order_relaxed) ? find_site() : Site(); }

void launched(int kernel, int64_t launches, int64_t tensors, int64_t ops);

// The strings must outlive the process's reports.
void left_unfused(const char* op, const char* reason, Site site, int64_t ops = 1);

std::vector<Tally> drain();

}  // namespace fb::events
