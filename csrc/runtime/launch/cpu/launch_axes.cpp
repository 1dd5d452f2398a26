// Threads divide a tensor by results. Few results with many elements are cut into segments, which the shape alone
// decides, and those are merged in order. So are the bands of rows that a kernel with crossing reductions works in.
#include "launch/cpu/launch_axes.h"

#include "../kernel/cpu/piece.h"
#include "launch/cpu/code.h"
#include "launch/cpu/staging.h"
#include "launch/cpu/threads.h"

namespace fb {
namespace {

constexpr int64_t kMostSegmentedResults = 128, kSegmentWork = 1 << 17, kMostSegments = 64;
constexpr int64_t kLeastColumns = 128;  // that a thread takes

constexpr int64_t kLeastBand = 64;  // rows; each band has its own accumulators for the columns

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
      : count_(count), each_(lines_of(cpu_code(kernel).columns)), lines_((count + kResults - 1) / kResults * each_) {}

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

class RowWorker {
 public:
  RowWorker(const Batch& batch, std::atomic<bool>& failed)
      : batch_(batch), kernel_(batch.kernel), stager_(batch), failed_(failed) {}

  // Does all that belongs to these results.
  void run_results(size_t member, int64_t first, int64_t end) {
    thread_local std::vector<CacheLine> state;
    state.resize(std::max<size_t>(state.size(), lines_of(cpu_code(kernel_).rows)));
    const auto [results, reduced, inner] = batch_.rows[member];
    // Rows that are read again must still be in the cache.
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
    columns_ = Columns(kernel_, batch_.rows[member].reduced);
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
    step(cpu_code(kernel_).rows, member, state, number, first, count);
  }

  // One pass over a stretch of the reduced axis, for `count` results.
  void sweep(size_t member, void* state, int pass, int64_t first, int count, int64_t from, int64_t to) {
    const auto [results, reduced, inner] = batch_.rows[member];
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
      for (int row = 0; row < count; ++row) {
        for (int64_t at = from; at < to; at += longest) {
          run((first + row) * reduced + at, {row, 1, int(std::min(longest, to - at)), false, columns_.at(at)});
        }
      }
    }
  }

 private:
  void step(const CpuCode::Steps& steps, size_t member, void* state, int number, int64_t first, int count) {
    if (steps.step(stager_.fetch(member, 0, 0, first), batch_.numbers(member), batch_.extra.data(),
                   batch_.rows[member].reduced, batch_.rows[member].results, state, number, count)) {
      failed_ = true;
    }
  }

  const Batch& batch_;
  const Kernel& kernel_;
  Stager stager_;
  Columns columns_;
  std::atomic<bool>& failed_;
};

class RowLaunch {
 public:
  explicit RowLaunch(const Batch& batch) : batch_(batch), kernel_(batch.kernel) {
    for (const auto [results, reduced, inner] : batch.rows) {
      Share& share = shares_.emplace_back(Share{work_, inner > 1 ? kLeastColumns : 1});
      const bool few = results <= kMostSegmentedResults && (inner == 1 || inner == results);
      if (kernel_.crosses) {
        const int64_t least = std::max({kLeastBand, kSegmentWork / (reduced + 1), results / kMostSegments});
        share.units = std::max<int64_t>(results / least, 1);
        share.width = std::max<int64_t>((results + share.units - 1) / share.units, 1);
        share.bands.resize(share.units);
      } else if (kernel_.passes == 1 && few && results * reduced >= 2 * kSegmentWork &&
                 (inner > 1 || reduced > policy::kMaxShortSlice)) {
        share.length = std::max(kSegmentWork / results, (reduced + kMostSegments - 1) / kMostSegments);
        share.units = (reduced + share.length - 1) / share.length;
      } else {
        share.units = (results + share.width - 1) / share.width;
      }
      share.unit_work = share.length ? share.length * results : share.width * (reduced + 1);
      share.states.resize(share.length ? share.units * lines() : 0);
      work_ += share.units * share.unit_work + kMemberCost;
    }
  }

  bool run() {
    share_work(
        work_, [&] { return RowWorker(batch_, failed_); },
        [&](RowWorker& worker, int64_t begin, int64_t end) { run_slice(worker, begin, end); });
    RowWorker worker(batch_, failed_);
    for (size_t member = 0; member < shares_.size(); ++member) {
      Share& share = shares_[member];
      const int results = batch_.rows[member].results;
      if (!share.length) continue;
      for (int64_t unit = 1; unit < share.units; ++unit)
        cpu_code(kernel_).rows.merge(&share.states[0], &share.states[unit * lines()], results);
      worker.step(member, &share.states[0], 1, 0, results);
    }
    return !failed_;
  }

 private:
  // A member's work, in units of `width` results or else of segments.
  struct Share {
    int64_t start, width, length = 0, units = 0, unit_work = 0;
    std::vector<CacheLine> states;
    std::vector<Columns> bands;
    int64_t bands_done = 0;
  };

  // Whoever ends a tensor's last band merges them, so that only tensors in progress hold any.
  void run_band(RowWorker& worker, size_t member, int64_t unit) {
    Share& share = shares_[member];
    const int64_t first = unit * share.width;
    share.bands[unit] = worker.run_band(member, first, std::min(first + share.width, batch_.rows[member].results));
    if (__atomic_add_fetch(&share.bands_done, 1, __ATOMIC_ACQ_REL) < share.units) return;
    std::vector<Columns> bands = std::move(share.bands);
    for (size_t band = 1; band < bands.size(); ++band) {
      bands[0].for_each(
          [&](int64_t at, int count) { cpu_code(kernel_).columns.merge(bands[0].at(at), bands[band].at(at), count); });
    }
    worker.step_columns(member, bands[0], 1);
  }

  int64_t lines() const { return lines_of(cpu_code(kernel_).rows); }

  void run_slice(RowWorker& worker, int64_t begin, int64_t end) {
    size_t member = std::ranges::upper_bound(shares_, begin, {}, &Share::start) - shares_.begin() - 1;
    for (; member < shares_.size() && shares_[member].start < end; ++member) {
      Share& share = shares_[member];
      const auto [results, reduced, inner] = batch_.rows[member];
      const auto unit_at = [&](int64_t work) {
        return std::clamp<int64_t>((work - share.start + share.unit_work - 1) / share.unit_work, 0, share.units);
      };
      if (kernel_.crosses) {
        for (int64_t unit = unit_at(begin); unit < unit_at(end); ++unit) run_band(worker, member, unit);
        continue;
      }
      if (!share.length) {
        worker.run_results(member, unit_at(begin) * share.width, std::min(unit_at(end) * share.width, results));
        continue;
      }
      for (int64_t unit = unit_at(begin); unit < unit_at(end); ++unit) {
        void* const state = &share.states[unit * lines()];
        worker.step(member, state, 0, 0, results);
        worker.sweep(member, state, 0, 0, results, unit * share.length, std::min((unit + 1) * share.length, reduced));
      }
    }
  }

  const Batch& batch_;
  const Kernel& kernel_;
  std::vector<Share> shares_;
  int64_t work_ = 0;
  std::atomic<bool> failed_{false};
};

}  // namespace

int64_t launch_cpu_rows(const Batch& batch) {
  TORCH_CHECK(RowLaunch(batch).run(), "ZeroDivisionError");
  return 1;
}

}  // namespace fb
