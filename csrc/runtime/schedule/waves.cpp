// Runs a schedule over the trace, for as many tensors at a time as its temporaries allow.

#include "schedule/binder.h"
#include "schedule/schedule.h"

namespace fb {
namespace {

class Waves {
 public:
  Waves(Trace& trace, Assignment& assignment)
      : trace_(trace), schedule_(*assignment.schedule), followers_(assignment.followers) {
    for (size_t plan = 0; plan < followers_.size(); ++plan) {
      const std::optional<int> view = schedule_.scratch[plan].sorted_by;
      const auto shape = [&](const Component* own) -> const DimVector& {
        return trace.views[own->views[*view]].layout->sizes;
      };
      if (view) std::ranges::stable_sort(followers_[plan], std::less<>(), shape);
      for (const Component* component : followers_[plan]) release_placeholders(trace, component->ops);
    }
  }

  void run() {
    for (Cursor next; next.plan < followers_.size();) {
      Cursor end = next;
      const size_t rows = gather(end);
      TraceBinder binder(trace_, schedule_, wave_, counted_);
      try {
        if (rows > 1 && schedule_.executable.steps().size() > 1) binder.reserve();
        schedule_.executable.run(binder);
      } catch (const Shortage&) {
        if (rows == 1 || !binder.undo()) throw;
        most_rows_ = rows / 2;
        continue;
      }
      next = end;
      if (std::exchange(is_full_, false) || rows == most_rows_) counted_.clear();
      retire();
    }
  }

 private:
  struct Cursor {
    size_t plan = 0, follower = 0, row = 0;
  };

  size_t peak_bytes(const Scratch& scratch, const Component& component, size_t row) const {
    size_t peak = 0;
    for (const std::vector<int>& live_set : scratch.live_sets) {
      size_t bytes = 0;
      for (int slot : live_set) {
        const Buffer& buffer = trace_.buffer_of(component.views[scratch.views[slot]]);
        bytes += trace_.row_bytes(buffer, row) + TraceBinder::kAlignment;
      }
      peak = std::max(peak, bytes);
    }
    return peak;
  }

  size_t cached_bytes(const Scratch& scratch, const Component& component, size_t row) const {
    size_t bytes = 0;
    for (int at : scratch.cached) {
      const View& view = trace_.views[component.views[at]];
      bytes += trace_.layout_at(view, row).span * c10::elementSize(view.dtype);
    }
    return bytes;
  }

  // Takes rows into the wave while they fit, and at least one. Returns how many.
  size_t gather(Cursor& at) {
    wave_.assign(followers_.size(), {});
    size_t rows = 0, bytes = 0, cached = 0;
    for (; at.plan < followers_.size(); ++at.plan, at.follower = 0) {
      if (schedule_.reasons[at.plan]) continue;
      const Scratch& scratch = schedule_.scratch[at.plan];
      PlanBatch& batch = wave_[at.plan];
      batch.ranges.reserve(std::min(followers_[at.plan].size() - at.follower, size_t(1024)));
      for (; at.follower < followers_[at.plan].size(); ++at.follower, at.row = 0) {
        const Component& component = *followers_[at.plan][at.follower];
        const size_t first = at.row, end = first + std::min(component.rows - first, most_rows_ - rows);
        for (at.row = scratch.live_sets.empty() && scratch.cached.empty() ? end : first; at.row < end; ++at.row) {
          const size_t more = peak_bytes(scratch, component, at.row);
          if (bytes > 0 && bytes + more > allowance_for(policy::kWaveEighths)) {
            is_full_ = true;
            break;
          }
          if (!scratch.cached.empty()) {
            // How products are batched may change their bits, and so must not depend on the threads.
            const size_t own = more + cached_bytes(scratch, component, at.row),
                         threads = scratch.sorted_by ? 1 : threads_;
            if (cached > 0 && cached + own > policy::kCachedWaveBytes * threads) break;
            cached += own;
          }
          bytes += more, batch.scratch_bytes += more;
        }
        if (at.row > first) batch.ranges.push_back({&component, first, at.row});
        rows += at.row - first, batch.rows += at.row - first;
        if (at.row < component.rows) return rows;
      }
    }
    return rows;
  }

  // This frees what only these ops kept alive.
  void retire() {
    for (const PlanBatch& batch : wave_) {
      for (const RowRange& range : batch.ranges) {
        if (range.end < range.component->rows) continue;
        for (int op : range.component->ops) trace_.retire(op);
      }
    }
  }

  Trace& trace_;
  const Schedule& schedule_;
  std::vector<std::vector<const Component*>>& followers_;
  std::vector<PlanBatch> wave_;
  size_t most_rows_ = SIZE_MAX;
  const size_t threads_ = at::get_num_threads();
  std::vector<const Step*> counted_;  // a report counts one launch for waves that were split only to fit the cache
  bool is_full_ = false;
};

}  // namespace

void run_in_waves(Trace& trace, Assignment& assignment) { Waves(trace, assignment).run(); }

}  // namespace fb
