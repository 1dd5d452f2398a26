// What ran, tallied for `explain()`. Nothing is counted while no report is open.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "shared.h"

namespace fb::events {

// A line of Python: a code object, which stays alive, and a line number.
struct Site {
  void* code = nullptr;
  int line = 0;
};

struct Tally {
  unsigned long thread;
  int kernel;  // or the complement of an Event
  const char *op, *reason;
  Site site, cause;  // `cause` is the line that needed the work, if that is another
  int64_t calls, tensors, ops, bytes;
};

inline std::atomic<bool> listening{false};

// The user's line that is running now.
Site find_site();
inline Site current_site() { return listening.load(std::memory_order_relaxed) ? find_site() : Site(); }

void launched(int kernel, int64_t launches, int64_t tensors, int64_t ops);

// The strings must outlive the process's reports.
void left_unfused(const char* op, const char* reason, Site site, int64_t ops = 1, int64_t bytes = 0, Site cause = {});

// Fused work that ran before its block had ended.
void ran_early(Site cause, int64_t ops, int64_t bytes);

// Adds its lifetime to the time spent recording, or with `counts` off takes it out of the enclosing one's.
class Stopwatch {
 public:
  explicit Stopwatch(bool counts = true)
      : counts_(counts), start_(listening.load(std::memory_order_relaxed) ? begin() : 0) {}
  Stopwatch(const Stopwatch&) = delete;
  ~Stopwatch() {
    if (start_) end();
  }

 private:
  int64_t begin();
  void end();

  bool counts_;
  int64_t inner_before_, start_;
};

std::vector<Tally> drain();

}  // namespace fb::events
