// Threads divide a tensor by results. Few results with many elements are cut into segments, which the shape alone
// decides, and those are merged in order. A kernel with crossing reductions cuts the slices into bands, which are also
// merged in order.

#include "../kernel/cpu/abi.h"
#include "launch/cpu/code.h"
#include "launch/cpu/staging.h"
#include "launch/cpu/threads.h"

namespace fb {
namespace {

constexpr int64_t kMostSegmentedResults = 128, kSegmentWork = 1 << 17, kMostSegments = 64;
constexpr int64_t kLeastColumns = 128;  // that a thread takes

constexpr int64_t kLeastBand = 64;  // slices; each band has its own accumulators for the columns

struct alignas(64) CacheLine {
  CacheLine() {}  // the kernel clears what it needs
  char bytes[64];
};

int64_t lines_of(const CpuCode::Steps& steps) { return steps.state_bytes / sizeof(CacheLine) + 1; }

// The states of crossing reductions, each for kResults columns.
class Columns {
 public:
  Columns() = default;
  Columns(const Kernel& kernel, int64_t count)
      : count_(count), each_(lines_of(cpu_code(kernel).columns)), lines_(divided_up(count, kResults) * each_) {}

  void* at(int64_t column) { return lines_.empty() ? nullptr : &lines_[column / kResults * each_]; }

  template <class Visit>
  void for_each(Visit visit) const {
    for (int64_t first = 0; first < count_; first += kResults)
      visit(first, std::min<int64_t>(kResults, count_ - first));
  }

 private:
  int64_t count_ = 0, each_ = 0;
  std::vector<CacheLine> lines_;
};

class SliceWorker {
 public:
  SliceWorker(const Batch& batch, std::atomic<bool>& failed)
      : batch_(batch), kernel_(batch.kernel), stager_(batch), failed_(failed) {}

  // Does all that belongs to these results.
  void run_results(size_t member, int64_t first, int64_t end) {
    thread_local std::vector<CacheLine> state;
    state.resize(std::max<size_t>(state.size(), lines_of(cpu_code(kernel_).slices)));
    const auto [results, reduced, inner] = batch_.slices[member];
    // Slices that are read again must still be in the cache.
    const int64_t most =
        inner > 1
            ? kResults
            : std::clamp<int64_t>((kernel_.passes > 1 ? kBlock : kPiece) / std::max<int64_t>(reduced, 1), 1, kResults);
    while (first < end) {
      const int count = std::min({most, end - first, inner > 1 ? inner - first % inner : most});
      step(member, state.data(), 0, first, count);
      for (int pass = 0; pass < kernel_.passes; ++pass) {
        sweep(member, state.data(), pass, first, count, 0, reduced);
        step(member, state.data(), pass + 1, first, count);
      }
      first += count;
    }
  }

  Columns run_band(size_t member, int64_t first, int64_t end) {
    columns_ = Columns(kernel_, batch_.slices[member].reduced);
    step_columns(member, columns_, 0);
    run_results(member, first, end);
    return std::exchange(columns_, {});
  }

  void step_columns(size_t member, Columns& columns, int number) {
    columns.for_each([&](int64_t first, int count) {
      step(cpu_code(kernel_).columns, member, columns.at(first), number, first, count);
    });
  }

  void step(size_t member, void* state, int number, int64_t first, int count) {
    step(cpu_code(kernel_).slices, member, state, number, first, count);
  }

  // One pass over a range of the reduced axis, for `count` results.
  void sweep(size_t member, void* state, int pass, int64_t first, int count, int64_t from, int64_t to) {
    const auto [results, reduced, inner] = batch_.slices[member];
    const auto run = [&, results = results, reduced = reduced](int64_t begin, Piece piece) {
      if (cpu_code(kernel_).pass(stager_.fetch(member, begin, piece.results * piece.length), batch_.numbers(member),
                                 batch_.extra.data(), reduced, results, state, pass, piece)) {
        failed_ = true;
      }
      if (pass == kernel_.passes - 1) stager_.put_back();
    };
    const int64_t longest = kernel_.crosses ? kResults : kPiece;
    if (inner > 1) {
      const int64_t most = count == inner ? kPiece / count : 1,
                    corner = first / inner * reduced * inner + first % inner;
      for (; from < to; from += most) run(corner + from * inner, {0, count, int(std::min(most, to - from)), true});
    } else if (to - from == reduced && count * reduced <= kPiece && reduced <= longest) {
      if (reduced) run(first * reduced, {0, count, int(reduced), false, columns_.at(0)});
    } else {
      for (int slice = 0; slice < count; ++slice) {
        for (int64_t at = from; at < to; at += longest) {
          run((first + slice) * reduced + at, {slice, 1, int(std::min(longest, to - at)), false, columns_.at(at)});
        }
      }
    }
  }

 private:
  void step(const CpuCode::Steps& steps, size_t member, void* state, int number, int64_t first, int count) {
    if (steps.step(stager_.fetch(member, 0, 0, first), batch_.numbers(member), batch_.extra.data(),
                   batch_.slices[member].reduced, batch_.slices[member].results, state, number, count)) {
      failed_ = true;
    }
  }

