// Runs a batch without slices on the CPU, split among threads by elements.

#include "launch/cpu/code.h"
#include "launch/cpu/staging.h"
#include "launch/cpu/threads.h"
#include "launch/cpu/walk.h"

namespace fb {
namespace {

constexpr size_t kAhead = 2;

int64_t chunks_in(int64_t count) { return divided_up(count, kPiece); }

// With fewer elements for each position, sorting the positions costs more than gathering ahead.
constexpr int64_t kLeastSlice = 64;

bool same_strides(const Walk& a, const Walk& b) { return std::equal(a.strides, a.strides + a.ndim, b.strides); }

// Only an index that picks whole slices is looked at.
bool is_distinct(const Walk& written, const Positions& positions, int64_t elements) {
  int64_t count = 1, stride = 0;
  for (int dim = 0; dim < written.ndim; ++dim) {
    if (written.strides[dim] != 0 && positions.walk.strides[dim] == 0) continue;
    if (written.strides[dim] != 0 || count > 1) return false;
    count = written.sizes[dim], stride = positions.walk.strides[dim];
  }
  if (elements < std::max<int64_t>(count, 1) * kLeastSlice) return false;
  c10::SmallVector<int64_t, 512> sorted;
  for (int64_t at = 0; at < count; ++at) sorted.push_back(positions[at * stride]);
  if (!std::ranges::is_sorted(sorted)) std::ranges::sort(sorted);
  return std::ranges::adjacent_find(sorted) == sorted.end();
}

// True if no two elements are written to one place, and each is gathered only from where it is written. A kernel may
// then scatter in any order, and over what it has just gathered.
bool scatters_apart(const Batch& batch, size_t member) {
  const Kernel& kernel = batch.kernel;
  const Word *const data = batch.data(member), *const layout = batch.extra.data() + batch.members[member].layout;
  for (size_t at = 0; at < kernel.operands.size(); ++at) {
    if (!kernel.operands[at].stored || kernel.operands[at].map != Map::Indexed) continue;
    const Walk written(layout, at);
    const Positions to(kernel, data, layout, at);
    if (!is_distinct(written, to, batch.members[member].count)) return false;
    for (size_t other = 0; other < kernel.operands.size(); ++other) {
      if (kernel.operands[other].map != Map::Indexed || data[other] != data[at]) continue;
      const Positions from(kernel, data, layout, other);
      const bool alike =
          from.base == to.base && from.is_long == to.is_long && from.step == to.step && from.bound == to.bound;
      if (!alike || !same_strides(from.walk, to.walk) || !same_strides(Walk(layout, other), written)) return false;
    }
  }
  return true;
}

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
    const auto scatters = [](const Kernel::Operand& operand) { return operand.stored && operand.map == Map::Indexed; };
    if (std::ranges::none_of(kernel_.operands, scatters)) return;
    for (size_t member = 0; member < batch.members.size(); ++member)
      in_order_.push_back(!scatters_apart(batch, member));
  }

  void run_loops() {
    run_in_parallel(
        starts_.back().work, [&] { return Stager(batch_); },
        [&](Stager& stager, int64_t begin, int64_t end) { run_portion(stager, begin, end); });
  }

  void finish() {
    for (size_t member = 0; member < batch_.members.size(); ++member) {
      const int64_t count = batch_.members[member].count;
      const Word *data = batch_.data(member), *numbers = batch_.numbers(member);
      if (cpu_code(kernel_).finish(data, numbers, batch_.extra.data(), count, partials(member), chunks_in(count)))
        failed = true;
    }
  }

  std::atomic<bool> failed{false};

 private:
  struct Start {
    int64_t work, chunk;
  };

  char* partials(size_t member) { return partials_.data() + starts_[member].chunk * kernel_.partial_bytes; }

  bool is_in_order(size_t member) const { return !in_order_.empty() && in_order_[member]; }

  // Runs the chunks that start within this range of the batch's work.
  void run_portion(Stager& stager, int64_t begin, int64_t end) {
    size_t member = std::ranges::upper_bound(starts_, begin, {}, &Start::work) - starts_.begin() - 1;
    for (; member < batch_.members.size() && starts_[member].work < end; ++member) {
      const auto element = [&](int64_t work) {
        const int64_t inside = std::max<int64_t>(work - starts_[member].work, 0), count = batch_.members[member].count;
        return is_in_order(member) && inside ? count : std::min(chunks_in(inside) * kPiece, count);
      };
      // The processor cannot guess where the next small tensor lies.
      for (size_t at = 0; member + kAhead < batch_.members.size() && at < kernel_.operands.size(); ++at) {
        __builtin_prefetch(reinterpret_cast<char*>(batch_.data(member + kAhead)[at]));
      }
      run(stager, member, element(begin), element(end));
    }
  }

  void run(Stager& stager, size_t member, int64_t begin, int64_t end) {
    const bool staged = stager.needs_buffers(member);
    const int64_t step = kernel_.partial_bytes || staged ? kPiece : end - begin;
    if (is_in_order(member) && begin < end) stager.gather_ahead(member);
    for (; begin < end; begin += step) {
      const int64_t length = std::min(step, end - begin);
      char* const partial = partials(member) + begin / kPiece * kernel_.partial_bytes;
      const int64_t whole[] = {length, 0};
      const Runs runs = staged || begin ? stager.fetch_runs(member, begin, length) : Runs{batch_.data(member), whole};
      if (cpu_code(kernel_).run(runs.data, batch_.numbers(member), batch_.extra.data(), batch_.members[member].count,
                                runs.lengths, runs.splats, partial)) {
        failed = true;
      }
      if (staged) stager.put_back();
    }
  }

  const Batch& batch_;
  const Kernel& kernel_;
  std::vector<Start> starts_;
  std::vector<char> partials_;
  // By member, if the kernel scatters. One thread gathers all of it first, and the last of repeated indices wins.
  std::vector<bool> in_order_;
};

int64_t launch_cpu(const Batch& batch) {
  const auto stored_once = [](const Kernel::Operand& operand) { return operand.stored && operand.axes == Axes::None; };
  CpuLaunch launch(batch);
  if (batch.kernel.loops) launch.run_loops();
  if (std::ranges::any_of(batch.kernel.operands, stored_once)) launch.finish();
  TORCH_CHECK(!launch.failed, "ZeroDivisionError");
  return 1;
}

}  // namespace

void load_cpu_kernel(Kernel& kernel, const std::string& path) {
  const auto code = std::make_shared<CpuCode>();
  kernel.code = code;
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(library, dlerror());
  const auto find = [&]<class Function>(Function& function, const std::string& symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol.c_str()));
    TORCH_CHECK(function, path, " is not a kernel");
  };
  if (kernel.passes == 0) {
    find(code->run, "fb_run"), find(code->finish, "fb_finish");
    kernel.launch = launch_cpu;
    return;
  }
  const auto find_steps = [&](CpuCode::Steps& steps, const std::string& name) {
    int64_t (*state_bytes)() = nullptr;
    find(steps.step, name + "_step"), find(steps.merge, name + "_merge"), find(state_bytes, name + "_bytes");
    steps.state_bytes = state_bytes();
  };
  find(code->pass, "fb_pass"), find_steps(code->slices, "fb_slices");
  if (kernel.crosses) find_steps(code->columns, "fb_columns");
  kernel.least_inner = 16;
  kernel.launch = launch_cpu_slices;
}

}  // namespace fb
