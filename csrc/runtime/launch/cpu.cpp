// Runs a batch on torch's thread pool, split by elements.
#include <ATen/Parallel.h>
#include <dlfcn.h>
#include <pthread.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <cstdio>
#include <fstream>
#include <memory>

#include "launch/batch.h"
#include "launch/staging.h"

namespace fb {
namespace {

// Threads divide a tensor at multiples of this, and reductions always do, so no result depends on the thread count.
constexpr int64_t kPiece = 4096;
constexpr int64_t kMemberCost = 64;      // of starting on a tensor, in elements
constexpr int64_t kThreadWork = 16384;   // the least that is worth waking a thread for
constexpr int64_t kSliceWork = 1 << 19;  // above this, threads take slices as they come free

constexpr size_t kAhead = 2;

// OpenMP's threads do not survive a fork, and a child that asks for them hangs.
bool was_forked() {
  // The runtime may be loaded only after the fork. Linux marks such a process in the ninth field of its status.
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  unsigned flags = 0;
  std::sscanf(status.c_str() + (status.rfind(')') + 1), "%*s %*s %*s %*s %*s %*s %u", &flags);
  return flags & kForkedWithoutExec;
}

bool forked = was_forked();
[[maybe_unused]] const int fork_watch = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Through torch's library, which has the pool. Its inline form would need this compiler's OpenMP to be torch's.
template <class Work>
void on_threads(int64_t threads, Work work) {
  if (threads == 1) return work(0, 1);
  const auto call = [](int64_t first, int64_t end, void* given) { (*static_cast<Work*>(given))(first, end); };
  TORCH_CHECK(torch_parallel_for(0, threads, 1, call, &work) == 0, "foreach_backend: a kernel's thread failed");
}

int64_t chunks_in(int64_t count) { return (count + kPiece - 1) / kPiece; }

class Worker {
 public:
  explicit Worker(const Batch& batch) : batch_(batch), kernel_(batch.kernel), words_(kernel_.operands.size()) {}

  // `partials` is where the member's first chunk leaves its reductions.
  void run(size_t member, int64_t begin, int64_t end, char* partials) {
    const int64_t step = kernel_.partial_bytes || needs_buffers(member) ? kPiece : end - begin;
    for (; begin < end; begin += step) {
      run_piece(member, begin, std::min(step, end - begin), partials + begin / kPiece * kernel_.partial_bytes);
    }
  }

  // The processor cannot guess where the next small tensor lies.
  void prefetch(size_t member) const {
    for (size_t at = 0; at < words_.size(); ++at) __builtin_prefetch(reinterpret_cast<char*>(batch_.data(member)[at]));
  }

  bool failed = false;

 private:
  bool needs_buffers(size_t member) const {
    for (size_t at = 0; at < words_.size(); ++at) {
      const Role role = kernel_.operands[at].role;
      if (role == Role::Stack || (role == Role::Array && !batch_.data(member)[at])) return true;
    }
    return batch_.members[member].layout != Batch::kDense;
  }

  Word buffer(size_t operand) {
    constexpr int64_t kBytes = kPiece * sizeof(c10::complex<double>) + 320;  // odd, so that buffers share no cache sets
    thread_local std::vector<char> memory;
    if (memory.size() < words_.size() * kBytes + 64) memory.resize(words_.size() * kBytes + 64);
    return (reinterpret_cast<Word>(memory.data()) + 63) / 64 * 64 + operand * kBytes;
  }

  void run_piece(size_t member, int64_t begin, int64_t count, char* partial) {
    const Word *data = batch_.data(member), *extra = batch_.extra.data();
    const int64_t layout = batch_.members[member].layout;
    c10::SmallVector<size_t, 8> scattered;
    for (size_t at = 0; at < words_.size(); ++at) {
      const Kernel::Operand& operand = kernel_.operands[at];
      const int64_t itemsize = operand.itemsize();
      Word& word = words_[at] = data[at];
      if (operand.role == Role::Stack) {
        word = buffer(at);
        for (int64_t i = 0; i < count; ++i) {
          const Word item = extra[data[at] + 1 + begin + i];
          std::memcpy(reinterpret_cast<void*>(word + i * itemsize), reinterpret_cast<void*>(item), itemsize);
        }
      } else if (operand.role != Role::Array) {
        continue;
      } else if (!word) {
        word = buffer(at);
      } else if (layout == Batch::kDense) {
        word += begin * itemsize;
      } else if (const Walk walk(extra + layout, at); walk.is_run(begin, count)) {
        word += walk.offset(begin) * itemsize;
      } else {
        word = buffer(at);
        if (operand.loaded) copy_strided<true>(itemsize, word, data[at], walk, begin, count);
        if (operand.stored) scattered.push_back(at);
      }
    }
    failed |=
        kernel_.cpu.run(words_.data(), batch_.numbers(member), extra, batch_.members[member].count, count, partial);
    for (size_t at : scattered) {
      copy_strided<false>(kernel_.operands[at].itemsize(), words_[at], data[at], Walk(extra + layout, at), begin,
                          count);
    }
  }