  const Batch& batch_;
  const Kernel& kernel_;
  Stager stager_;
  Columns columns_;
  std::atomic<bool>& failed_;
};

class SliceLaunch {
 public:
  explicit SliceLaunch(const Batch& batch) : batch_(batch), kernel_(batch.kernel) {
    for (const auto [results, reduced, inner] : batch.slices) {
      WorkSplit& split = splits_.emplace_back(WorkSplit{work_, inner > 1 ? kLeastColumns : 1});
      const bool few = results <= kMostSegmentedResults && (inner == 1 || inner == results);
      if (kernel_.crosses) {
        const int64_t least = std::max({kLeastBand, kSegmentWork / (reduced + 1), results / kMostSegments});
        split.units = std::max<int64_t>(results / least, 1);
        split.width = std::max<int64_t>(divided_up(results, split.units), 1);
        split.bands.resize(split.units);
      } else if (kernel_.passes == 1 && few && results * reduced >= 2 * kSegmentWork &&
                 (inner > 1 || reduced > policy::kMaxShortSlice)) {
        split.length = std::max(kSegmentWork / results, divided_up(reduced, kMostSegments));
        split.units = divided_up(reduced, split.length);
      } else {
        split.units = divided_up(results, split.width);
      }
      split.unit_work = split.length ? split.length * results : split.width * (reduced + 1);
      split.states.resize(split.length ? split.units * lines() : 0);
      work_ += split.units * split.unit_work + kMemberCost;
    }
  }

  bool run() {
    run_in_parallel(
        work_, [&] { return SliceWorker(batch_, failed_); },
        [&](SliceWorker& worker, int64_t begin, int64_t end) { run_portion(worker, begin, end); });
    SliceWorker worker(batch_, failed_);
    for (size_t member = 0; member < splits_.size(); ++member) {
      WorkSplit& split = splits_[member];
      const int results = batch_.slices[member].results;
      if (!split.length) continue;
      for (int64_t unit = 1; unit < split.units; ++unit)
        cpu_code(kernel_).slices.merge(&split.states[0], &split.states[unit * lines()], results);
      worker.step(member, &split.states[0], 1, 0, results);
    }
    return !failed_;
  }

 private:
  // A member's work, in units of `width` results or else of segments.
  struct WorkSplit {
    int64_t start, width, length = 0, units = 0, unit_work = 0;
    std::vector<CacheLine> states;
    std::vector<Columns> bands;
    int64_t bands_done = 0;
  };

  // Whoever ends a tensor's last band merges them, so that only tensors in progress hold any.
  void run_band(SliceWorker& worker, size_t member, int64_t unit) {
    WorkSplit& split = splits_[member];
    const int64_t first = unit * split.width;
    split.bands[unit] = worker.run_band(member, first, std::min(first + split.width, batch_.slices[member].results));
    if (__atomic_add_fetch(&split.bands_done, 1, __ATOMIC_ACQ_REL) < split.units) return;
    std::vector<Columns> bands = std::move(split.bands);
    for (size_t band = 1; band < bands.size(); ++band) {
      bands[0].for_each(
          [&](int64_t at, int count) { cpu_code(kernel_).columns.merge(bands[0].at(at), bands[band].at(at), count); });
    }
    worker.step_columns(member, bands[0], 1);
  }

  int64_t lines() const { return lines_of(cpu_code(kernel_).slices); }

  void run_portion(SliceWorker& worker, int64_t begin, int64_t end) {
    size_t member = std::ranges::upper_bound(splits_, begin, {}, &WorkSplit::start) - splits_.begin() - 1;
    for (; member < splits_.size() && splits_[member].start < end; ++member) {
      WorkSplit& split = splits_[member];
      const auto [results, reduced, inner] = batch_.slices[member];
      const auto unit_at = [&](int64_t work) {
        return std::clamp<int64_t>(divided_up(work - split.start, split.unit_work), 0, split.units);
      };
      if (kernel_.crosses) {
        for (int64_t unit = unit_at(begin); unit < unit_at(end); ++unit) run_band(worker, member, unit);
        continue;
      }
      if (!split.length) {
        worker.run_results(member, unit_at(begin) * split.width, std::min(unit_at(end) * split.width, results));
        continue;
      }
      for (int64_t unit = unit_at(begin); unit < unit_at(end); ++unit) {
        void* const state = &split.states[unit * lines()];
        worker.step(member, state, 0, 0, results);
        worker.sweep(member, state, 0, 0, results, unit * split.length, std::min((unit + 1) * split.length, reduced));
      }
    }
  }

  const Batch& batch_;
  const Kernel& kernel_;
  std::vector<WorkSplit> splits_;
  int64_t work_ = 0;
  std::atomic<bool> failed_{false};
};

}  // namespace

int64_t launch_cpu_slices(const Batch& batch) {
  TORCH_CHECK(SliceLaunch(batch).run(), "ZeroDivisionError");
  return 1;
}

}  // namespace fb
