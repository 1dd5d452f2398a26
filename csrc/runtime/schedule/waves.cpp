#include "schedule/waves.h"

#include <ATen/Parallel.h>

#include "schedule/binder.h"

namespace fb {
namespace {

class Waves {
 public:
  Waves(Trace& trace, Assignment& assignment)
      : trace_(trace), schedule_(*assignment.schedule), followers_(assignment.followers) {
    for (size_t plan = 0; plan < followers_.size(); ++plan) {
      const std::optional<int> place = schedule_.scratch[plan].sorted_by;
      const auto shape = [&](const Component* own) -> const DimVector& {
        return trace.places[own->places[*place]].form->sizes;
      };
      if (place) std::ranges::stable_sort(followers_[plan], std::less<>(), shape);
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
    for (const std::vector<int>& crowd : scratch.crowds) {
      size_t bytes = 0;
      for (int slot : crowd) {
        const Buffer& buffer = trace_.buffer_of(component.places[scratch.places[slot]]);
        bytes += trace_.row_bytes(buffer, row) + TraceBinder::kAlignment;
      }
      peak = std::max(peak, bytes);
    }
    return peak;
  }

  size_t live_bytes(const Scratch& scratch, const Component& component, size_t row) const {
    size_t bytes = 0;
    for (int at : scratch.cached) {
      const Place& place = trace_.places[component.places[at]];
      bytes += trace_.form_at(place, row).span * c10::elementSize(place.dtype);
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
      Troop& troop = wave_[at.plan];
      troop.stretches.reserve(std::min(followers_[at.plan].size() - at.follower, size_t(1024)));
      for (; at.follower < followers_[at.plan].size(); ++at.follower, at.row = 0) {
        const Component& component = *followers_[at.plan][at.follower];
        const size_t first = at.row, end = first + std::min(component.rows - first, most_rows_ - rows);
        for (at.row = scratch.crowds.empty() && scratch.cached.empty() ? end : first; at.row < end; ++at.row) {
          const size_t more = peak_bytes(scratch, component, at.row);
          if (bytes > 0 && bytes + more > allowance_for(policy::kWaveEighths)) {
            is_full_ = true;
            break;
          }
          if (!scratch.cached.empty()) {
            // How products are batched may change their bits, and so must not depend on the threads.
            const size_t own = more + live_bytes(scratch, component, at.row),
                         threads = scratch.sorted_by ? 1 : threads_;
            if (cached > 0 && cached + own > policy::kCachedWaveBytes * threads) break;
            cached += own;
          }
          bytes += more, troop.scratch_bytes += more;
        }
        if (at.row > first) troop.stretches.push_back({&component, first, at.row});
        rows += at.row - first, troop.rows += at.row - first;
        if (at.row < component.rows) return rows;
      }
    }
    return rows;
  }

  // This frees what only these ops kept alive.
  void retire() {
    for (const Troop& troop : wave_) {
      for (const Stretch& stretch : troop.stretches) {
        if (stretch.end < stretch.component->rows) continue;
        for (int op : stretch.component->ops) trace_.retire(op);
      }
    }
  }

  Trace& trace_;
  const Schedule& schedule_;
  std::vector<std::vector<const Component*>>& followers_;
  std::vector<Troop> wave_;
  size_t most_rows_ = SIZE_MAX;
  const size_t threads_ = at::get_num_threads();
  std::vector<const Step*> counted_;  // waves that only the cache has parted share their launches
  bool is_full_ = false;
};

}  // namespace

void run_in_waves(Trace& trace, Assignment& assignment) { Waves(trace, assignment).run(); }

}  // namespace fb