  const Batch& batch_;
  const Kernel& kernel_;
  c10::SmallVector<Word, 16> words_;
};

class CpuLaunch {
 public:
  explicit CpuLaunch(const Batch& batch) : batch_(batch), kernel_(batch.kernel) {
    starts_.reserve(batch.members.size() + 1);
    starts_.push_back({0, 0});
    for (const Batch::Member& member : batch.members) {
      const Start last = starts_.back();
      starts_.push_back({last.work + member.count + kMemberCost, last.chunk + chunks_in(member.count)});
    }
    partials_.resize(starts_.back().chunk * kernel_.partial_bytes);
  }

  void run_loops() {
    const int64_t work = starts_.back().work;
    const int64_t threads = std::clamp<int64_t>(work / kThreadWork, 1, forked ? 1 : at::get_num_threads());
    const int64_t slices = threads * (work / threads / kSliceWork + 1), size = (work + slices - 1) / slices;
    std::atomic<int64_t> next{threads};
    on_threads(threads, [&](int64_t first, int64_t end) {
      Worker worker(batch_);
      for (; first < end; ++first) {
        for (int64_t slice = first; slice < slices; slice = next++) run_slice(worker, slice * size, (slice + 1) * size);
      }
      if (worker.failed) failed = true;
    });
  }

  void finish() {
    for (size_t member = 0; member < batch_.members.size(); ++member) {
      const int64_t count = batch_.members[member].count;
      const Word *data = batch_.data(member), *numbers = batch_.numbers(member);
      if (kernel_.cpu.finish(data, numbers, batch_.extra.data(), count, partials(member), chunks_in(count)))
        failed = true;
    }
  }

  std::atomic<bool> failed{false};

 private:
  struct Start {
    int64_t work, chunk;
  };

  char* partials(size_t member) { return partials_.data() + starts_[member].chunk * kernel_.partial_bytes; }

  // Runs the chunks that start within this stretch of the batch's work.
  void run_slice(Worker& worker, int64_t begin, int64_t end) {
    const auto before = [](int64_t work, const Start& start) { return work < start.work; };
    size_t member = std::upper_bound(starts_.begin(), starts_.end(), begin, before) - starts_.begin() - 1;
    for (; member < batch_.members.size() && starts_[member].work < end; ++member) {
      const auto element = [&](int64_t work) {
        const int64_t inside = std::max<int64_t>(work - starts_[member].work, 0);
        return std::min(chunks_in(inside) * kPiece, batch_.members[member].count);
      };
      if (member + kAhead < batch_.members.size()) worker.prefetch(member + kAhead);
      worker.run(member, element(begin), element(end), partials(member));
    }
  }

  const Batch& batch_;
  const Kernel& kernel_;
  std::vector<Start> starts_;
  std::vector<char> partials_;
};

int64_t launch_cpu(const Batch& batch) {
  const auto& operands = batch.kernel.operands;
  const auto stored_once = [](const Kernel::Operand& operand) {
    return operand.stored && operand.role == Role::Uniform;
  };
  CpuLaunch launch(batch);
  if (batch.kernel.loops) launch.run_loops();
  if (std::any_of(operands.begin(), operands.end(), stored_once)) launch.finish();
  TORCH_CHECK(!launch.failed, "ZeroDivisionError");
  return 1;
}

}  // namespace

void Kernel::load_cpu(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(library, dlerror());
  cpu.run = reinterpret_cast<decltype(cpu.run)>(dlsym(library, "fb_run"));
  cpu.finish = reinterpret_cast<decltype(cpu.finish)>(dlsym(library, "fb_finish"));
  TORCH_CHECK(cpu.run && cpu.finish, path, " is not a kernel");
  launch = launch_cpu;
}

}  // namespace fb
