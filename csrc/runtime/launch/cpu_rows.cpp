// Threads divide a tensor by results. Few results with many elements are cut into segments, which the shape alone
// decides, and those are merged in order.
#include "launch/cpu_rows.h"

#include "../kernel/cpu_piece.h"
#include "launch/staging.h"
#include "launch/threads.h"

namespace fb {
namespace {

constexpr int64_t kMostSegmentedResults = 128, kSegmentWork = 1 << 17, kMostSegments = 64;
constexpr int64_t kLeastColumns = 128;  // that a thread takes

struct alignas(64) CacheLine {
  char bytes[64];
};

class RowWorker {
 public:
  RowWorker(const Batch& batch, std::atomic<bool>& failed)
      : batch_(batch), kernel_(batch.kernel), stager_(batch), failed_(failed) {}

  // Does all that belongs to these results.
  void run_results(size_t member, int64_t first, int64_t end) {
    thread_local std::vector<CacheLine> state;
    state.resize(std::max<size_t>(state.size(), kernel_.cpu.state_bytes / sizeof(CacheLine) + 1));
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

  void step(size_t member, void* state, int number, int64_t first, int count) {
    if (kernel_.cpu.step(stager_.fetch(member, 0, 0, first), batch_.numbers(member), batch_.extra.data(),
                         batch_.rows[member].reduced, state, number, count)) {
      failed_ = true;
    }
  }

  // One pass over a stretch of the reduced axis, for `count` results.
  void sweep(size_t member, void* state, int pass, int64_t first, int count, int64_t from, int64_t to) {
    const auto [results, reduced, inner] = batch_.rows[member];
    const auto run = [&, reduced = reduced](int64_t begin, Piece piece) {
      if (kernel_.cpu.pass(stager_.fetch(member, begin, piece.results * piece.length), batch_.numbers(member),
                           batch_.extra.data(), reduced, state, pass, piece)) {
        failed_ = true;
      }
      if (pass == kernel_.passes - 1) stager_.put_back();
    };
    if (inner > 1) {
      const int64_t most = count == inner ? kPiece / count : 1,
                    corner = first / inner * reduced * inner + first % inner;
      for (; from < to; from += most) run(corner + from * inner, {0, count, int(std::min(most, to - from)), true});
    } else if (to - from == reduced && count * reduced <= kPiece) {
      if (reduced) run(first * reduced, {0, count, int(reduced), false});
    } else {
      for (int row = 0; row < count; ++row) {
        for (int64_t at = from; at < to; at += kPiece) {
          run((first + row) * reduced + at, {row, 1, int(std::min(kPiece, to - at)), false});
        }
      }
    }
  }

 private:
  const Batch& batch_;
  const Kernel& kernel_;
  Stager stager_;
  std::atomic<bool>& failed_;
};

class RowLaunch {
 public:
  explicit RowLaunch(const Batch& batch) : batch_(batch), kernel_(batch.kernel) {
    for (const auto [results, reduced, inner] : batch.rows) {
      Share& share = shares_.emplace_back(Share{work_, inner > 1 ? kLeastColumns : 1});
      const bool few = results <= kMostSegmentedResults && (inner == 1 || inner == results);
      if (kernel_.passes == 1 && few && results * reduced >= 2 * kSegmentWork && (inner > 1 || reduced > kShortRow)) {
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
        kernel_.cpu.merge(&share.states[0], &share.states[unit * lines()], results);
      worker.step(member, &share.states[0], 1, 0, results);
    }
    return !failed_;
  }

 private:
  // A member's work, in units of `width` results or else of segments.
  struct Share {
    int64_t start, width, length = 0, units = 0, unit_work = 0;
    std::vector<CacheLine> states;
  };

  int64_t lines() const { return kernel_.cpu.state_bytes / sizeof(CacheLine) + 1; }

  void run_slice(RowWorker& worker, int64_t begin, int64_t end) {
    size_t member = std::ranges::upper_bound(shares_, begin, {}, &Share::start) - shares_.begin() - 1;
    for (; member < shares_.size() && shares_[member].start < end; ++member) {
      Share& share = shares_[member];
      const auto [results, reduced, inner] = batch_.rows[member];
      const auto unit_at = [&](int64_t work) {
        return std::clamp<int64_t>((work - share.start + share.unit_work - 1) / share.unit_work, 0, share.units);
      };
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
