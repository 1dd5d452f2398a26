// What ran, tallied for `explain()`. Nothing is counted while no report is open.
#pragma once

#include "shared.h"

namespace fb::events {

// An instruction of the user's Python. Its code object stays alive.
struct Site {
  void* code = nullptr;
  int line = 0, offset = 0;
  bool is_in_optimizer = false;  // the work itself was asked for by torch.optim
  bool is_printing = false;      // or by torch's formatting of a tensor, whose ops are not the user's

  auto operator<=>(const Site&) const = default;
};

// Events that agree in all but their counts are added up.
struct Tally {
  const char* kind;  // "launch", "unfused", "early" or "recording"
  unsigned long thread = 0;
  int kernel = 0;
  const char* op = "";
  const Reason* reason = nullptr;
  Site site, cause;  // `cause` is the line that needed the work, if that is another
  int64_t calls = 1, tensors = 0, ops = 0, bytes = 0, nanoseconds = 0;
};

inline std::atomic<bool> listening{false};

// A file is not the user's if its path starts with one of `prefixes`, which are those of
// foreach_backend/watch/authors.py. `optimizers` is the folder of torch.optim. Needs the GIL.
void set_library_folders(std::vector<std::string> prefixes, std::string optimizers);

// The user's line that is running now.
Site find_site();
inline Site current_site() { return listening.load(std::memory_order_relaxed) ? find_site() : Site(); }

void launched(int kernel, int64_t launches, int64_t tensors, int64_t ops);

// The name must outlive the process's reports.
void left_unfused(const char* op, const Reason* reason, Site site, int64_t ops = 1, int64_t bytes = 0, Site cause = {});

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
