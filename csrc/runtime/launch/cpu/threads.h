// Shares CPU work among torch's threads.
#pragma once

#include "core/number.h"

namespace fb {

constexpr int64_t kMemberCost = 64;        // of starting on a tensor, in elements
constexpr int64_t kThreadWork = 16384;     // the least that is worth waking a thread for
constexpr int64_t kPortionWork = 1 << 19;  // above this, threads take portions as they come free

// OpenMP's threads do not survive a fork, and a child that asks for them hangs.
inline bool was_forked() {
  // The runtime may be loaded only after the fork. Linux marks such a process in the ninth field of its status.
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  unsigned flags = 0;
  std::sscanf(status.c_str() + (status.rfind(')') + 1), "%*s %*s %*s %*s %*s %*s %u", &flags);
  return flags & kForkedWithoutExec;
}

inline bool forked = was_forked();
inline const int fork_watch = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Through torch's library, which has the pool. Its inline form would need this compiler's OpenMP to be torch's.
template <class Work>
void on_threads(int64_t threads, Work work) {
  if (threads == 1) return work(0, 1);
  // `torch.set_flush_denormal` holds only for the thread that called it, where the plain loop's small ops would run.
  std::fenv_t callers;
  std::fegetenv(&callers);
  auto as_the_caller = [&](int64_t first, int64_t end) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    const auto restore = c10::make_scope_exit([&] { std::fesetenv(&own); });
    work(first, end);
  };
  const auto call = [](int64_t first, int64_t end, void* given) {
    (*static_cast<decltype(as_the_caller)*>(given))(first, end);
  };
  TORCH_CHECK(torch_parallel_for(0, threads, 1, call, &as_the_caller) == 0,
              "foreach_backend: a kernel's thread failed");
}

// Calls `run(worker, begin, end)` for portions that cover the work, with a worker from `make` for each thread.
template <class Make, class Run>
void run_in_parallel(int64_t work, Make make, Run run) {
  const int64_t threads = std::clamp<int64_t>(work / kThreadWork, 1, forked ? 1 : at::get_num_threads());
  const int64_t portions = threads == 1 ? 1 : threads * (work / threads / kPortionWork + 1),
                size = divided_up(work, portions);
  std::atomic<int64_t> next{threads};
  on_threads(threads, [&](int64_t first, int64_t end) {
    auto worker = make();
    for (; first < end; ++first) {
      for (int64_t portion = first; portion < portions; portion = next++)
        run(worker, portion * size, (portion + 1) * size);
    }
  });
}

}  // namespace fb
