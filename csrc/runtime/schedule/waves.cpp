// Runs a schedule over the trace, for as many tensors at a time as its temporaries allow.

#include "launch/batches.h"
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
      run(gather(next));
      if (std::exchange(is_full_, false)) counted_.clear();
    }
  }

 private:
  using Wave = std::vector<PlanBatch>;  // by plan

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

  c10::Device device_of(const Component& component) const { return trace_.ops[component.ops.back()].signature->device; }

  // Takes rows into a wave while they fit, and at least one.
  Wave gather(Cursor& at) {
    Wave wave(followers_.size());
    size_t bytes = 0, cached = 0;
    for (; at.plan < followers_.size(); ++at.plan, at.follower = 0) {
      if (schedule_.reasons[at.plan]) continue;
      const Scratch& scratch = schedule_.scratch[at.plan];
      PlanBatch& batch = wave[at.plan];
      batch.ranges.reserve(std::min(followers_[at.plan].size() - at.follower, size_t(1024)));
      for (; at.follower < followers_[at.plan].size(); ++at.follower, at.row = 0) {
        const Component& component = *followers_[at.plan][at.follower];
        const size_t first = at.row, end = component.rows;
        const size_t most = scratch.sorted_by ? BatchRoom::allowance_for(policy::kWaveEighths, device_of(component))
                                              : allowance_for(policy::kWaveEighths);
        for (at.row = scratch.live_sets.empty() && scratch.cached.empty() ? end : first; at.row < end; ++at.row) {
          const size_t more = peak_bytes(scratch, component, at.row);
          if (bytes > 0 && bytes + more > most) {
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
        batch.rows += at.row - first;
        if (at.row < end) return wave;
      }
    }
    return wave;
  }

  std::set<Word> units_of(const Wave& wave) const {
    std::set<Word> units;
    for (size_t plan = 0; plan < wave.size(); ++plan) {
      for (const RowRange& range : wave[plan].ranges) {
        units.insert(unit_of(trace_, schedule_.scratch[plan], *range.component));
        if (!schedule_.scratch[plan].sorted_by) break;
      }
    }
    return units;
  }

  // Gives false, having written nothing, if memory is short.
  bool try_to_run(const Wave& wave, size_t rows, size_t bytes) {
    TraceBinder binder(trace_, schedule_, wave, counted_);
    try {
      // If several units left no room for the copies that gather a batch, that batch would have to be cut.
      if (rows > 1 && schedule_.executable.steps().size() > 1)
        binder.reserve(units_of(wave).size() > 1 ? bytes / 4 : 0);
      schedule_.executable.run(binder);
    } catch (const Shortage&) {
      if (rows == 1 || !binder.undo()) throw;
      return false;
    }
    return true;
  }

  void run(const Wave& wave) {
    size_t rows = 0, bytes = 0;
    for (const PlanBatch& batch : wave) rows += batch.rows, bytes += batch.scratch_bytes;
    if (!try_to_run(wave, rows, bytes)) {
      for (const Wave& half : halves_of(wave, rows)) {
        counted_.clear();
        run(half);
      }
      return;
    }
    // This frees what only these ops kept alive.
    for (const PlanBatch& batch : wave) {
      for (const RowRange& range : batch.ranges) {
        if (range.end < range.component->rows) continue;
        for (int op : range.component->ops) trace_.retire(op);
      }
    }
  }

  // Splits a wave between its units if it has several, since that leaves each batch as it is.
  std::array<Wave, 2> halves_of(const Wave& wave, size_t rows) const {
    const std::set<Word> units = units_of(wave);
    const Word middle = *std::next(units.begin(), units.size() / 2);
    if (units.size() == 1 && middle) warn_of_a_cut_batch();
    std::array<Wave, 2> halves{Wave(wave.size()), Wave(wave.size())};
    for (size_t plan = 0, seen = 0; plan < wave.size(); ++plan) {
      const Scratch& scratch = schedule_.scratch[plan];
      for (const auto& [component, first, end] : wave[plan].ranges) {
        for (size_t row = first; row < end; ++row) {
          PlanBatch& batch =
              halves[units.size() > 1 ? unit_of(trace_, scratch, *component) >= middle : seen++ >= rows / 2][plan];
          if (batch.ranges.empty() || batch.ranges.back().component != component)
            batch.ranges.push_back({component, row});
          batch.ranges.back().end = row + 1;
          batch.scratch_bytes += peak_bytes(scratch, *component, row);
          ++batch.rows;
        }
      }
    }
    return halves;
  }

  Trace& trace_;
  const Schedule& schedule_;
  std::vector<std::vector<const Component*>>& followers_;
  const size_t threads_ = at::get_num_threads();
  std::vector<const Step*> counted_;  // a report counts one launch for waves that were split only to fit the cache
  bool is_full_ = false;
};

}  // namespace

void run_in_waves(Trace& trace, Assignment& assignment) { Waves(trace, assignment).run(); }

}  // namespace fb
